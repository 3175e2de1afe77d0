// The arguments of operations. Most mirror the class of the same name in strata/kernels/types.py or specs.py, which
// documents its fields. arguments.py builds them by position, so the order of the fields matters.
// An absent tensor is a null pointer. Strides count elements of the pointer's type.
#pragma once

#include <algorithm>
#include <cmath>
#include <optional>

#include "isa.h"

// kernels.py checks that Python has the same values.
constexpr int MAX_VERIFY_ROWS = 8;
constexpr int MIN_MATCH = 2;
constexpr int MAX_MATCH = 8;
constexpr int NAN_TOKEN = -2;

inline int ceil_div(int a, int b) { return (a + b - 1) / b; }
inline float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }
inline float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

inline void scale(const float* x, int count, float factor, float* out) {
    for (int i = 0; i < count; i++) out[i] = x[i] * factor;
}

// A matrix of weights in the file's layout, or a stack of them with one for each expert.
struct Matrix {
    const Format* format;
    const uint8_t* data;
    int in_features, out_features;
    size_t expert_stride;
    const float* scales;  // An optional factor on each matrix.
    const int32_t* slots;  // If given, it has each expert's place in the stack.
    const float* biases;  // If given, each expert adds its row of these to its product.

    size_t row_bytes() const { return size_t(in_features / format->block_size) * format->block_bytes; }

    // Returns the size of one activation row in the form that this matrix reads.
    size_t prepared_bytes() const { return size_t(ceil_div(in_features, 32)) * format->prepared_bytes; }

    const uint8_t* row(int feature, int expert = 0) const {
        return data + (slots ? slots[expert] : expert) * expert_stride + feature * row_bytes();
    }
};

// The experts of one layer, as in ExpertWeights.
struct Experts {
    std::optional<Matrix> gate;
    Matrix up, down;
    int num_experts;
    ActivationSpec activation;
};

struct AttentionSpec {
    int num_heads, num_kv_heads, head_dim;
    float scale;
    const float* rope_frequencies;
    int rope_pairs;
    bool rope_interleaved;
    const float* qk_norms;
    float eps;
    bool gated;
    const int32_t* mrope_axes;
    int sliding_window;
    const float* sinks;
    bool normed_values;

    // Returns the first position that a row at this position sees one by one.
    int first_visible(int position) const { return sliding_window ? std::max(0, position + 1 - sliding_window) : 0; }

    // Writes RoPE's cosine and sine for each pair of channels at a position.
    void compute_cos_sin(int position, const int32_t* mrope_offsets, float* cos_sin) const {
        for (int i = 0; i < rope_pairs; i++, cos_sin += 2) {
            int offset = mrope_offsets && mrope_axes ? mrope_offsets[mrope_axes[i]] : 0;
            float angle = (position + offset) * rope_frequencies[i];
            cos_sin[0] = angle ? std::cos(angle) : 1;
            cos_sin[1] = angle ? std::sin(angle) : 0;
        }
    }

    // Applies RoPE to one head in place.
    void rotate(float* x, const float* cos_sin) const {
        auto rotate_pair = [&](int pair, float& first, float& second) {
            const float cos = cos_sin[2 * pair];
            const float sin = cos_sin[2 * pair + 1];
            const float a = first;
            const float b = second;
            first = a * cos - b * sin;
            second = b * cos + a * sin;
        };
        // With a loop for each layout, the compiler can use vectors.
        if (rope_interleaved)
            for (int i = 0; i < rope_pairs; i++) rotate_pair(i, x[2 * i], x[2 * i + 1]);
        else
            for (int i = 0; i < rope_pairs; i++) rotate_pair(i, x[i], x[rope_pairs + i]);
    }

    // Norms, scales and rotates a query.
    void prepare_query(const Isa& isa, const float* query, const float* cos_sin, float* out) const {
        if (qk_norms) isa.rms_norm(query, qk_norms, eps, head_dim, out);
        ::scale(qk_norms ? out : query, head_dim, scale, out);
        rotate(out, cos_sin);
    }
};

// Rows that each consist of several parts: terms that are still to be added up, or residual streams.
struct Update {
    const float* values;
    int parts;
    size_t part_stride;
};

// Rows that may be some of the columns of a wider tensor.
struct Strided {
    const float* first;
    size_t stride;
    int columns;

    const float* operator[](size_t row) const { return first + row * stride; }
};

enum class ScoringFunction { SOFTMAX, SIGMOID, ROOT_SOFTPLUS };

struct RoutingSpec {
    int num_experts, top_k;
    ScoringFunction score;
    const float* bias;
    bool normalised;
    float scale;
    const int32_t* hash_table;
    const float* expert_scales;
};

struct HyperConnectionSpec {
    const float* scales;
    const float* bias;
    float eps;
    int iterations;
};

struct NgramSpec {
    const int64_t* multipliers;
    const int32_t* sizes;
    const int32_t* starts;
    int max_length, num_heads, boundary;
};

struct PoolingSpec {
    const float* norm;
    const float* bias;
    int halves;  // This is 2 if blocks overlap, and otherwise 1.
    const float* layer_norm_bias;
};

struct RecurrenceSpec {
    bool delta_rule;
    int num_heads, num_groups, key_dim, value_dim;
    const float* conv_weight;
    const float* conv_bias;
    const float* dt_bias;
    const float* decay_rates;
    const float* skip;
    const float* norm;
    float eps;
    bool sigmoid_gate, tiled_heads;
    float log_decay_bound;
};

// One kind of state, for every sequence slot.
struct States {
    float* first;
    size_t stride;

    float* of(int seq_slot) const { return first + seq_slot * stride; }
};

struct RecurrentState {
    RecurrenceSpec spec;
    States conv_state, ssm_state, journal;
};

struct Batch {
    int32_t* tokens;
    int32_t* positions;
    int32_t* seq_slots;
    const int32_t* verify_ranks;
    int32_t* spans;
    const int32_t* output_rows;
    const int32_t* page_table;
    int rows, num_spans, num_outputs, page_table_width;
    const int32_t* mrope_offsets;

    const int32_t* mrope_offsets_of(size_t row) const { return mrope_offsets ? mrope_offsets + 3 * row : nullptr; }

    // Returns the page that holds a position of the row's sequence.
    size_t page(size_t row, int position) const {
        return page_table[size_t(seq_slots[row]) * page_table_width + position / PAGE_TOKENS];
    }

    // Calls body(first row, count, seq_slot) for each span that is not padding.
    void for_spans(const auto& body) const {
        for (const int32_t* span = spans; span < spans + 2 * num_spans; span += 2)
            if (span[1] > 0 && seq_slots[span[0]] >= 0) body(span[0], span[1], size_t(seq_slots[span[0]]));
    }
};

// The rows may be of any type, so they are addressed in bytes.
struct RecentRows {
    const uint8_t* fresh;
    uint8_t* ring;
    size_t fresh_stride, slot_stride, ring_stride, row_bytes;
    int ring_length;

    uint8_t* ring_row(int seq_slot, int position) const {
        return ring + seq_slot * slot_stride + position % ring_length * ring_stride;
    }

    // Returns the values of the token that lies `back` positions before the row's.
    template <class T> const T* at(const Batch& batch, int row, int back) const {
        bool is_fresh = row >= back && batch.seq_slots[row - back] == batch.seq_slots[row];
        return reinterpret_cast<const T*>(is_fresh ? fresh + (row - back) * fresh_stride
                                                   : ring_row(batch.seq_slots[row], batch.positions[row] - back));
    }
};

struct KeyBlocks {
    int block_size;  // This is 0 if the layer has no blocks.
    uint16_t* pages;
    size_t page_stride;
    const int32_t* selected;
    int max_selected;  // The length of a row of `selected`.

    int num_complete(int position) const { return block_size ? (position + 1) / block_size : 0; }

    int num_visible(int position) const {
        return selected ? std::min(num_complete(position), max_selected) : num_complete(position);
    }

    // Returns the number of the index-th block that the row sees.
    int visible_block(size_t row, int index) const { return selected ? selected[row * max_selected + index] : index; }

    uint16_t* key(const Batch& batch, size_t row, int block, int head_dim) const {
        int last = (block + 1) * block_size - 1;
        return pages + batch.page(row, last) * page_stride + last % PAGE_TOKENS / block_size * head_dim;
    }
};

// One layer's KV cache, in float16 or in 8 bits.
struct Pages {
    uint8_t* first;
    size_t stride;
    bool quantised;
    // If this is not 0, `stride` lies between sequence slots, and each has a ring of so many pages side by side.
    int ring_pages;
};

struct Sequences {
    int32_t* last_tokens;
    int32_t* lengths;
    int32_t* ended;
    const int32_t* stop_tokens;
    const int32_t* seeds;
    const int32_t* top_k;
    const SamplingSettings* settings;
    const int32_t* repeat_last_n;
    int32_t* counts;
    int32_t* last_used;
    const float* bias;
    int32_t* num_accepted;
    int32_t* draft_tokens;
    int32_t* history;
    const int32_t* masked;
    const int32_t* masks;
    int max_stop_tokens, history_size, vocab_size;
};
