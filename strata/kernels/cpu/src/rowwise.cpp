// The operations that treat each row by itself.
#include <cmath>
#include <stdexcept>
#include <string>

#include "engine.h"

void Engine::feed(Batch batch, Sequences sequences) {
    for (int row = 0; row < batch.rows; row++) {
        int slot = batch.slots[row];
        if (batch.tokens[row] >= 0 || slot < 0) continue;
        batch.tokens[row] = sequences.tokens[slot], batch.positions[row] = sequences.lengths[slot];
        if (sequences.ended[slot]) batch.slots[row] = -1;
    }
}

void Engine::embed(Matrix table, const int32_t* tokens, int rows, float scale, float* out) {
    for (int row = 0; row < rows; row++)
        if (tokens[row] >= table.outputs)
            throw std::out_of_range("token " + std::to_string(tokens[row]) + " is not in the vocabulary");
    for_rows(rows, table.width, [&](size_t row) {
        table.format->dequantise(table.row(std::max(tokens[row], 0)), table.width, scale, out + row * table.width);
    });
}

void Engine::norm(float* residual, const float* weight, float eps, const float* update, int parts, float scale,
                  const int32_t* pick, int rows, int width, float* out) {
    for_rows(rows, width, [&](size_t index) {
        size_t row = pick ? std::max(pick[index], 0) : index;
        float *x = residual + row * width, *result = out + index * width;
        if (pick) std::copy_n(x, width, result), x = result;
        for (int part = 0; part < parts; part++) isa.add_scaled(x, update + (row * parts + part) * width, scale, width);
        isa.rms_norm(x, weight, eps, width, result);
    });
}

void Engine::activate(const float* x, int rows, int width, Activation activation, float* out) {
    int gate_width = activation == Activation::SWIGLU ? width : 0;
    for_rows(rows, width, [&](size_t row) {
        const float* gate = x + row * (gate_width + width);
        isa.activate(activation, gate, gate + gate_width, width, out + row * width);
    });
}

void Engine::route(const float* logits, int count, int used, Batch batch, int32_t* ids, float* weights) {
    for_rows(batch.rows, count * used, [&](size_t row) {
        const float* scores = logits + row * count;
        int32_t* best = ids + row * used;
        for (int expert = 0; expert < count; expert++) {
            int place = std::min(expert, used);
            for (; place > 0 && scores[expert] > scores[best[place - 1]]; place--)
                if (place < used) best[place] = best[place - 1];
            if (place < used) best[place] = expert;
        }
        float *shares = weights + row * used, total = 0;
        for (int i = 0; i < used; i++) total += shares[i] = std::exp(scores[best[i]] - scores[best[0]]);
        for (int i = 0; i < used; i++) shares[i] /= total;
        if (batch.slots[row] < 0) std::fill_n(best, used, -1);
    });
}
