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

constexpr int WINDOW = 8, LEAST_MATCH = 2, MAX_MATCH = 8, NOT_A_NUMBER = -2;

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
    float limit;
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
    const int32_t* axes;

    // The cosine and the sine for each pair.
    void find_turns(int position, const int32_t* offsets, float* turns) const {
        for (int i = 0; i < pairs; i++, turns += 2) {
            float angle = (position + (offsets && axes ? offsets[axes[i]] : 0)) * frequencies[i];
            turns[0] = angle ? std::cos(angle) : 1, turns[1] = angle ? std::sin(angle) : 0;
        }
    }

    void turn(float* x, const float* turns) const {
        int step = adjacent_pairs ? 2 : 1, gap = adjacent_pairs ? 1 : pairs;
        for (int i = 0; i < pairs; i++, x += step, turns += 2) {
            float a = x[0], b = x[gap];
            x[0] = a * turns[0] - b * turns[1], x[gap] = b * turns[0] + a * turns[1];
        }
    }

    // Norms, scales and turns a query.
    void prepare(const Isa& isa, const float* query, const float* turns, float* out) const {
        if (norms) isa.rms_norm(query, norms, eps, size, out);
        ::scale(norms ? out : query, size, scale, out);
        turn(out, turns);
    }
};

struct Update {
    const float* values;
    int parts;
    size_t stride;  // from part to part
};

struct Strided {
    const float* first;
    size_t stride;
    int columns;

    const float* operator[](size_t row) const { return first + row * stride; }
};

enum class Score { SOFTMAX, SIGMOID, ROOT_SOFTPLUS };

struct Routing {
    int experts, used;
    Score score;
    const float* bias;
    bool normalised;
    float scale;
    const int32_t* table;
};

struct Mixing {
    const float *scales, *bias;
    float eps;
    int iterations;
};

struct Ngrams {
    const int64_t* multipliers;
    const int32_t *sizes, *starts;
    int longest, heads, boundary;
};

struct Pooling {
    const float *norm, *bias;
    int halves;  // 2 if blocks overlap
};

struct Recurrence {
    bool delta_rule;
    int heads, groups, key_size, value_size;
    const float *taps, *tap_bias, *step_bias, *rates, *skip, *norm;
    float eps;
    bool sigmoid_gate;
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
    const int32_t* offsets;

    const int32_t* offsets_of(size_t row) const { return offsets ? offsets + 3 * row : nullptr; }
    size_t page(size_t row, int token) const { return page_table[size_t(slots[row]) * table_width + token / PAGE_TOKENS]; }

    // Calls body(first row, count, slot) for each span but padding.
    void for_spans(const auto& body) const {
        for (const int32_t* span = spans; span < spans + 2 * span_count; span += 2)
            if (span[1] > 0 && slots[span[0]] >= 0) body(span[0], span[1], size_t(slots[span[0]]));
    }
};

// Sizes are in bytes.
struct Recent {
    const uint8_t* fresh;
    uint8_t* ring;
    size_t fresh_stride, slot_stride, ring_stride, size;
    int length;

    uint8_t* place(int slot, int position) const { return ring + slot * slot_stride + position % length * ring_stride; }

    // Of the token that lies `back` before the row's own.
    template <class T> const T* at(const Batch& batch, int row, int back) const {
        bool is_fresh = row >= back && batch.slots[row - back] == batch.slots[row];
        return reinterpret_cast<const T*>(is_fresh ? fresh + (row - back) * fresh_stride
                                                   : place(batch.slots[row], batch.positions[row] - back));
    }
};

struct Blocks {
    int tokens;  // 0 if there are none
    uint16_t* pages;
    size_t page_stride;
    const int32_t* chosen;
    int most;  // chosen for a row

    int complete(int position) const { return tokens ? (position + 1) / tokens : 0; }
    int seen(int position) const { return chosen ? std::min(complete(position), most) : complete(position); }
    int number(size_t row, int index) const { return chosen ? chosen[row * most + index] : index; }

    uint16_t* key(const Batch& batch, size_t row, int number, int size) const {
        int last = (number + 1) * tokens - 1;
        return pages + batch.page(row, last) * page_stride + last % PAGE_TOKENS / tokens * size;
    }
};

struct Pages {
    uint8_t* first;
    size_t stride;
    bool quantised;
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
    void fetch(Matrix table, const int32_t* ids, int count, float* out);
    void norm(Strided residual, const float* weight, float eps, const std::vector<Update>&, float scale,
              const int32_t* pick, bool centred, int rows, float* out);
    void merge(Update streams, const float* weight, float eps, bool together, const std::vector<Update>&, Strided shares,
               const int32_t* pick, int rows, int count, int width, float* merged, float* out);
    void blend(const float* normed, const float* gates, int rows, int count, int width, float* out);
    void collapse(const float* streams, const float* logits, Mixing, const float* weight, float eps, int rows, int count,
                  int width, float* out, float* shares);
    void hash_ngrams(Recent tokens, Ngrams, Batch, int32_t* ids);
    void gate_values(const float* pairs, const float* queries, const float* norms, float eps, int rows, int count,
                     int width, float* out);
    void add_convolved(float* streams, Strided x, Recent normed, const float* taps, int count, int gap, Batch);
    void remember(Recent, Batch);
    void pair(const float* x, const float* hidden, States before, const float* norms, float eps, int count, int width,
              Batch, float* out);
    void keep(const float* hidden, int width, States target, Batch, Sequences);
    void linear(const float* x, int rows, const std::vector<Matrix>&, float* out, size_t stride);
    void activate(Update x, int rows, int width, Activation, float limit, Strided gates, float* out);
    void attend(float* qkv, Heads, Pages, Blocks, Batch, float* out);
    void pool_blocks(Recent x, Pooling, Heads, Blocks, Batch, std::optional<Recent> offsets);
    void select(Strided queries, Strided weights, Heads, Blocks, int count, Batch, int32_t* chosen);
    void attend_latent(Strided queries, Strided keys, Heads, const float* sinks, int window, int groups, Recent, Blocks,
                       Batch, float* out);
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
