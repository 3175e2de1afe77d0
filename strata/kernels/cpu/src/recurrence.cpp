// Mamba-2 and gated DeltaNet. A token meets the same arithmetic wherever its span starts and however long that is.
#include "engine.h"

namespace {

constexpr int HISTORY = CONVOLUTION_TAPS - 1;

struct Span {
    int first = 0, count = 0;
    bool tentative = false;  // a window: its inputs go to the journal, and the state stays
};

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

// `prepare` and `finish` cut a row into as many parts as there are groups.
struct Layer : Recurrence {
    const Isa& isa;
    const float* x;
    States history, memory, journal;
    Batch batch;
    float* out;  // holds the convolved values until the scan replaces them

    int width = heads * value_size, all_keys = groups * key_size, channels = width + 2 * all_keys;
    int part_heads = heads / groups, part_width = width / groups, blocks = ceil_div(value_size, SCAN_VALUES);
    int first_value = delta_rule ? 2 * all_keys : 0, first_key = delta_rule ? all_keys : width;
    int first_query = delta_rule ? 0 : width + all_keys;
    std::vector<Span> spans{}, span_of_row = std::vector<Span>(batch.rows);
    float* keys = nullptr;  // [group][row][key, query], so that a scan reads them in address order
    Step* steps = nullptr;  // [head][row]

    const float* input(size_t row) const { return x + row * (width + channels + heads * (1 + delta_rule)); }
    float* key_of(size_t group, int row) const { return keys + (group * batch.rows + row) * 2 * key_size; }
    Step* step_of(size_t head, int row) const { return steps + head * batch.rows + row; }
    float* output(size_t row) const { return out + row * width; }

    void plan() {
        batch.for_spans([&](int first, int count, size_t slot) {
            spans.push_back({first, count, batch.ranks[first] > 0});
            std::fill_n(&span_of_row[first], count, spans.back());
            if (spans.back().tentative) std::copy(input(first), input(first + count), journal.of(slot));
        });
    }

    Window window(int row) const {
        Window w{{}, taps, tap_bias, channels};
        const int first = span_of_row[row].first;
        for (int tap = 0, source = row - HISTORY; tap < CONVOLUTION_TAPS; tap++, source++)
            w.inputs[tap] = source >= first ? input(source) + width
                                            : history.of(batch.slots[row]) + (source - first + HISTORY) * channels;
        return w;
    }

    void prepare(int row, int part) const {
        if (!span_of_row[row].count) return;
        const Window w = window(row);
        float *key = key_of(part, row), *query = key + key_size;
        isa.convolve(w, first_value + part * part_width, part_width, output(row) + part * part_width);
        isa.convolve(w, first_key + part * key_size, key_size, key);
        isa.convolve(w, first_query + part * key_size, key_size, query);
        if (delta_rule) {
            scale(key, key_size, 1 / std::sqrt(isa.dot(key, key, key_size) + 1e-6f), key);
            scale(query, key_size, 1 / std::sqrt((isa.dot(query, query, key_size) + 1e-6f) * key_size), query);
        }
        const float overlap = delta_rule ? isa.dot(key, query, key_size) : 0, *raw = input(row) + width + channels;
        for (int i = 0; i < part_heads; i++) {
            int head = delta_rule ? i * groups + part : part * part_heads + i;
            float step = softplus(raw[head] + step_bias[head]), exponent = step * rates[head];
            float decay = exponent < -60 ? 0 : std::exp(exponent);  // stays clear of subnormal numbers
            *step_of(head, row) = {decay, delta_rule ? sigmoid(raw[heads + head]) : step, overlap};
        }
    }

    // A head's memory lies as [block of values][key][value].
    void scan(Span span, int head, int block) const {
        int group = delta_rule ? head % groups : head / part_heads, first = head * value_size + block * SCAN_VALUES;
        int count = std::min(SCAN_VALUES, value_size - block * SCAN_VALUES);
        float* held = memory.of(batch.slots[span.first]) + size_t(first) * key_size;
        thread_local std::vector<float> copy;
        if (span.tentative) copy.assign(held, held + count * key_size), held = copy.data();
        isa.scan({delta_rule, span.count, key_size, count, skip ? skip[head] : 0, held, step_of(head, span.first),
                  key_of(group, span.first), output(span.first) + first, size_t(width)});
    }

    void remember(int row, int part) const {
        const Window w = window(row);
        const int count = channels / groups, first = part * count;
        for (int i = 0; i < HISTORY; i++)
            std::copy_n(w.inputs[i + 1] + first, count, history.of(batch.slots[row]) + i * channels + first);
    }

    void finish(int row, int part) const {
        const Span span = span_of_row[row];
        const int first = part * part_width;
        float* result = output(row) + first;
        if (!span.count) return void(std::fill_n(result, part_width, 0.f));
        for (int i = 0; delta_rule && i < part_width; i += value_size)
            isa.rms_norm(result + i, norm + first + i, eps, value_size, result + i);
        if (sigmoid_gate) isa.scale_by_sigmoids(result, input(row) + first, part_width);
        else isa.activate(Activation::SWIGLU, INFINITY, input(row) + first, result, part_width, result);
        if (!delta_rule) isa.rms_norm(result, norm + first, eps, part_width, result);
        if (row + 1 == span.first + span.count && !span.tentative) remember(row, part);
    }
};

}  // namespace

void Engine::recur(const float* x, Recurrence recurrence, States history, States memory, States journal, Batch batch,
                   float* out) {
    Layer layer{recurrence, isa, x, history, memory, journal, batch, out};
    layer.plan();
    layer.keys = floats.reserve(size_t(batch.rows) * 2 * layer.all_keys);
    layer.steps = steps.reserve(size_t(batch.rows) * layer.heads);
    const int parts = layer.groups, blocks = layer.blocks, chunks = layer.heads * blocks;
    for_rows(batch.rows * parts, layer.channels / parts, [&](int i) { layer.prepare(i / parts, i % parts); });
    pool.run(layer.spans.size() * chunks,
             [&](int chunk) { layer.scan(layer.spans[chunk / chunks], chunk % chunks / blocks, chunk % blocks); });
    for_rows(batch.rows * parts, layer.channels / parts, [&](int i) { layer.finish(i / parts, i % parts); });
}

void Engine::commit(Recurrence layer, States history, States memory, States journal, Batch batch, Sequences sequences) {
    float* unused = replayed.reserve(size_t(WINDOW) * layer.heads * layer.value_size);
    batch.for_spans([&](int first, int, size_t slot) {
        if (!batch.ranks[first]) return;
        int32_t span[] = {0, sequences.kept[slot]}, ranks[] = {0};
        Batch rows{nullptr, nullptr, batch.slots + first, ranks, span, nullptr, nullptr, span[1], 1, 0, 0, nullptr};
        recur(journal.of(slot), layer, history, memory, journal, rows, unused);
    });
}
