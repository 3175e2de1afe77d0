// Matrix products, written once over `unpack`. A panel is LANES rows of the matrix.
#pragma once

constexpr int PANELS = 2;  // the register block of the tiled product is PANELS by ROWS
constexpr int ROWS = WIDE_SUMS ? 6 : 4;
constexpr int TILE_BYTES = 20 << 10;  // of unpacked weights, to stay in the first-level cache
constexpr int LINE = 64;
constexpr int LEAD = 4096;      // bytes between the panels in use and the prefetches
constexpr int UNPACK_COST = 3;  // unpacking a tile takes as long as running this many rows over it

template <class T> constexpr int GROUPS = T::BLOCK / T::Group::SIZE;
template <class T> constexpr int INPUT_BYTES = T::BLOCK / 32 * T::Group::PREPARED_BYTES;

// Panels are read across their rows, which hardware cannot predict. This runs ahead of that in address order.
struct Prefetcher {
    const uint8_t *at, *end, *next;

    Prefetcher(const Product& p, int rows_in_use) : end(p.weights + p.columns * p.row_bytes), next(p.next) {
        at = lesser(p.weights + rows_in_use * p.row_bytes + LEAD, end);
    }

    // Where the next `bytes` to prefetch start.
    INLINE const uint8_t* take(size_t bytes) {
        if (next && at >= end) at = next + (at - end), next = nullptr;
        return (at += bytes) - bytes;
    }
};

// A Prefetcher starts some way into its product, and ends as far into the next. This fetches what is missing.
[[gnu::noinline]] void catch_up(const Product& p, int rows_in_use) {
    size_t lead = Prefetcher(p, rows_in_use).at - p.weights;
    for (size_t at = *p.fetched; at < lead; at += LINE) __builtin_prefetch(p.weights + at, 0, 2);
    *p.fetched = lead;
}

INLINE void prefetch(const uint8_t*& ahead, size_t step) {
    __builtin_prefetch(ahead, 0, 2);
    ahead += step;
    asm volatile("" : "+r"(ahead));  // or the compiler gathers the prefetches into bursts, which stall
}

// Unpacks one block of a panel, with prefetches spread among its groups.
template <class T> INLINE void unpack(Blocks blocks, const uint8_t* ahead, size_t step, auto use) {
    constexpr int LINES = (LANES * T::BYTES + LINE - 1) / LINE;
    T::unpack(blocks, [&](int index, const typename T::Group& group) INLINED {
        UNROLL for (int line = index * LINES / GROUPS<T>; line < (index + 1) * LINES / GROUPS<T>; line++)
            prefetch(ahead, step);
        use(index, group.ready());
    });
}

// For one row, groups go straight from registers into the sum.
template <class T> void multiply_one_row(const Product& p) {
    Prefetcher prefetcher(p, LANES);
    const uint8_t* input = p.inputs[0];
    for (int column = 0; column < p.columns; column += LANES) {
        F sum[1] = {};
        Blocks blocks{p.weights + column * p.row_bytes, p.row_bytes};
        for (size_t block = 0; block < size_t(p.width / T::BLOCK); block++, blocks.first += T::BYTES)
            unpack<T>(blocks, prefetcher.take(LANES * T::BYTES), LINE, [&](int index, const auto& group) INLINED {
                T::Group::template accumulate<1, 1>(&group, &input, block * INPUT_BYTES<T>, index, &sum);
            });
        store(p.out[0] + column, sum[0]);
    }
}

// Unpacks `count` blocks of a panel into every PANELS-th group of `tile`, and prefetches `step` / LINE as much.
template <class T>
[[gnu::noipa]] void unpack_panel(Blocks blocks, int count, typename T::Group* tile, const uint8_t* ahead, int step) {
    for (; count--; blocks.first += T::BYTES, tile += GROUPS<T> * PANELS, ahead += LANES * T::BYTES * step / LINE)
        unpack<T>(blocks, ahead, step, [&](int index, const auto& group) INLINED { tile[index * PANELS] = group; });
}

// The same for `bytes` of `rows` rows. Whatever they lack of a whole panel or block is taken as 0.
template <class T>
void unpack_any(Blocks blocks, int rows, int bytes, typename T::Group* tile, const uint8_t* ahead, int step) {
    int done = rows >= LANES ? bytes / T::BYTES : 0;
    unpack_panel<T>(blocks, done, tile, ahead, step);
    for (; done * T::BYTES < bytes; done++) {
        uint8_t padded[LANES][T::BYTES] = {};
        for (int r = 0; r < lesser(rows, LANES); r++)
            memcpy(padded[r], blocks.first + r * blocks.stride + done * T::BYTES,
                   lesser(T::BYTES, bytes - done * T::BYTES));
        unpack_panel<T>({padded[0], T::BYTES}, 1, tile + done * GROUPS<T> * PANELS, ahead, 0);
    }
}

// Unpacked weights of PANELS panels: `count` times 32 inputs, which start at byte `offset` of each row.
template <class Group> struct Tile {
    Group groups[TILE_BYTES / sizeof(Group)];
    int count, column;
    size_t offset;
};

// Adds the tile's part to R rows of the result, and prefetches `bytes` from `ahead`.
template <class Group, int R>
[[gnu::noinline]] void multiply_tile(const Tile<Group>& tile, const uint8_t* const* rows, float (*out)[TILE_COLUMNS],
                                     const uint8_t* ahead, unsigned bytes) {
    const uint8_t* inputs[R];
    F sums[R][PANELS];
    UNROLL for (int r = 0; r < R; r++) {
        inputs[r] = rows[r];
        UNROLL for (int i = 0; i < PANELS; i++)
            sums[r][i] = tile.offset ? load<F>(out[r] + tile.column + i * LANES) : F{};
    }
    constexpr int PREFETCHES = LANES / 4 * (Group::PREPARED_BYTES > 64 ? 3 : 2);
    const size_t step = bytes / (PREFETCHES * tile.count);
    const Group* groups = tile.groups;
    for (size_t offset = tile.offset, count = tile.count; count--; offset += Group::PREPARED_BYTES) {
        UNROLL for (int i = 0; i < PREFETCHES; i++) prefetch(ahead, step);
        UNROLL for (int index = 0; index < 32 / Group::SIZE; index++, groups += PANELS)
            Group::template accumulate<PANELS, R>(groups, inputs, offset, index, sums);
    }
    UNROLL for (int r = 0; r < R; r++) {
        UNROLL for (int i = 0; i < PANELS; i++) store(out[r] + tile.column + i * LANES, sums[r][i]);
    }
}

// Unpacks a tile at a time, and runs all rows over it. The two phases prefetch in proportion to their time.
template <class T> void multiply_by_tiles(const Product& p) {
    using Group = typename T::Group;
    constexpr int BLOCKS = TILE_BYTES / (PANELS * GROUPS<T> * sizeof(Group));
    static_assert(BLOCKS > 0);
    const int step = LINE * UNPACK_COST / (UNPACK_COST + p.rows);
    Prefetcher prefetcher(p, PANELS * LANES);
    Tile<Group> tile;
    for (tile.column = 0; tile.column < p.columns; tile.column += PANELS * LANES) {
        for (int block = 0; block * T::BLOCK < p.width; block += BLOCKS) {
            int bytes = lesser<size_t>(BLOCKS * T::BYTES, p.row_bytes - block * T::BYTES);
            int early = LANES * bytes * step / LINE, late = PANELS * (LANES * bytes - early);
            for (int i = 0, first = tile.column; i < PANELS; i++, first += LANES)
                unpack_any<T>({p.weights + first * p.row_bytes + block * T::BYTES, p.row_bytes}, p.columns - first,
                              bytes, tile.groups + i, prefetcher.take(early), step);
            tile.count = (bytes + T::BYTES - 1) / T::BYTES * T::BLOCK / 32, tile.offset = block * INPUT_BYTES<T>;
            for (int row = 0, share = late / p.rows; row < p.rows; row += ROWS)
                with_constant<ROWS>(lesser(ROWS, p.rows - row), [&]<int R> {
                    multiply_tile<Group, R>(tile, p.inputs + row, p.out + row, prefetcher.take(R * share), R * share);
                });
        }
    }
}

template <class T> void multiply(const Product& p) {
    bool one_row = p.rows == 1 && p.columns % LANES == 0 && p.width % T::BLOCK == 0;
    catch_up(p, one_row ? LANES : PANELS * LANES);
    if (one_row) multiply_one_row<T>(p);
    else multiply_by_tiles<T>(p);
}

template <class T> void dequantise(const uint8_t* row, int width, float scale, float* out) {
    constexpr int SIZE = T::Group::SIZE;
    typename T::Group tile[GROUPS<T> * PANELS];
    for (; width > 0; width -= T::BLOCK, row += T::BYTES) {
        int count = lesser(width, T::BLOCK);
        unpack_any<T>({row, 0}, LANES, count * T::BYTES / T::BLOCK, tile, row, 0);
        for (int i = 0; i < count; i++) *out++ = tile[i / SIZE * PANELS].first_lane(i % SIZE) * scale;
    }
}

template <class T> constexpr Format format() {
    constexpr int PREPARED = T::Group::PREPARED_BYTES;
    if (PREPARED == Floats::PREPARED_BYTES)
        return {T::TYPE, 1, T::BYTES / T::BLOCK, PREPARED, pad, multiply<T>, dequantise<T>};
    return {T::TYPE, T::BLOCK, T::BYTES, PREPARED, quantise, multiply<T>, dequantise<T>};
}
