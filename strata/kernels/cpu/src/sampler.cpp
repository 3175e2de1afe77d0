// Draws tokens without sorting the vocabulary.
#include <cmath>
#include <functional>

#include "engine.h"

namespace {

// `spare` has room for all the scores. Only those above the k-th so far enter it.
float kth_highest(const float* scores, int vocab, int k, float* spare) {
    float floor = -INFINITY;
    int count = 0;
    auto prune = [&] {
        std::nth_element(spare, spare + k - 1, spare + count, std::greater());
        floor = spare[k - 1], count = k;
    };
    for (int token = 0; token < vocab; token++) {
        if (scores[token] > floor) spare[count++] = scores[token];
        if (count == 2 * k) prune();
    }
    if (count >= k) prune();
    return floor;
}

// Top-p needs no cutoff: the winner is in the nucleus if the mass above it is short of p. Otherwise all scores up
// to the winner's are out, and the same noise picks again among the rest.
int choose(const Isa& isa, const float* scores, int vocab, int best, const Settings& settings, int top_k, uint32_t seed,
           int position, float* spare) {
    float peak = scores[best];
    if (!(settings.temperature > 0) || !std::isfinite(peak)) return best;
    float floor = 0 < top_k && top_k < vocab ? kth_highest(scores, vocab, top_k, spare) : -INFINITY;
    float nucleus = settings.top_p < 1 ? settings.top_p * isa.mass(scores, vocab, floor, peak) : INFINITY;
    if (settings.min_p > 0) floor = std::max(floor, float(peak + std::log(double(settings.min_p))));
    while (true) {
        int token = isa.draw(scores, vocab, floor, best, seed, position);
        if (nucleus == INFINITY || scores[token] == peak) return token;
        floor = std::nextafter(scores[token], INFINITY);
        if (isa.mass(scores, vocab, floor, peak) < nucleus) return token;
    }
}

// `scratch` has room for twice the vocabulary, and its first half may hold the logits.
int pick(const Isa& isa, const float* logits, const Sequences& s, size_t slot, int position, float* scratch) {
    const Settings& settings = s.settings[slot];
    int best = isa.score(logits, s.bias + slot * s.vocab, s.counts + slot * s.vocab, settings, s.vocab, scratch);
    return choose(isa, scratch, s.vocab, best, settings, s.top_k[slot], s.seeds[slot], position, scratch + s.vocab);
}

}  // namespace

// A window's first row takes the others along, as far as its drafts hold.
void Engine::sample(const float* logits, Batch batch, Sequences s, int32_t* drawn) {
    const size_t vocab = s.vocab, words = ceil_div(vocab, 32);
    float* scratch = floats.reserve(2 * batch.output_count * vocab);
    std::fill_n(drawn, batch.output_count, -1);
    pool.run(batch.output_count, [&](size_t index) {
        int row = batch.outputs[index];
        if (row < 0 || batch.slots[row] < 0 || batch.ranks[row] > 1) return;
        const size_t slot = batch.slots[row];
        const int32_t* stops = s.stop_tokens + slot * s.stop_count;
        float* scores = scratch + 2 * index * vocab;
        for (int ahead = 0;; ahead++, index++) {
            const float* own = logits + index * vocab;
            if (std::isnan(isa.dot(own, own, vocab))) {
                drawn[index] = NOT_A_NUMBER, s.ended[slot] = 1, s.kept[slot] = ahead + 1;
                return;
            }
            if (s.masked[slot]) {
                const int32_t* mask = s.masks + (slot * WINDOW + ahead) * words;
                for (size_t i = 0; i < vocab; i++) scores[i] = mask[i / 32] >> i % 32 & 1 ? own[i] : -INFINITY;
                own = scores;
            }
            int position = batch.positions[row] + 1, token = pick(isa, own, s, slot, position, scores);
            drawn[index] = s.tokens[slot] = token;
            s.lengths[slot] = position, s.kept[slot] = ahead + 1, s.counts[slot * vocab + token] += 2;
            s.ended[slot] = std::count(stops, stops + s.stop_count, token) > 0;
            if (position < s.history_size) s.history[slot * s.history_size + position] = token;
            bool more = ++row < batch.rows && batch.ranks[row] > 1 && batch.slots[row] >= 0;
            if (!more || s.ended[slot] || batch.tokens[row] != token) return;
        }
    });
}

void Engine::propose(const float* logits, const int32_t* ids, int count, Batch batch, Sequences s) {
    float* scratch = floats.reserve(size_t(2) * batch.rows * s.vocab);
    pool.run(batch.rows, [&](size_t row) {
        if (batch.slots[row] < 0) return;
        const size_t slot = batch.slots[row], ahead = batch.ranks[row] - 1;
        int32_t *drafts = s.proposals + slot * WINDOW, *counts = s.counts + slot * s.vocab;
        float* scores = scratch + 2 * row * s.vocab;
        std::fill_n(scores, s.vocab, -INFINITY);
        for (int i = 0; i < count; i++) scores[ids[i]] = logits[row * count + i];
        for (size_t i = 0; i < ahead; i++) counts[drafts[i]] += 2;
        drafts[ahead] = pick(isa, scores, s, slot, batch.positions[row] + 1, scores);
        for (size_t i = 0; i < ahead; i++) counts[drafts[i]] -= 2;
    });
}

void Engine::look_up(Batch batch, Sequences s) {
    batch.for_spans([&](int, int, size_t slot) {
        const int32_t* text = s.history + slot * s.history_size;
        int last = s.lengths[slot], longest = 0, found = 0;
        for (int at = last - 1; at >= 0 && longest < MAX_MATCH; at--) {
            int length = 0;
            while (length < MAX_MATCH && length <= at && text[at - length] == text[last - length]) length++;
            if (length >= LEAST_MATCH && length > longest) longest = length, found = at;
        }
        int32_t* drafts = s.proposals + slot * WINDOW;
        for (int i = 0; i < WINDOW - 1; i++) drafts[i] = longest ? text[found + 1 + i % (last - found)] : -1;
        drafts[WINDOW - 1] = longest;
    });
}
