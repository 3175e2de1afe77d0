// The inner loops, which simd/isa.cpp provides once for each instruction set.
// This header holds no code: a function shared with those objects could be linked in a form that the CPU cannot run.
#pragma once

#include <cstddef>
#include <cstdint>

constexpr int PAGE_TOKENS = 64;
constexpr int TILE_ROWS = 128;    // the most activation rows in one call of `multiply`
constexpr int TILE_COLUMNS = 64;  // and the most outputs
constexpr int TILE_QUERIES = 48;  // the most queries in one call of `attend`
constexpr int MAX_HEAD_SIZE = 512;
constexpr int CONVOLUTION_TAPS = 4;
constexpr int SCAN_VALUES = 32;  // the most values in one call of `scan`

enum class Activation { SWIGLU, RELU2, IDENTITY, SILU };

// 32 activations, as quantised weights read them.
struct Quantised {
    int8_t codes[32];
    float scale;
    float sum, half_sums[2];  // of the codes
};

// Some outputs of one matrix, for some rows.
struct Product {
    const uint8_t* weights;  // the first output's
    const uint8_t* next;     // what this thread will probably read afterwards
    size_t* fetched;         // bytes already prefetched: of `weights` before the call, and of `next` after it
    size_t row_bytes;
    int width, columns, rows;
    const uint8_t* const* inputs;  // each row, as `prepare` wrote it
    float (*out)[TILE_COLUMNS];    // places past `columns` may be overwritten
};

struct Format {
    int type;             // GGML's number
    int block, bytes;     // the weights and the bytes in a block
    int prepared_bytes;   // for every 32 activations, or part of 32
    void (*prepare)(const float* x, int width, uint8_t* prepared);
    void (*multiply)(const Product&);
    void (*dequantise)(const uint8_t* row, int width, float scale, float* out);
};

// In the form that simd/codebooks.h reads.
struct Codebook {
    int8_t levels[16];
    uint32_t entries[2048];
};

extern Codebook codebooks[32];  // by GGML's number; kernels.py fills them before any product

// Queries that share a KV head, and their running softmax.
struct Queries {
    int count, size, stride;  // `stride` is `size`, rounded up to 64
    int positions[TILE_QUERIES];
    float peak[TILE_QUERIES], total[TILE_QUERIES];
    alignas(64) float values[TILE_QUERIES * MAX_HEAD_SIZE];  // turned and scaled, `size` apart
    alignas(64) float sums[TILE_QUERIES * MAX_HEAD_SIZE];    // `stride` apart
};

// One token's causal convolution. Each pointer is to channel 0.
struct Window {
    const float* inputs[CONVOLUTION_TAPS];  // oldest first
    const float *taps, *bias;
    int channels;
};

// What one token does to one head's memory.
struct Step {
    float decay, strength;
    float overlap;  // of key and query; for the delta rule
};

// Consecutive tokens, and some of one head's values.
struct Scan {
    bool delta_rule;
    int tokens, key_size, count;
    float skip;
    float* memory;      // [key][value]
    const Step* steps;  // [token]
    const float* keys;  // each token's key, then its query
    float* values;      // `stride` apart; the results replace them
    size_t stride;
};

struct Settings {
    float temperature, top_p, min_p, repeat, presence, frequency;
};

struct Isa {
    const Format* formats;
    int format_count;

    void (*add_scaled)(float* sum, const float* x, float scale, int count);
    void (*rms_norm)(const float* x, const float* weight, float eps, int count, float* out);
    void (*activate)(Activation, float limit, const float* gate, const float* up, int count, float* out);

    // A head's part of a page is its values as [token][channel], then its keys as [channel][token].
    void (*store)(const float* key, const float* value, int size, int token, uint16_t* page);
    // In 8 bits, both are codes in that order, followed likewise by a float16 scale for each 32 channels.
    void (*store_codes)(const float* key, const float* value, int size, int token, int8_t* page);
    void (*expand_codes)(const int8_t* page, int size, int from, int count, int to, uint16_t* target);
    void (*attend)(Queries&, const uint16_t* page, int first_position, const uint16_t* next_page);
    void (*to_halves)(const float* x, int count, uint16_t* out);
    // The weighted sum of the ReLU of each query times the key. Without weights, they are 1.
    float (*score_key)(const float* queries, const float* weights, int heads, int size, const uint16_t* key);

    // Applies bias, penalties and temperature, and returns the best token.
    int (*score)(const float* logits, const float* bias, const int32_t* counts, const Settings&, int vocab, float* out);
    // The sum of exp(score - peak) over the scores from `floor` up.
    float (*mass)(const float* scores, int vocab, float floor, float peak);
    // The token with the highest score plus Gumbel noise, among `best` and the scores from `floor` up.
    int (*draw)(const float* scores, int vocab, float floor, int best, uint32_t seed, uint32_t position);

    void (*scale_by_sigmoids)(float* x, const float* gates, int count);
    float (*dot)(const float* a, const float* b, int count);
    // The SiLU of `count` channels from `first`.
    void (*convolve)(const Window&, int first, int count, float* out);
    void (*scan)(const Scan&);
};

extern const Isa portable, avx2, avx512;
