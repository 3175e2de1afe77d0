// The recurrences' loops. Each lane holds a different value of a head, so nothing is summed across lanes.
#pragma once

float dot(const float* a, const float* b, int count) {
    F sum{};
    for_vectors(count, [&](int i, int n) INLINED { sum = fma(load<F>(a + i, n), load<F>(b + i, n), sum); });
    return sum_of(sum);
}

void convolve(const Window& window, int first, int count, float* out) {
    const Window w = window;  // a copy, which the stores cannot change
    for_vectors(count, [&](int i, int n) INLINED {
        F sum = w.bias ? load<F>(w.bias + first + i, n) : F{};
        UNROLL for (int tap = 0; tap < CONVOLUTION_TAPS; tap++)
            sum = fma(load<F>(w.inputs[tap] + first + i, n), load<F>(w.taps + tap * w.channels + first + i, n), sum);
        store(out + i, silu(sum), n);
    });
}

// Takes V vectors of values, of `n` lanes each, through all the tokens. Their memory stays in the first-level cache.
template <bool DELTA_RULE, int V> INLINE void scan_strip(const Scan s, int first, int n) {
    constexpr int TOKENS_AHEAD = 4;  // rows lie pages apart, where hardware does not prefetch
    const size_t size = s.key_size;
    for (int token = 0; token < s.tokens; token++) {
        const float *key = s.keys + token * 2 * size, *query = key + size;
        const Step step = s.steps[token];
        const F decay = splat(step.decay);
        float *values = s.values + token * s.stride + first, *row = s.memory + first;
        F written[V], read[V] = {}, recalled[V] = {};
        UNROLL for (int i = 0; i < V * LANES; i += 16) __builtin_prefetch(values + TOKENS_AHEAD * s.stride + i);

        // The delta rule must read before it writes. It reads for the query too, and adds what it writes to that.
        for (size_t k = 0; DELTA_RULE && k < size; k++, row += s.count) {
            UNROLL for (int v = 0; v < V; v++) {
                F held = load<F>(row + v * LANES, n);
                recalled[v] = fma(held, splat(key[k]), recalled[v]);
                read[v] = fma(held, splat(query[k]), read[v]);
            }
        }
        UNROLL for (int v = 0; v < V; v++) {
            F value = load<F>(values + v * LANES, n);
            written[v] = step.strength * (DELTA_RULE ? fma(recalled[v], -decay, value) : value);
            read[v] = DELTA_RULE ? fma(read[v], decay, written[v] * step.overlap) : value * s.skip;
        }

        row = s.memory + first;
        const float* ahead = row + size * s.count;  // the block that this thread will probably take next
        for (size_t k = 0; k < size; k++, row += s.count) {
            const F by_key = splat(key[k]), by_query = splat(query[k]);
            if (token + 1 == s.tokens) {
                UNROLL for (int i = 0; i < V * LANES; i += 16) __builtin_prefetch(ahead + k * s.count + i, 0, 2);
            }
            UNROLL for (int v = 0; v < V; v++) {
                // The decay is the fused product, so a small one makes no subnormal number, which would be slow.
                F held = fma(load<F>(row + v * LANES, n), decay, by_key * written[v]);
                store(row + v * LANES, held, n);
                if (!DELTA_RULE) read[v] = fma(held, by_query, read[v]);
            }
        }
        UNROLL for (int v = 0; v < V; v++) store(values + v * LANES, read[v], n);
    }
}

template <bool DELTA_RULE> void scan_block(const Scan& s) {
    constexpr int V = lesser(4, SCAN_VALUES / LANES);
    int first = 0;
    for (; first + V * LANES <= s.count; first += V * LANES) scan_strip<DELTA_RULE, V>(s, first, LANES);
    for_vectors(s.count - first, [&](int i, int n) INLINED { scan_strip<DELTA_RULE, 1>(s, first + i, n); });
}

void scan(const Scan& s) { s.delta_rule ? scan_block<true>(s) : scan_block<false>(s); }
