// Keys that stand for blocks of tokens: making them, choosing among them, and latent attention over them.
#include <cfloat>
#include <cmath>
#include <numeric>

#include "engine.h"

void Engine::pool_blocks(Recent x, Pooling pooling, Heads heads, Blocks blocks, Batch batch,
                         std::optional<Recent> offsets) {
    const int tokens = blocks.tokens, size = heads.size, values = pooling.halves * size;
    for_rows(batch.rows, 16 * size, [&](size_t row) {
        const int position = batch.positions[row], count = std::min(pooling.halves * tokens, position + 1);
        if (batch.slots[row] < 0 || (position + 1) % tokens) return;
        float key[MAX_HEAD_SIZE] = {}, peak[MAX_HEAD_SIZE], total[MAX_HEAD_SIZE] = {}, turns[MAX_HEAD_SIZE];
        auto each_channel = [&](auto body) {
            for (int back = 0; back < count; back++) {
                const int start = back < tokens ? values - size : 0, place = (position - back) % tokens * values + start;
                const float* input = x.at<float>(batch, row, back) + start;
                for (int i = 0; i < size; i++)
                    body(i, input[i], pooling.bias ? input[values + i] + pooling.bias[place + i] : 0.f);
            }
        };
        std::fill_n(peak, size, -FLT_MAX);
        each_channel([&](int i, float, float logit) { peak[i] = std::max(peak[i], logit); });
        each_channel([&](int i, float value, float logit) {
            float share = std::exp(logit - peak[i]);
            key[i] += share * value, total[i] += share;
        });
        for (int i = 0; i < size; i++) key[i] /= total[i];
        isa.rms_norm(key, pooling.norm, heads.eps, size, key);
        heads.find_turns(position + 1 - tokens, offsets ? offsets->at<int32_t>(batch, row, tokens - 1) : nullptr, turns);
        heads.turn(key, turns);
        isa.to_halves(key, size, blocks.key(batch, row, position / tokens, size));
    });
}

// A few rows at a time, so that the scores take little memory however long the context is.
void Engine::select(Strided queries, Strided weights, Heads heads, Blocks blocks, int count, Batch batch,
                    int32_t* chosen) {
    constexpr int ROWS = 32, PIECE = 256;
    std::vector<int> crowded;
    size_t most = 0;
    for (int row = 0; row < batch.rows; row++) {
        std::iota(chosen + size_t(row) * count, chosen + size_t(row + 1) * count, 0);
        if (int complete = blocks.complete(batch.positions[row]); batch.slots[row] >= 0 && complete > count)
            crowded.push_back(row), most = std::max<size_t>(most, complete);
    }
    const size_t width = queries.columns, pieces = ceil_div(most, PIECE);
    float *turned = floats.reserve(ROWS * (width + 2 * most)), *scores = turned + ROWS * width;
    for (size_t first = 0; first < crowded.size(); first += ROWS) {
        const int* rows = &crowded[first];
        const int together = std::min<size_t>(ROWS, crowded.size() - first);
        pool.run(together, [&](int i) {
            float turns[MAX_HEAD_SIZE];
            heads.find_turns(batch.positions[rows[i]], batch.offsets_of(rows[i]), turns);
            for (size_t start = 0; start < width; start += heads.size)
                heads.prepare(isa, queries[rows[i]] + start, turns, turned + i * width + start);
        });
        pool.run(together * pieces, [&](int chunk) {
            const int i = chunk % together, row = rows[i], start = chunk / together * PIECE;
            for (int block = start; block < std::min(start + PIECE, blocks.complete(batch.positions[row])); block++) {
                float score = isa.score_key(turned + i * width, weights.first ? weights[row] : nullptr, heads.queries,
                                            heads.size, blocks.key(batch, row, block, heads.size));
                scores[2 * i * most + block] = std::isnan(score) ? 0 : score;  // sorting needs an order
            }
        });
        pool.run(together, [&](int i) {
            const int complete = blocks.complete(batch.positions[rows[i]]);
            float *own = scores + 2 * i * most, *sorted = std::copy_n(own, complete, own + most) - complete;
            std::nth_element(sorted, sorted + count - 1, sorted + complete, std::greater());
            const float least = sorted[count - 1];
            int ties = std::count(sorted, sorted + count, least);
            int32_t* next = chosen + size_t(rows[i]) * count;
            for (int block = 0; block < complete; block++)
                if (own[block] > least || (own[block] == least && ties-- > 0)) *next++ = block;
        });
    }
}

// Each task lays out what its row sees as pages, one after another, for some of the heads.
void Engine::attend_latent(Strided queries, Strided keys, Heads heads, const float* sinks, int window, int groups,
                           Recent recent, Blocks blocks, Batch batch, float* out) {
    const int size = heads.size, each = batch.rows >= pool.threads() ? 32 : 16, tasks = ceil_div(heads.queries, each);
    float* all_turns = floats.reserve(size_t(batch.rows) * size);
    for_rows(batch.rows, 8 * size, [&](size_t row) {
        float key[MAX_HEAD_SIZE];
        heads.find_turns(batch.positions[row], nullptr, all_turns + row * size);
        isa.rms_norm(keys[row], heads.norms + size, heads.eps, size, key);
        heads.turn(key, all_turns + row * size);
        isa.to_halves(key, size, const_cast<uint16_t*>(recent.at<uint16_t>(batch, row, 0)));
    });
    pool.run(batch.rows * tasks, [&](int task) {
        const int row = task / tasks, first = task % tasks * each, position = batch.positions[row];
        const int near = std::min(window, position + 1), seen = batch.slots[row] < 0 ? 0 : near + blocks.seen(position);
        float turns[MAX_HEAD_SIZE];
        std::copy_n(all_turns + size_t(row) * size, size, turns);
        Queries q;
        q.count = std::min(each, heads.queries - first), q.size = size, q.stride = ceil_div(size, 64) * 64;
        std::fill_n(q.sums, q.count * q.stride, 0.f);
        for (int i = 0; i < q.count; i++) {
            heads.prepare(isa, queries[row] + (first + i) * size, turns, q.values + i * size);
            q.positions[i] = seen - 1, q.peak[i] = sinks[first + i], q.total[i] = 1;
        }
        alignas(64) uint16_t page[2 * PAGE_TOKENS * MAX_HEAD_SIZE];
        for (int start = 0; start < seen; start += PAGE_TOKENS) {
            for (int token = 0, index = start; token < PAGE_TOKENS; token++, index += index + 1 < seen)
                std::copy_n(index < near ? recent.at<uint16_t>(batch, row, index)
                                         : blocks.key(batch, row, blocks.number(row, index - near), size),
                            size, page + token * size);
            for (int i = 0; i < size; i++)
                for (int token = 0; token < PAGE_TOKENS; token++)
                    page[(size + i) * PAGE_TOKENS + token] = page[token * size + i];
            isa.attend(q, page, start, nullptr);
        }
        for (int i = 0; i < heads.pairs; i++) turns[2 * i + 1] *= -1;
        for (int i = 0, members = heads.queries / groups; i < q.count; i++) {
            const size_t head = first + i;
            float* result = out + ((head / members * batch.rows + row) * members + head % members) * size;
            scale(q.sums + i * q.stride, size, 1 / q.total[i], result);
            heads.turn(result, turns);
        }
    });
    remember(recent, batch);
}
