// Attention over one head's part of one page. Keys lie transposed, so neither product sums across lanes.
#pragma once

void store_token(const float* key, const float* value, int size, int token, uint16_t* page) {
    for (int i = 0; i < size; i++) {
        page[token * size + i] = to_half(value[i]);
        page[(size + i) * PAGE_TOKENS + token] = to_half(key[i]);
    }
}

INLINE float to_float(uint16_t half) { return from_half(U{} + half)[0]; }

void to_halves(const float* x, int count, uint16_t* out) {
    for (int i = 0; i < count; i++) out[i] = to_half(x[i]);
}

// Codes and scales are `step` apart.
void quantise_head(const float* x, int size, int8_t* codes, uint16_t* scales, int step) {
    for (int block = 0; block < size / 32; block++, x += 32) {
        float peak = 0, spoilt = 0;  // a NaN must reach the scale, which fmaxf would prevent
        for (int i = 0; i < 32; i++) peak = fmaxf(peak, fabsf(x[i])), spoilt = x[i] == x[i] ? spoilt : NAN;
        float scale = fmaxf(to_float(scales[block * step] = to_half(fminf(peak, 65504) / 127 + spoilt)), 1e-30f);
        for (int i = 0; i < 32; i++) codes[(block * 32 + i) * step] = fminf(fmaxf(rintf(x[i] / scale), -127), 127);
    }
}

void store_codes(const float* key, const float* value, int size, int token, int8_t* page) {
    const int plane = PAGE_TOKENS * size;
    uint16_t* scales = reinterpret_cast<uint16_t*>(page + 2 * plane);
    quantise_head(value, size, page + token * size, scales + token * size / 32, 1);
    quantise_head(key, size, page + plane + token, scales + plane / 32 + token, PAGE_TOKENS);
}

void expand_codes(const int8_t* page, int size, int from, int count, int to, uint16_t* target) {
    const int plane = PAGE_TOKENS * size;
    const uint16_t* scales = reinterpret_cast<const uint16_t*>(page + 2 * plane);
    for (int i = from * size; i < (from + count) * size; i += LANES)
        store_halves(target + (to - from) * size + i, load_codes(page + i) * to_float(scales[i / 32]));
    for (int channel = 0; channel < size; channel++) {
        const int8_t* codes = page + plane + channel * PAGE_TOKENS + from;
        const uint16_t* own = scales + plane / 32 + channel / 32 * PAGE_TOKENS + from;
        uint16_t* out = target + plane + channel * PAGE_TOKENS + to;
        int i = 0;
        for (; i + LANES <= count; i += LANES) store_halves(out + i, load_codes(codes + i) * load_halves(own + i));
        for (; i < count; i++) out[i] = to_half(codes[i] * to_float(own[i]));
    }
}

float score_key(const float* queries, const float* weights, int heads, int size, const uint16_t* key) {
    float values[MAX_HEAD_SIZE], score = 0;
    int i = 0;
    for (; i + LANES <= size; i += LANES) store(values + i, load_halves(key + i));
    for (; i < size; i++) values[i] = to_float(key[i]);
    for (int head = 0; head < heads; head++, queries += size) {
        F sum{};
        for_vectors(size, [&](int i, int n) INLINED { sum = fma(load<F>(queries + i, n), load<F>(values + i, n), sum); });
        score += (weights ? weights[head] : 1) * fmaxf(sum_of(sum), 0);
    }
    return score;
}

// For R rows, c = keep * c + a b, where b is float16. Rounds `columns` up to a block, which divides 64.
// Prefetches `ahead` in step with b, unless it is null.
template <int R>
[[gnu::noinline]] void multiply_halves(const float* a, size_t a_stride, const uint16_t* b, size_t b_stride, float* c,
                                       size_t c_stride, size_t depth, int columns, const float* keep,
                                       const uint16_t* ahead) {
    constexpr int V = R <= 2 || LANES == 16 ? 4 : 2;
    for (int column = 0; column < columns; column += V * LANES) {
        F sums[R][V];
        UNROLL for (int r = 0; r < R; r++) {
            UNROLL for (int v = 0; v < V; v++)
                sums[r][v] = keep ? keep[r] * load<F>(c + r * c_stride + column + v * LANES) : F{};
        }
        for (size_t k = 0; k < depth; k++) {
            if (ahead) {
                UNROLL for (int i = 0; i < V * LANES; i += 32) __builtin_prefetch(ahead + i);
                ahead += V * LANES;
            }
            F halves[V];
            UNROLL for (int v = 0; v < V; v++) halves[v] = load_halves(b + k * b_stride + column + v * LANES);
            UNROLL for (int r = 0; r < R; r++) {
                UNROLL for (int v = 0; v < V; v++) sums[r][v] = fma(splat(a[r * a_stride + k]), halves[v], sums[r][v]);
            }
        }
        UNROLL for (int r = 0; r < R; r++) {
            UNROLL for (int v = 0; v < V; v++) store(c + r * c_stride + column + v * LANES, sums[r][v]);
        }
    }
}

// Turns a query's scores into shares, and returns the factor by which its earlier shares shrink.
INLINE float soften(float* scores, int visible, float& peak, float& total) {
    constexpr int COUNT = PAGE_TOKENS / LANES;
    F values[COUNT], highest = splat(peak), sum{};
    UNROLL for (int i = 0; i < COUNT; i++) {
        values[i] = load<F>(scores + i * LANES);
        if (visible < PAGE_TOKENS) values[i] = lane_numbers() < visible - i * LANES ? values[i] : splat(-INFINITY);
        highest = max(highest, values[i]);
    }
    float new_peak = max_of(highest), keep = exp(splat(peak - new_peak))[0];
    UNROLL for (int i = 0; i < COUNT; i++) {
        F shares = exp(values[i] - new_peak);
        store(scores + i * LANES, shares);
        sum += shares;
    }
    peak = new_peak, total = total * keep + sum_of(sum);
    return keep;
}

// Reading a whole block of the last token's values runs on into the keys, so it stays inside the page.
void attend_page(Queries& q, const uint16_t* page, int first_position, const uint16_t* next_page) {
    constexpr int MOST = 6;
    const int keys = PAGE_TOKENS * q.size;
    for (int first = 0; first < q.count; first += MOST) {
        int count = lesser(MOST, q.count - first);
        int tokens = lesser(PAGE_TOKENS, q.positions[first + count - 1] + 1 - first_position);
        if (tokens <= 0) continue;
        with_constant<MOST>(count, [&]<int R> {
            alignas(64) float scores[R][PAGE_TOKENS];
            float keep[R];
            multiply_halves<R>(q.values + first * q.size, q.size, page + keys, PAGE_TOKENS, scores[0], PAGE_TOKENS,
                               q.size, tokens, nullptr, first ? nullptr : page);
            for (int r = 0, i = first; r < R; r++, i++)
                keep[r] = soften(scores[r], q.positions[i] + 1 - first_position, q.peak[i], q.total[i]);
            multiply_halves<R>(scores[0], PAGE_TOKENS, page, q.size, q.sums + first * q.stride, q.stride, tokens,
                               q.size, keep, first || !next_page ? nullptr : next_page + keys);
        });
    }
}
