// The operations that treat each row by itself.
#include <sys/mman.h>
#include <unistd.h>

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

// Asking for all of a chunk's rows before reading any lets the disk seek them at once.
void Engine::fetch(Matrix table, const int32_t* ids, int count, float* out) {
    constexpr int CHUNK = 64;
    static const uintptr_t page = sysconf(_SC_PAGESIZE);
    pool.run(ceil_div(count, CHUNK), [&](int chunk) {
        const size_t first = chunk * CHUNK, end = std::min<size_t>(count, first + CHUNK);
        for (size_t i = first; i < end; i++) {
            auto start = reinterpret_cast<uintptr_t>(table.row(ids[i]));
            madvise(reinterpret_cast<void*>(start - start % page), start % page + table.row_bytes(), MADV_WILLNEED);
        }
        for (size_t i = first; i < end; i++)
            table.format->dequantise(table.row(ids[i]), table.width, table.scales ? *table.scales : 1,
                                     out + i * table.width);
    });
}

void Engine::norm(Strided residual, const float* weight, float eps, const std::vector<Update>& updates, float scale,
                  const int32_t* pick, bool centred, int rows, float* out) {
    const int width = residual.columns;
    for_rows(rows, width, [&](size_t index) {
        size_t row = pick ? std::max(pick[index], 0) : index;
        float *x = const_cast<float*>(residual[row]), *result = out + index * width;
        if (pick) std::copy_n(x, width, result), x = result;
        for (auto [values, parts, stride] : updates)
            for (int part = 0; part < parts; part++)
                isa.add_scaled(x, values + (row * parts + part) * stride, scale, width);
        if (centred) {
            float mean = std::accumulate(x, x + width, 0.0) / width;
            x = std::transform(x, x + width, result, [=](float value) { return value - mean; }) - width;
        }
        isa.rms_norm(x, weight, eps, width, result);
    });
}

void Engine::pair(const float* x, const float* hidden, States before, const float* norms, float eps, int count,
                  int width, Batch batch, float* out) {
    for_rows(batch.rows * count, 2 * width, [&](size_t index) {
        const size_t row = index / count, stream = index % count;
        int slot = batch.slots[row];
        bool first = !hidden || row == 0 || batch.slots[row - 1] != slot;
        const float* previous = first ? before.of(std::max(0, slot)) : hidden + (row - 1) * count * width;
        isa.rms_norm(x + row * width, norms, eps, width, out + 2 * index * width);
        isa.rms_norm(previous + stream * width, norms + (1 + stream) * width, eps, width, out + (2 * index + 1) * width);
    });
}

void Engine::keep(const float* hidden, int width, States target, Batch batch, Sequences sequences) {
    batch.for_spans([&](size_t first, int count, size_t slot) {
        if (batch.ranks[first] == 1) count = std::min<int64_t>(count, sequences.kept[slot]);
        std::copy_n(hidden + (first + count - 1) * width, width, target.of(slot));
    });
}

void Engine::activate(Update x, int rows, int width, Activation activation, float limit, Strided gates, float* out) {
    const int gate_width = activation == Activation::SWIGLU ? width : 0, inputs = gate_width + width;
    float* sums = floats.reserve(x.parts > 1 ? size_t(rows) * inputs : 0);
    for_rows(rows, width, [&](size_t row) {
        const float* input = x.values + row * x.parts * x.stride;
        if (x.parts > 1) {
            float* sum = sums + row * inputs;
            std::copy_n(input, inputs, sum);
            for (int part = 1; part < x.parts; part++) isa.add_scaled(sum, input + part * x.stride, 1, inputs);
            input = sum;
        }
        float* result = out + row * width;
        isa.activate(activation, limit, input, input + gate_width, width, result);
        if (gates.first) scale(result, width, sigmoid(gates[row][gates.columns - 1]), result);
    });
}

void Engine::route(const float* logits, int columns, Routing routing, Batch batch, int32_t* ids, float* weights) {
    const int count = routing.experts, used = routing.used;
    const bool softmax = routing.score == Score::SOFTMAX;
    auto score = [&](float x) {
        return routing.score == Score::SIGMOID ? sigmoid(x) : std::sqrt(x > 20 ? x : std::log1p(std::exp(x)));
    };
    float* biased = floats.reserve(routing.bias ? size_t(batch.rows) * count : 0);
    for_rows(batch.rows, count * used, [&](size_t row) {
        const float *own = logits + row * columns, *merits = routing.bias ? biased + row * count : own;
        for (int i = 0; routing.bias && i < count; i++) biased[row * count + i] = score(own[i]) + routing.bias[i];
        int32_t* best = ids + row * used;
        if (routing.table) std::copy_n(routing.table + size_t(std::max(0, batch.tokens[row])) * used, used, best);
        for (int expert = 0; expert < count && !routing.table; expert++) {
            int place = std::min(expert, used);
            for (; place > 0 && merits[expert] > merits[best[place - 1]]; place--)
                if (place < used) best[place] = best[place - 1];
            if (place < used) best[place] = expert;
        }
        float *shares = weights + row * used, total = 1e-20f;
        for (int i = 0; i < used; i++)
            total += shares[i] = softmax ? std::exp(own[best[i]] - own[best[0]]) : score(own[best[i]]);
        scale(shares, used, routing.scale / (routing.normalised || softmax ? total : 1), shares);
        for (int i = 0; i < used && routing.table; i++)
            if (int first = std::find(best, best + i, best[i]) - best; first < i) shares[first] += shares[i], best[i] = -1;
        if (batch.slots[row] < 0) std::fill_n(best, used, -1);
    });
}

void Engine::remember(Recent recent, Batch batch) {
    batch.for_spans([&](int first, int count, int slot) {
        for (int row = first + std::max(0, count - recent.length); row < first + count; row++)
            std::copy_n(recent.fresh + row * recent.fresh_stride, recent.size, recent.place(slot, batch.positions[row]));
    });
}
