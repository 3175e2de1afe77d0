// Causal attention over pages, with a running softmax.
#include <cfloat>
#include <cmath>
#include <cstring>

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

struct Attention {
    const Isa& isa;
    float* qkv;
    Heads heads;
    Pages pages;
    Blocks sparse;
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

    uint8_t* page(int row, int token, int head) const {
        const int head_bytes = 2 * PAGE_TOKENS * (pages.quantised ? size + size / 16 : 2 * size);
        return pages.first + batch.page(row, token) * pages.stride + head * head_bytes;
    }

    // The row's place among the tokens that it sees, or that of the last one if it does not see itself.
    int place(int row) const {
        const int position = batch.positions[row];
        return position - (sparse.complete(position) - sparse.seen(position)) * sparse.tokens;
    }

    bool in_place(int row) const { return !pages.quantised && place(row) == batch.positions[row]; }

    // The float16 page of the tokens that the row sees from `start` on. It is made in `spare` if there is none.
    const uint16_t* seen_page(int row, int start, int head, uint16_t* spare) const {
        if (in_place(row)) return reinterpret_cast<uint16_t*>(page(row, start, head));
        const int skipped = batch.positions[row] - place(row), count = std::min(PAGE_TOKENS, place(row) + 1 - start);
        const int listed = skipped ? sparse.most * sparse.tokens : 0;
        if (count < PAGE_TOKENS) std::fill_n(spare + PAGE_TOKENS * size, PAGE_TOKENS * size, 0);
        for (int to = 0, run; to < count; to += run) {
            int index = start + to, token = index + skipped;
            run = count - to;
            if (index < listed) {
                token = sparse.number(row, index / sparse.tokens) * sparse.tokens + index % sparse.tokens;
                run = std::min(run, sparse.tokens - index % sparse.tokens);
            }
            const int from = token % PAGE_TOKENS;
            run = std::min(run, PAGE_TOKENS - from);
            if (pages.quantised) {
                isa.expand_codes(reinterpret_cast<int8_t*>(page(row, token, head)), size, from, run, to, spare);
                continue;
            }
            const uint16_t* source = reinterpret_cast<uint16_t*>(page(row, token, head));
            std::copy_n(source + from * size, run * size, spare + to * size);
            for (int i = size * PAGE_TOKENS; i < 2 * size * PAGE_TOKENS; i += PAGE_TOKENS)
                if (run == 4) std::memcpy(spare + i + to, source + i + from, 8);  // the usual block, without a call
                else std::copy_n(source + i + from, run, spare + i + to);
        }
        return spare;
    }

    void plan() {
        batch.for_spans([&](int first, int count, size_t) { spans.push_back({first, count}); });
        for (int head = 0; head < heads.keys; head++)
            for (Span span : spans)
                // The latest queries cost most, and go first.
                for (int end = (span.first + span.count) * group, count; end > span.first * group; end -= count) {
                    const int last = (end - 1) / group, pages = place(last) / PAGE_TOKENS + 1;
                    // A row that skips tokens shares its pages with no other.
                    count = std::min(TILE_QUERIES, end - (place(last) < batch.positions[last] ? last : span.first) * group);
                    int segments = span.count <= SHORT_SPAN ? ceil_div(pages, SEGMENT_PAGES) : 1;
                    for (int segment = 0; segment < segments; segment++) tasks.push_back({int(blocks.size()), segment});
                    blocks.push_back({head, end - count, count, pages, segments, partial_floats});
                    if (segments > 1) partial_floats += size_t(count) * segments * (size + 2);
                }
    }

    void begin_row(size_t row) const {
        if (batch.slots[row] < 0) std::fill_n(out + row * heads.queries * size, heads.queries * size, 0.f);
        heads.find_turns(batch.positions[row], batch.offsets_of(row), turns_of(row));
    }

    void store(Span span, int head) const {
        for (int row = span.first; row < span.first + span.count; row++) {
            float* key = input(row, first_key + head);
            int position = batch.positions[row];
            if (heads.norms) isa.rms_norm(key, heads.norms + size, heads.eps, size, key);
            heads.turn(key, turns_of(row));
            const float* value = key + heads.keys * size;
            void* target = page(row, position, head);
            if (pages.quantised) isa.store_codes(key, value, size, position % PAGE_TOKENS, static_cast<int8_t*>(target));
            else isa.store(key, value, size, position % PAGE_TOKENS, static_cast<uint16_t*>(target));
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
            heads.prepare(isa, query(block, i), turns_of(row), q.values + i * size);
            q.positions[i] = place(row), q.peak[i] = -FLT_MAX, q.total[i] = 0;
        }
        int row = (block.first + block.count - 1) / group, first = task.segment * SEGMENT_PAGES;
        int end = task.segment + 1 < block.segments ? first + SEGMENT_PAGES : block.pages;
        alignas(64) uint16_t spare[2 * PAGE_TOKENS * MAX_HEAD_SIZE];
        for (int start = first * PAGE_TOKENS; start < end * PAGE_TOKENS; start += PAGE_TOKENS) {
            bool more = in_place(row) && start + PAGE_TOKENS < block.pages * PAGE_TOKENS;
            isa.attend(q, seen_page(row, start, block.head, spare), start,
                       more ? seen_page(row, start + PAGE_TOKENS, block.head, nullptr) : nullptr);
        }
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

void Engine::attend(float* qkv, Heads heads, Pages pages, Blocks sparse, Batch batch, float* out) {
    Attention a{isa, qkv, heads, pages, sparse, batch, out};
    a.plan();
    a.partials = floats.reserve(a.partial_floats + size_t(batch.rows) * 2 * heads.pairs);
    a.turns = a.partials + a.partial_floats;
    int spans = a.spans.size();
    for_rows(batch.rows, 32 * heads.pairs, [&](size_t row) { a.begin_row(row); });
    pool.run(heads.keys * spans, [&](int chunk) { a.store(a.spans[chunk % spans], chunk / spans); });
    pool.run(a.tasks.size(), [&](int chunk) { a.attend(a.tasks[chunk]); });
    if (a.partial_floats) pool.run(a.blocks.size(), [&](int chunk) { a.join_segments(a.blocks[chunk]); });
}
