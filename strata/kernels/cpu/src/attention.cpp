// Causal attention over pages, with a running softmax.
#include <cfloat>
#include <cmath>

#include "engine.h"

namespace {

// A short span has too few queries to occupy the threads, so its context is cut into segments. The cuts are at fixed
// positions, which keeps the result independent of the batch and of the thread count.
constexpr int SHORT_SPAN = 8;
constexpr int SEGMENT_PAGES = 4;

struct Span {
    int first, count;
};

// Queries of one KV head, numbered as row * group + member.
struct Block {
    int head, first, count;
    int pages, segments;
    size_t partial;  // with several segments: where their results start, each as sums, peak and total
};

struct Task {
    int block, segment;
};

// `turns` holds the cosine and the sine for each pair.
void turn(float* x, const float* turns, const Heads& heads) {
    int step = heads.adjacent_pairs ? 2 : 1, gap = heads.adjacent_pairs ? 1 : heads.pairs;
    for (int i = 0; i < heads.pairs; i++, x += step, turns += 2) {
        float a = x[0], b = x[gap];
        x[0] = a * turns[0] - b * turns[1], x[gap] = b * turns[0] + a * turns[1];
    }
}

struct Attention {
    const Isa& isa;
    float* qkv;
    Heads heads;
    uint16_t* pages;
    size_t page_stride;
    Batch batch;
    float* out;

    int group = heads.queries / heads.keys, size = heads.size;
    int first_key = heads.queries * (1 + heads.gated);  // among the heads of a row of `qkv`
    std::vector<Span> spans{};
    std::vector<Block> blocks{};
    std::vector<Task> tasks{};
    size_t partial_floats = 0;
    float *turns = nullptr, *partials = nullptr;

    float* input(size_t row, int head) const { return qkv + (row * (first_key + 2 * heads.keys) + head) * size; }
    float* turns_of(size_t row) const { return turns + row * 2 * heads.pairs; }

    const float* query(const Block& block, int i) const {
        return input((block.first + i) / group, (block.head * group + (block.first + i) % group) * (1 + heads.gated));
    }

    float* output(const Block& block, int i) const {
        size_t query = block.first + i;
        return out + (query / group * heads.queries + block.head * group + query % group) * size;
    }

    float* partial(const Block& block, int i, int segment) const {
        return partials + block.partial + (size_t(i) * block.segments + segment) * (size + 2);
    }

    uint16_t* page(int row, int index, int head) const {
        size_t number = batch.page_table[size_t(batch.slots[row]) * batch.table_width + index];
        return pages + number * page_stride + head * 2 * PAGE_TOKENS * size;
    }

    void plan() {
        batch.for_spans([&](int first, int count, size_t) { spans.push_back({first, count}); });
        for (int head = 0; head < heads.keys; head++)
            for (Span span : spans)
                // The latest queries cost most, and go first.
                for (int end = (span.first + span.count) * group; end > span.first * group; end -= TILE_QUERIES) {
                    int count = std::min(TILE_QUERIES, end - span.first * group);
                    int pages = batch.positions[(end - 1) / group] / PAGE_TOKENS + 1;
                    int segments = span.count <= SHORT_SPAN ? ceil_div(pages, SEGMENT_PAGES) : 1;
                    for (int segment = 0; segment < segments; segment++) tasks.push_back({int(blocks.size()), segment});
                    blocks.push_back({head, end - count, count, pages, segments, partial_floats});
                    if (segments > 1) partial_floats += size_t(count) * segments * (size + 2);
                }
    }

    void begin_row(size_t row) const {
        if (batch.slots[row] < 0) std::fill_n(out + row * heads.queries * size, heads.queries * size, 0.f);
        float* pair = turns_of(row);
        for (int i = 0; i < heads.pairs; i++, pair += 2) {
            float angle = batch.positions[row] * heads.frequencies[i];
            pair[0] = std::cos(angle), pair[1] = std::sin(angle);
        }
    }

    void store(Span span, int head) const {
        for (int row = span.first; row < span.first + span.count; row++) {
            float* key = input(row, first_key + head);
            int position = batch.positions[row];
            if (heads.norms) isa.rms_norm(key, heads.norms + size, heads.eps, size, key);
            turn(key, turns_of(row), heads);
            uint16_t* target = page(row, position / PAGE_TOKENS, head);
            isa.store(key, key + heads.keys * size, size, position % PAGE_TOKENS, target);
        }
    }

    void finish(const Block& block, int i, const float* sums, float total) const {
        scale(sums, size, 1 / total, output(block, i));
        if (heads.gated) isa.scale_by_sigmoids(output(block, i), query(block, i) + size, size);
    }

    void attend(Task task) const {
        const Block& block = blocks[task.block];
        Queries q;
        q.count = block.count, q.size = size, q.stride = ceil_div(size, 64) * 64;
        std::fill_n(q.sums, q.count * q.stride, 0.f);
        for (int i = 0; i < q.count; i++) {
            int row = (block.first + i) / group;
            float* values = q.values + i * size;
            if (heads.norms) isa.rms_norm(query(block, i), heads.norms, heads.eps, size, values);
            scale(heads.norms ? values : query(block, i), size, heads.scale, values);
            turn(values, turns_of(row), heads);
            q.positions[i] = batch.positions[row], q.peak[i] = -FLT_MAX, q.total[i] = 0;
        }
        int row = block.first / group, first = task.segment * SEGMENT_PAGES;
        int end = task.segment + 1 < block.segments ? first + SEGMENT_PAGES : block.pages;
        for (int index = first; index < end; index++)
            isa.attend(q, page(row, index, block.head), index * PAGE_TOKENS,
                       index + 1 < block.pages ? page(row, index + 1, block.head) : nullptr);
        for (int i = 0; i < q.count; i++) {
            const float* sums = q.sums + i * q.stride;
            if (block.segments == 1) {
                finish(block, i, sums, q.total[i]);
            } else {
                float* rest = std::copy_n(sums, size, partial(block, i, task.segment));
                rest[0] = q.peak[i], rest[1] = q.total[i];
            }
        }
    }

    void join_segments(const Block& block) const {
        for (int i = 0; i < block.count && block.segments > 1; i++) {
            float *result = output(block, i), peak = -FLT_MAX, total = 0;
            for (int s = 0; s < block.segments; s++) peak = std::max(peak, partial(block, i, s)[size]);
            std::fill_n(result, size, 0.f);
            for (int s = 0; s < block.segments; s++) {
                const float* part = partial(block, i, s);
                float share = std::exp(part[size] - peak);
                isa.add_scaled(result, part, share, size);
                total += share * part[size + 1];
            }
            finish(block, i, result, total);
        }
    }
};

}  // namespace

void Engine::attend(float* qkv, Heads heads, uint16_t* pages, size_t page_stride, Batch batch, float* out) {
    Attention a{isa, qkv, heads, pages, page_stride, batch, out};
    a.plan();
    a.partials = floats.reserve(a.partial_floats + size_t(batch.rows) * 2 * heads.pairs);
    a.turns = a.partials + a.partial_floats;
    int spans = a.spans.size();
    for_rows(batch.rows, 32 * heads.pairs, [&](size_t row) { a.begin_row(row); });
    pool.run(heads.keys * spans, [&](int chunk) { a.store(a.spans[chunk % spans], chunk / spans); });
    pool.run(a.tasks.size(), [&](int chunk) { a.attend(a.tasks[chunk]); });
    if (a.partial_floats) pool.run(a.blocks.size(), [&](int chunk) { a.join_segments(a.blocks[chunk]); });
}
