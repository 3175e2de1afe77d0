// Matrix products, written once over `unpack`. A panel is LANES rows of the matrix.
#pragma once

constexpr int FEW_ROWS = 6;                // up to here, groups go straight from registers into the sums
constexpr int PANELS = 2;                  // the register block of the tiled product is PANELS by ROWS
constexpr int ROWS = WIDE_SUMS ? 6 : 4;
constexpr int TILE_BYTES = 20 << 10;       // of unpacked weights, to stay in the first-level cache
constexpr int LINE = 64;

template <class T> constexpr int GROUPS = T::BLOCK / T::Group::SIZE;
template <class T> constexpr int INPUT_BYTES = T::BLOCK / 32 * T::Group::PREPARED_BYTES;

// Streams one whole panel, and meanwhile prefetches as many bytes from `ahead`.
template <class T, bool ONE_ROW> void multiply_directly(const Product& p, int column, const uint8_t* ahead) {
    constexpr int LINES = (LANES * T::BYTES + LINE - 1) / LINE;
    const int rows = ONE_ROW ? 1 : p.rows;
    F sums[ONE_ROW ? 1 : FEW_ROWS][1] = {};
    Blocks blocks{p.weights + column * p.row_bytes, p.row_bytes};
    for (size_t offset = 0, end = p.width / T::BLOCK * INPUT_BYTES<T>; offset < end; offset += INPUT_BYTES<T>) {
        T::unpack(blocks, [&](int index, const typename T::Group& unpacked) INLINED {
            UNROLL for (int line = index * LINES / GROUPS<T>; line < (index + 1) * LINES / GROUPS<T>; line++)
                __builtin_prefetch(ahead + line * LINE);
            const auto group = unpacked.ready();
            _Pragma("GCC unroll 1") for (int r = 0; r < rows; r++)
                T::Group::template accumulate<1, 1>(&group, p.inputs + r, offset, index, sums + r);
        });
        blocks.first += T::BYTES, ahead += LANES * T::BYTES;
    }
    for (int r = 0; r < rows; r++) store(p.out[r] + column, sums[r][0]);
}

// Unpacks `count` blocks of a panel into every PANELS-th group of `tile`.
template <class T> [[gnu::noinline]] void unpack_panel(Blocks blocks, int count, typename T::Group* tile) {
    for (; count--; blocks.first += T::BYTES, tile += GROUPS<T> * PANELS)
        T::unpack(blocks, [&](int index, const typename T::Group& group) INLINED {
            tile[index * PANELS] = group.ready();
        });
}

// The same for `bytes` of `rows` rows. Whatever they lack of a whole panel or block is taken as 0.
template <class T> void unpack_any(Blocks blocks, int rows, int bytes, typename T::Group* tile) {
    int done = rows >= LANES ? bytes / T::BYTES : 0;
    unpack_panel<T>(blocks, done, tile);
    for (; done * T::BYTES < bytes; done++) {
        uint8_t padded[LANES][T::BYTES] = {};
        for (int r = 0; r < lesser(rows, LANES); r++)
            memcpy(padded[r], blocks.first + r * blocks.stride + done * T::BYTES,
                   lesser(T::BYTES, bytes - done * T::BYTES));
        unpack_panel<T>({padded[0], T::BYTES}, 1, tile + done * GROUPS<T> * PANELS);
    }
}

// Runs R rows over a tile of `count` times 32 weights, which starts at byte `offset` of the inputs.
template <class Group, int R>
[[gnu::noinline]] void multiply_tile(const Group* tile, int count, const Product& p, int row, int column, size_t offset) {
    const uint8_t* inputs[R];
    F sums[R][PANELS];
    UNROLL for (int r = 0; r < R; r++) {
        inputs[r] = p.inputs[row + r];
        UNROLL for (int i = 0; i < PANELS; i++) sums[r][i] = offset ? load<F>(p.out[row + r] + column + i * LANES) : F{};
    }
    for (; count--; offset += Group::PREPARED_BYTES) {
        UNROLL for (int index = 0; index < 32 / Group::SIZE; index++, tile += PANELS)
            Group::template accumulate<PANELS, R>(tile, inputs, offset, index, sums);
    }
    UNROLL for (int r = 0; r < R; r++) {
        UNROLL for (int i = 0; i < PANELS; i++) store(p.out[row + r] + column + i * LANES, sums[r][i]);
    }
}

// Unpacks PANELS panels, a stretch at a time, and runs all rows over each stretch.
template <class T> void multiply_by_tiles(const Product& p, int column, const uint8_t* ahead) {
    using Group = typename T::Group;
    constexpr int FITTING = TILE_BYTES / (PANELS * GROUPS<T> * sizeof(Group)), STRETCH = FITTING ? FITTING : 1;
    Group tile[STRETCH * GROUPS<T> * PANELS];
    for (int block = 0; block * T::BLOCK < p.width; block += STRETCH) {
        int bytes = lesser<size_t>(STRETCH * T::BYTES, p.row_bytes - block * T::BYTES);
        for (int i = 0, first = column; i < PANELS; i++, first += LANES)
            unpack_any<T>({p.weights + first * p.row_bytes + block * T::BYTES, p.row_bytes}, p.columns - first, bytes,
                          tile + i);
        int count = (bytes + T::BYTES - 1) / T::BYTES * T::BLOCK / 32;
        const uint8_t* end = ahead + PANELS * LANES * bytes;
        int share = PANELS * LANES * bytes / ((p.rows + ROWS - 1) / ROWS) + 1;
        for (int row = 0; row < p.rows; row += ROWS) {
            for (const uint8_t* stop = lesser(ahead + share, end); ahead < stop; ahead += LINE)
                __builtin_prefetch(ahead, 0, 2);
            with_constant<ROWS>(lesser(ROWS, p.rows - row), [&]<int R> {
                multiply_tile<Group, R>(tile, count, p, row, column, block * INPUT_BYTES<T>);
            });
        }
    }
}

template <class T> void multiply(const Product& p) {
    bool direct = p.rows <= FEW_ROWS && p.columns % LANES == 0 && p.width % T::BLOCK == 0;
    int step = direct ? LANES : PANELS * LANES;
    for (int column = 0; column < p.columns; column += step) {
        const uint8_t* ahead = column + step < p.columns ? p.weights + (column + step) * p.row_bytes : p.next;
        if (!direct) multiply_by_tiles<T>(p, column, ahead);
        else if (p.rows == 1) multiply_directly<T, true>(p, column, ahead);
        else multiply_directly<T, false>(p, column, ahead);
    }
}

template <class T> void dequantise(const uint8_t* row, int width, float scale, float* out) {
    constexpr int SIZE = T::Group::SIZE;
    typename T::Group tile[GROUPS<T> * PANELS];
    for (; width > 0; width -= T::BLOCK, row += T::BYTES) {
        int count = lesser(width, T::BLOCK);
        unpack_any<T>({row, 0}, LANES, count * T::BYTES / T::BLOCK, tile);
        for (int i = 0; i < count; i++) *out++ = tile[i / SIZE * PANELS].first_lane(i % SIZE) * scale;
    }
}

template <class T> constexpr Format format() {
    constexpr int PREPARED = T::Group::PREPARED_BYTES;
    if (PREPARED == Floats::PREPARED_BYTES)
        return {T::TYPE, 1, T::BYTES / T::BLOCK, PREPARED, pad, multiply<T>, dequantise<T>};
    return {T::TYPE, T::BLOCK, T::BYTES, PREPARED, quantise, multiply<T>, dequantise<T>};
}
