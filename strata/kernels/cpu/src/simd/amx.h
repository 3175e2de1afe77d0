// A tile times 16 rows on AMX. The tile unit makes each group's integer dots while the vector unit scales the last's,
// with the arithmetic of `accumulate`, so the results have the same bits.
#pragma once

constexpr int AMX_ROWS = 16;

// Registers 0 and 1 hold dots, 2 and 3 activations, 4 and 5 codes.
void configure_amx() {
    static thread_local bool configured;
    if (configured) return;
    struct alignas(64) {
        uint8_t palette = 1, reserved[15] = {};
        uint16_t bytes[16] = {64, 64, 32, 32, 64, 64};
        uint8_t rows[16] = {16, 16, 16, 16, 8, 8};
    } static const shapes;
    asm volatile("ldtilecfg %0" : : "m"(shapes));
    configured = true;
}

template <int SIDE> INLINE void start_dots(const void* activations, const void* codes, void* dots) {
    asm volatile("tilezero %%tmm%c[c]\n tileloadd (%[x],%[half],1), %%tmm%c[a]\n tileloadd (%[w],%[line],1), %%tmm%c[b]\n"
                 "tdpbsud %%tmm%c[b], %%tmm%c[a], %%tmm%c[c]\n tilestored %%tmm%c[c], (%[out],%[line],1)"
                 :
                 : [c] "i"(SIDE), [a] "i"(2 + SIDE), [b] "i"(4 + SIDE), [x] "r"(activations), [w] "r"(codes),
                   [out] "r"(dots), [half] "r"(32l), [line] "r"(64l)
                 : "memory");
}

template <class Group>
[[gnu::noinline]] void multiply_tile_on_amx(const Tile<Group>& tile, const uint8_t* const* rows,
                                            float (*out)[TILE_COLUMNS], const uint8_t* ahead, unsigned bytes) {
    constexpr int MOST = TILE_BYTES / sizeof(Group) / PANELS, PREFETCHES = 4;
    struct alignas(64) {
        int8_t codes[AMX_ROWS][32];
        float scales[AMX_ROWS], sums[AMX_ROWS];
    } inputs[MOST];
    for (int r = 0; r < AMX_ROWS; r++)
        for (int g = 0; g < tile.count; g++) {
            const Quantised& input = ((const Quantised*)(rows[r] + tile.offset))[g];
            memcpy(inputs[g].codes[r], input.codes, 32);
            inputs[g].scales[r] = input.scale, inputs[g].sums[r] = input.sum;
        }
    configure_amx();
    const size_t step = bytes / (PANELS * PREFETCHES * tile.count);
    for (int panel = 0; panel < PANELS; panel++) {
        I dots[4][AMX_ROWS];
        F sums[AMX_ROWS];
        auto start = [&](int g) INLINED {
            if (g >= tile.count) return;
            const U* codes = tile.groups[g * PANELS + panel].words;
            g % 2 ? start_dots<1>(inputs + g, codes, dots[g % 4]) : start_dots<0>(inputs + g, codes, dots[g % 4]);
        };
        start(0), start(1);
        UNROLL for (int r = 0; r < AMX_ROWS; r++)
            sums[r] = tile.offset ? load<F>(out[r] + tile.column + panel * LANES) : F{};
        for (int g = 0; g < tile.count; g++) {
            start(g + 2);
            UNROLL for (int i = 0; i < PREFETCHES; i++) prefetch(ahead, step);
            const F scale = tile.groups[g * PANELS + panel].scale, bias = tile.groups[g * PANELS + panel].bias;
            UNROLL for (int r = 0; r < AMX_ROWS; r++) {
                F dot = fma(to_float(dots[g % 4][r]), scale, splat(inputs[g].sums[r]) * bias);
                sums[r] = fma(dot, splat(inputs[g].scales[r]), sums[r]);
            }
        }
        UNROLL for (int r = 0; r < AMX_ROWS; r++) store(out[r] + tile.column + panel * LANES, sums[r]);
    }
}
