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

}  // namespace

void Engine::sample(const float* logits, int vocab, Batch batch, Sequences sequences, int32_t* drawn) {
    float* scratch = floats.reserve(size_t(2) * batch.output_count * vocab);
    pool.run(batch.output_count, [&](size_t index) {
        drawn[index] = -1;
        int row = batch.outputs[index];
        if (row < 0 || batch.slots[row] < 0) return;
        size_t slot = batch.slots[row];
        int position = batch.positions[row] + 1;
        const Settings& settings = sequences.settings[slot];
        int32_t* counts = sequences.counts + slot * vocab;
        float* scores = scratch + 2 * index * vocab;
        int best = isa.score(logits + index * vocab, sequences.bias + slot * vocab, counts, settings, vocab, scores);
        int token = choose(isa, scores, vocab, best, settings, sequences.top_k[slot], sequences.seeds[slot], position,
                           scores + vocab);
        const int32_t* stops = sequences.stop_tokens + slot * sequences.stop_count;
        drawn[index] = sequences.tokens[slot] = token;
        sequences.lengths[slot] = position;
        sequences.ended[slot] = std::count(stops, stops + sequences.stop_count, token) > 0;
        counts[token] += 2;
    });
}
