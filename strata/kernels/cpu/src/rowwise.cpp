// The operations that treat each row by itself.
#include <cmath>
#include <numeric>
#include <stdexcept>
#include <string>

#include "engine.h"

void Engine::feed(Batch batch, Sequences sequences) {
    for (int32_t* span = batch.spans; span < batch.spans + 2 * batch.span_count; span += 2) {
        for (int row = span[0], end = row + span[1]; row < end && batch.tokens[row] < 0; row++) {
            int slot = batch.slots[row], ahead = std::max(0, batch.ranks[row] - 1);
            if (slot < 0) continue;
            int token = ahead ? sequences.proposals[slot * WINDOW + ahead - 1] : sequences.tokens[slot];
            batch.tokens[row] = std::max(0, token), batch.positions[row] = sequences.lengths[slot] + ahead;
            if (sequences.ended[slot] || token < 0) batch.slots[row] = -1, span[1]--;
        }
    }
}

void Engine::embed(Matrix table, const int32_t* tokens, int rows, float scale, float* out) {
    for (int row = 0; row < rows; row++)
        if (tokens[row] >= table.outputs)
            throw std::out_of_range("token " + std::to_string(tokens[row]) + " is not in the vocabulary");
    if (table.scales) scale *= *table.scales;
    for_rows(rows, table.width, [&](size_t row) {
        table.format->dequantise(table.row(std::max(tokens[row], 0)), table.width, scale, out + row * table.width);
    });
}

void Engine::norm(float* residual, const float* weight, float eps, const std::vector<Update>& updates, float scale,
                  const int32_t* pick, bool centred, int rows, int width, float* out) {
    for_rows(rows, width, [&](size_t index) {
        size_t row = pick ? std::max(pick[index], 0) : index;
        float *x = residual + row * width, *result = out + index * width;
        if (pick) std::copy_n(x, width, result), x = result;
        for (auto [values, parts] : updates)
            for (int part = 0; part < parts; part++)
                isa.add_scaled(x, values + (row * parts + part) * width, scale, width);
        if (centred) {
            float mean = std::accumulate(x, x + width, 0.0) / width;
            x = std::transform(x, x + width, result, [=](float value) { return value - mean; }) - width;
        }
        isa.rms_norm(x, weight, eps, width, result);
    });
}

void Engine::pair(const float* x, const float* hidden, States before, const float* norms, float eps, int width,
                  Batch batch, float* out) {
    for_rows(batch.rows, 2 * width, [&](size_t row) {
        int slot = batch.slots[row];
        bool first = row == 0 || batch.slots[row - 1] != slot;
        const float* previous = first ? before.of(std::max(0, slot)) : hidden + (row - 1) * width;
        isa.rms_norm(x + row * width, norms, eps, width, out + 2 * row * width);
        isa.rms_norm(previous, norms + width, eps, width, out + (2 * row + 1) * width);
    });
}

void Engine::keep(const float* hidden, int width, States target, Batch batch, Sequences sequences) {
    batch.for_spans([&](size_t first, int count, size_t slot) {
        if (batch.ranks[first] == 1) count = sequences.kept[slot];
        std::copy_n(hidden + (first + count - 1) * width, width, target.of(slot));
    });
}

void Engine::activate(Update x, int rows, int width, Activation activation, const float* gates, int gate_columns,
                      float* out) {
    const int gate_width = activation == Activation::SWIGLU ? width : 0, inputs = gate_width + width;
    float* sums = floats.reserve(x.parts > 1 ? size_t(rows) * inputs : 0);
    for_rows(rows, width, [&](size_t row) {
        const float* input = x.values + row * x.parts * inputs;
        if (x.parts > 1) {
            float* sum = sums + row * inputs;
            std::copy_n(input, inputs, sum);
            for (int part = 1; part < x.parts; part++) isa.add_scaled(sum, input + part * inputs, 1, inputs);
            input = sum;
        }
        float* result = out + row * width;
        isa.activate(activation, input, input + gate_width, width, result);
        if (gates) scale(result, width, sigmoid(gates[(row + 1) * gate_columns - 1]), result);
    });
}

void Engine::route(const float* logits, int columns, Routing routing, Batch batch, int32_t* ids, float* weights) {
    const int count = routing.experts, used = routing.used;
    float* biased = floats.reserve(routing.bias ? size_t(batch.rows) * count : 0);
    for_rows(batch.rows, count * used, [&](size_t row) {
        const float *scores = logits + row * columns, *merits = routing.bias ? biased + row * count : scores;
        for (int i = 0; routing.bias && i < count; i++) biased[row * count + i] = sigmoid(scores[i]) + routing.bias[i];
        int32_t* best = ids + row * used;
        for (int expert = 0; expert < count; expert++) {
            int place = std::min(expert, used);
            for (; place > 0 && merits[expert] > merits[best[place - 1]]; place--)
                if (place < used) best[place] = best[place - 1];
            if (place < used) best[place] = expert;
        }
        float *shares = weights + row * used, total = 1e-20f;
        for (int i = 0; i < used; i++) {
            float score = scores[best[i]];
            total += shares[i] = routing.sigmoid ? sigmoid(score) : std::exp(score - scores[best[0]]);
        }
        scale(shares, used, routing.scale / (routing.normalised || !routing.sigmoid ? total : 1), shares);
        if (batch.slots[row] < 0) std::fill_n(best, used, -1);
    });
}
