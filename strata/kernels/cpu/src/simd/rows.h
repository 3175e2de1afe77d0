// Passes over one row of floats: norms, activations and the sampler's.
#pragma once

void add_scaled(float* sum, const float* x, float scale, int count) {
    for_vectors(count, [&](int i, int n) INLINED {
        store(sum + i, fma(load<F>(x + i, n), splat(scale), load<F>(sum + i, n)), n);
    });
}

void rms_norm(const float* x, const float* weight, float eps, int count, float* out) {
    F squares{};
    for_vectors(count, [&](int i, int n) INLINED { squares += load<F>(x + i, n) * load<F>(x + i, n); });
    float scale = 1 / sqrtf(sum_of(squares) / count + eps);
    for_vectors(count, [&](int i, int n) INLINED {
        store(out + i, load<F>(x + i, n) * scale * load<F>(weight + i, n), n);
    });
}

INLINE F silu(F x) {
    F small = exp(F(U(x) | 0x80000000));
    return (x < 0 ? x * small : x) / (1 + small);
}

void activate(Activation activation, float limit, const float* gate, const float* up, int count, float* out) {
    for_vectors(count, [&](int i, int n) INLINED {
        F x = load<F>(up + i, n);
        if (activation == Activation::SWIGLU) {
            F gating = load<F>(gate + i, n), most = splat(limit);
            x = (x > most ? most : x < -most ? -most : x) * silu(gating > most ? most : gating);
        }
        if (activation == Activation::SILU) x = silu(x);
        if (activation == Activation::RELU2) x = x < 0 ? F{} : x * x;
        store(out + i, x, n);
    });
}

void scale_by_sigmoids(float* x, const float* gates, int count) {
    for_vectors(count, [&](int i, int n) INLINED {
        F gate = load<F>(gates + i, n), small = exp(F(U(gate) | 0x80000000));
        store(x + i, load<F>(x + i, n) * (gate < 0 ? small : splat(1)) / (1 + small), n);
    });
}

int score(const float* logits, const float* bias, const int32_t* counts, const Settings& s, int vocab, float* out) {
    int best = 0;
    float peak = -INFINITY;
    for_vectors(vocab, [&](int i, int n) INLINED {
        F x = load<F>(logits + i, n) + load<F>(bias + i, n);
        if (I seen = load<I>(counts + i, n); any(seen > 0)) {
            x = seen > 0 ? (x > 0 ? x / s.repeat : x * s.repeat) : x;
            x = (seen > 1 ? x - s.presence : x) - s.frequency * to_float(seen >> 1);
        }
        if (s.temperature > 0) x /= s.temperature;
        store(out + i, x, n);
        if (any(x > peak))
            for (int token = i; token < i + n; token++)
                if (out[token] > peak) peak = out[best = token];
    });
    return best;
}

float mass(const float* scores, int vocab, float floor, float peak) {
    F sum{}, lost{};  // compensated, because most terms are tiny beside the first few
    for_vectors(vocab, [&](int i, int n) INLINED {
        F x = load<F>(scores + i, n);
        I kept = (x >= floor) & (lane_numbers() < n);
        if (!any(kept)) return;
        F term = (kept ? exp(x - peak) : F{}) + lost, before = sum;
        sum += term;
        lost = term - (sum - before);
    });
    return sum_of(sum);
}

template <class T> INLINE T scramble(T x) {
    x = (x ^ x >> 16) * 0x85EBCA6B;
    x = (x ^ x >> 13) * 0xC2B2AE35;
    return x ^ x >> 16;
}

float gumbel(uint32_t bits) { return -log(-log1p(-lesser((bits + 0.5) * 0x1p-32, 1 - 0x1p-24))); }

// The noise of a uniform u is below -log(u), so few tokens can beat the leader and need their logarithms taken.
int draw(const float* scores, int vocab, float floor, int best, uint32_t seed, uint32_t position) {
    const uint32_t key = scramble(scramble(seed) + position);
    float lead = scores[best] + gumbel(scramble(scramble(best + key) ^ key));
    for_vectors(vocab, [&](int i, int n) INLINED {
        F x = load<F>(scores + i, n);
        if (!any(x >= floor)) return;
        U bits = scramble(scramble(U(lane_numbers() + i) + key) ^ key);
        I hopeful = (x >= floor) & (to_float(I(bits >> 1)) <= 0x1.1p31f * exp(-max(lead - x, F{})));
        if (!any(hopeful)) return;
        for (int lane = 0; lane < n; lane++) {
            if (!hopeful[lane]) continue;
            float noisy = x[lane] + gumbel(bits[lane]);
            if (noisy > lead || (noisy == lead && i + lane < best)) lead = noisy, best = i + lane;
        }
    });
    return best;
}
