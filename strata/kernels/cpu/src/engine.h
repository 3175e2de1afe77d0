// The operations of interface.py: each cuts its work into chunks for the pool, and runs an Isa's loops on them.
#pragma once

#include <algorithm>
#include <cmath>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "isa.h"
#include "pool.h"

constexpr int WINDOW = 8, LEAST_MATCH = 2, MAX_MATCH = 8;

inline int ceil_div(int a, int b) { return (a + b - 1) / b; }
inline float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

inline void scale(const float* x, int count, float factor, float* out) {
    for (int i = 0; i < count; i++) out[i] = x[i] * factor;
}

// A matrix, or a stack of them.
struct Matrix {
    const Format* format;
    const uint8_t* data;
    int width, outputs;
    size_t stride;  // bytes from one matrix of a stack to the next
    const float* scales;  // a factor on each matrix, or null

    size_t row_bytes() const { return size_t(width / format->block) * format->bytes; }
    size_t prepared_bytes() const { return size_t(ceil_div(width, 32)) * format->prepared_bytes; }
    const uint8_t* row(int output, int expert = 0) const { return data + expert * stride + output * row_bytes(); }
};

struct Experts {
    std::optional<Matrix> gate;
    Matrix up, down;
    int count;
    Activation activation;
};

// Rows that go through one matrix together.
struct Run {
    int expert, first, count;
};

struct Heads {
    int queries, keys, size;
    float scale;
    const float* frequencies;
    int pairs;
    bool adjacent_pairs;
    const float* norms;
    float eps;
    bool gated;
};

struct Update {
    const float* values;
    int parts;
};

struct Routing {
    int experts, used;
    bool sigmoid;
    const float* bias;
    bool normalised;
    float scale;
};

struct Recurrence {
    bool delta_rule;
    int heads, groups, key_size, value_size;
    const float *taps, *tap_bias, *step_bias, *rates, *skip, *norm;
    float eps;
};

// One kind of state, for every slot.
struct States {
    float* first;
    size_t stride;

    float* of(int slot) const { return first + slot * stride; }
};

struct Batch {
    int32_t *tokens, *positions, *slots;
    const int32_t* ranks;
    int32_t* spans;
    const int32_t *outputs, *page_table;
    int rows, span_count, output_count, table_width;

    // Calls body(first row, count, slot) for each span but padding.
    void for_spans(const auto& body) const {
        for (const int32_t* span = spans; span < spans + 2 * span_count; span += 2)
            if (span[1] > 0 && slots[span[0]] >= 0) body(span[0], span[1], size_t(slots[span[0]]));
    }
};

struct Sequences {
    int32_t *tokens, *lengths, *ended;
    const int32_t *stop_tokens, *seeds, *top_k;
    const Settings* settings;
    int32_t* counts;
    const float* bias;
    int32_t *kept, *proposals, *history;
    const int32_t *masked, *masks;
    int stop_count, history_size, vocab;
};

// Memory that an operation needs while it runs. It is kept, because fresh pages are slow.
template <class T> class Scratch {
public:
    T* reserve(size_t count) {
        if (count > capacity) items.reset(new T[2 * count]), capacity = 2 * count;
        return items.get();
    }

private:
    std::unique_ptr<T[]> items;
    size_t capacity = 0;
};

class Engine {
public:
    Engine(const Isa& isa, int threads) : isa(isa), pool(threads) {}

    void feed(Batch, Sequences);
    void embed(Matrix table, const int32_t* tokens, int rows, float scale, float* out);
    void norm(float* residual, const float* weight, float eps, const std::vector<Update>&, float scale,
              const int32_t* pick, bool centred, int rows, int width, float* out);
    void pair(const float* x, const float* hidden, States before, const float* norms, float eps, int width, Batch,
              float* out);
    void keep(const float* hidden, int width, States target, Batch, Sequences);
    void linear(const float* x, int rows, const std::vector<Matrix>&, float* out);
    void activate(Update x, int rows, int width, Activation, const float* gates, int gate_columns, float* out);
    void attend(float* qkv, Heads, uint16_t* pages, size_t page_stride, Batch, float* out);
    void recur(const float* x, Recurrence, States history, States memory, States journal, Batch, float* out);
    void commit(Recurrence, States history, States memory, States journal, Batch, Sequences);
    void route(const float* logits, int columns, Routing, Batch, int32_t* ids, float* weights);
    void experts(const float* x, int rows, const int32_t* ids, const float* weights, int used, Experts, float* out);
    void sample(const float* logits, Batch, Sequences, int32_t* drawn);
    void propose(const float* logits, const int32_t* ids, int count, Batch, Sequences);
    void look_up(Batch, Sequences);

    const Isa& isa;
    Pool pool;
    std::mutex busy;  // held by whoever runs operations

private:
    // Calls body(row) for each row, in chunks that are worth handing to another thread.
    void for_rows(int rows, int floats_in_row, const auto& body) {
        int step = std::max(1, 4096 / std::max(1, floats_in_row));
        pool.run(ceil_div(rows, step), [&](int chunk) {
            for (int row = chunk * step; row < std::min(rows, (chunk + 1) * step); row++) body(size_t(row));
        });
    }

    const uint8_t* prepare(const float* x, int rows, const Matrix&, const uint8_t* (&forms)[2]);
    void group_by_expert(const int32_t* ids, int count, int experts);
    int columns_per_chunk(int columns, int least) const;

    std::vector<Run> runs;
    std::vector<int> starts, picks;
    Scratch<uint8_t> prepared[2], inner;
    Scratch<float> floats, replayed;
    Scratch<Step> steps;
};
