// A residual of several streams, and the n-gram embeddings that are added to one.
#include <cmath>

#include "engine.h"

namespace {

// Makes the sums along one axis of a square matrix nearly 1.
void normalise(float* matrix, int count, int along, int across, float eps) {
    for (int line = 0; line < count; line++, matrix += across) {
        float total = eps;
        for (int i = 0; i < count; i++) total += matrix[i * along];
        for (int i = 0; i < count; i++) matrix[i * along] /= total;
    }
}

void sinkhorn(float* matrix, int count, float eps, int iterations) {
    for (float* row = matrix; row < matrix + count * count; row += count) {
        float peak = *std::max_element(row, row + count);
        for (int i = 0; i < count; i++) row[i] = std::exp(row[i] - peak);
    }
    normalise(matrix, count, 1, count, 0);
    for (int i = 0; i < count * count; i++) matrix[i] += eps;
    for (int round = 0; round < iterations; round++) {
        if (round) normalise(matrix, count, 1, count, eps);
        normalise(matrix, count, count, 1, eps);
    }
}

}  // namespace

void Engine::merge(Update streams, const float* weight, float eps, bool together, const std::vector<Update>& updates,
                   Strided shares, const int32_t* pick, int rows, int count, int width, float* merged, float* out) {
    const size_t wide = size_t(count) * width;
    for_rows(rows, wide, [&](size_t index) {
        const size_t row = pick ? std::max(pick[index], 0) : index;
        auto stream = [&](int i) { return streams.values + (row * streams.parts + i % streams.parts) * streams.stride; };
        float *x = merged + index * wide, *normed = out + index * wide;
        std::fill_n(x, wide, 0.f);
        for (int to = 0; to < count; to++) {
            for (int from = 0; from < count; from++) {
                float share = shares.columns > count ? shares[row][(1 + from) * count + to] : from == to;
                if (share) isa.add_scaled(x + to * width, stream(from), share, width);
            }
            for (auto [values, parts, stride] : updates)
                for (int part = 0; part < parts; part++)
                    isa.add_scaled(x + to * width, values + (row * parts + part) * stride, 2 * sigmoid(shares[row][to]),
                                   width);
        }
        for (size_t start = 0, size = together ? wide : width; start < wide; start += size)
            isa.rms_norm(x + start, weight + start, eps, size, normed + start);
    });
}

void Engine::blend(const float* normed, const float* gates, int rows, int count, int width, float* out) {
    float* gated = floats.reserve(size_t(rows) * width);
    for_rows(rows, count * width, [&](size_t row) {
        float *sum = out + row * width, *own = gated + row * width;
        std::fill_n(sum, width, 0.f);
        for (size_t start = row * count * width; start < (row + 1) * count * width; start += width) {
            std::copy_n(normed + start, width, own);
            isa.scale_by_sigmoids(own, gates + start, width);
            isa.add_scaled(sum, own, 1, width);
        }
    });
}

void Engine::collapse(const float* streams, const float* logits, Mixing mixing, const float* weight, float eps, int rows,
                      int count, int width, float* out, float* shares) {
    const int written = mixing.iterations ? count + count * count : 0;
    for_rows(rows, count * width, [&](size_t row) {
        auto logit = [&](int i) { return logits[row * (count + written) + i] * mixing.scales[i] + mixing.bias[i]; };
        float *sum = out + row * width, *own = shares + row * written;
        std::fill_n(sum, width, 0.f);
        for (int i = 0; i < count; i++)
            isa.add_scaled(sum, streams + (row * count + i) * width, sigmoid(logit(i)) + mixing.eps, width);
        isa.rms_norm(sum, weight, eps, width, sum);
        for (int i = 0; i < written; i++) own[i] = logit(count + i);
        if (written) sinkhorn(own + count, count, mixing.eps, mixing.iterations);
    });
}

void Engine::hash_ngrams(Recent tokens, Ngrams ngrams, Batch batch, int32_t* ids) {
    const int each = ngrams.heads / (ngrams.longest - 1);
    std::fill_n(ids, size_t(batch.rows) * ngrams.heads, 0);
    for_rows(batch.rows, 8 * ngrams.heads, [&](size_t row) {
        if (batch.slots[row] < 0) return;
        int64_t hash = *tokens.at<int32_t>(batch, row, 0) * ngrams.multipliers[0];
        for (int back = 1, token = -1; back < ngrams.longest; back++) {
            bool cut = token == ngrams.boundary || back > batch.positions[row];
            token = cut ? ngrams.boundary : *tokens.at<int32_t>(batch, row, back);
            hash ^= token * ngrams.multipliers[back];
            for (int head = (back - 1) * each; head < back * each; head++)
                ids[row * ngrams.heads + head] = hash % ngrams.sizes[head] + ngrams.starts[head];
        }
    });
}

void Engine::gate_values(const float* pairs, const float* queries, const float* norms, float eps, int rows, int count,
                         int width, float* out) {
    for_rows(rows * count, width, [&](size_t index) {
        const size_t row = index / count, stream = index % count;
        const float* keys = pairs + row * (count + 1) * width;
        float* taken = out + (2 * row * count + stream) * width;
        isa.rms_norm(keys + stream * width, norms + stream * width, eps, width, taken);
        float agreement = isa.dot(taken, queries + index * width, width) / std::sqrt(float(width));
        float root = ((agreement > 0) - (agreement < 0)) * std::sqrt(std::max(std::abs(agreement), 1e-6f));
        scale(keys + count * width, width, sigmoid(root), taken);
        isa.rms_norm(taken, norms + (count + stream) * width, eps, width, taken + count * width);
    });
}

void Engine::add_convolved(float* streams, Strided x, Recent normed, const float* taps, int count, int gap, Batch batch) {
    const size_t wide = x.columns;
    float* sums = floats.reserve(batch.rows * wide);
    for_rows(batch.rows, wide, [&](size_t row) {
        if (batch.slots[row] < 0) return;
        float* sum = sums + row * wide;
        std::fill_n(sum, wide, 0.f);
        for (int tap = 0; tap < count && tap * gap <= batch.positions[row]; tap++) {
            const float *input = normed.at<float>(batch, row, tap * gap), *factors = taps + (count - 1 - tap) * wide;
            for (size_t i = 0; i < wide; i++) sum[i] += input[i] * factors[i];
        }
        isa.activate(Activation::SILU, INFINITY, sum, sum, wide, sum);
        isa.add_scaled(sum, x[row], 1, wide);
        isa.add_scaled(streams + row * wide, sum, 1, wide);
    });
}
