#include "placement.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <stdexcept>
#include <string>
#include <tuple>

namespace {

using std::to_string;

constexpr double FORGOTTEN = 1e-200;  // lower scores become 0, since denormal numbers are slow
constexpr double PATIENCE = 4;        // owing this many uploads forces an unbalanced split
constexpr int MANY_MISSES = 6;        // with fewer, one side is late however they are split
constexpr double NUDGE = 0.01, LEAST_SHARE = 0.1;
constexpr int ROUTES_PER_UPLOAD = 512;  // that the GPU works through, dense parts included, while one expert uploads

[[noreturn]] void refuse(const std::string& cause) { throw std::invalid_argument(cause); }

}  // namespace

// A half-life of one token already puts the latest use above all earlier ones together.
Placement::Placement(const std::vector<std::pair<int, int>>& sizes, const std::vector<int>& slots, double half_life,
                     const std::optional<std::vector<int>>& ring)
    : half_life(std::max(half_life, 1.)), frozen(ring) {
    if (!(half_life > 0)) refuse("the half-life must be positive");
    if (ring && ring->size() != slots.size()) refuse("each pool needs a ring");
    for (size_t pool = 0; pool < slots.size(); pool++) {
        int count = slots[pool], changing = ring ? (*ring)[pool] : count;
        if (count < 0 || count > UPLOAD) refuse("a pool cannot have " + to_string(count) + " slots");
        if (changing < 0 || changing > count)
            refuse("a ring of " + to_string(changing) + " does not fit a pool of " + to_string(count));
        pools.push_back({count, count - changing, 0});
    }
    int most = 0;
    for (auto [count, pool] : sizes) {
        if (count < 1) refuse("a layer cannot have " + to_string(count) + " experts");
        if (size_t(pool) >= pools.size()) refuse("there is no pool " + to_string(pool));
        Layer& layer = layers.emplace_back();
        layer.pool = pool;
        layer.slots.resize(count), layer.held.resize(count), layer.movable.reserve(count);
        most = std::max(most, count);
    }
    rows.resize(most), distinct.reserve(most), guessed.reserve(most);
    forget();
}

void Placement::forget() {
    for (Layer& layer : layers) {
        size_t count = layer.slots.size();
        layer.slots.assign(count, ELSEWHERE), layer.scores.assign(count, 0), layer.counts.assign(count, 0);
        layer.movable.clear(), layer.stale = true;
    }
    for (Slots& pool : pools) pool.taken = pool.fixed;
    totals = {}, streamed = {}, profile_routes = owed = 0, guessed_layer = -1;
}

std::vector<std::vector<int32_t>> Placement::fill(const std::optional<Counts>& counts) {
    auto fits = [](auto& saved, const Layer& layer) {
        return saved.size() == layer.slots.size() && std::ranges::min(saved) >= 0;
    };
    if (counts && !std::ranges::equal(*counts, layers, fits)) refuse("the counts do not fit these layers");
    std::lock_guard lock(busy);
    forget();
    std::vector<std::tuple<double, double, int, int>> ranking;  // equals are taken from each layer in turn
    for (int index = 0; Layer & layer : layers) {
        if (counts) layer.counts = (*counts)[index];
        std::ranges::copy(layer.counts, layer.scores.begin());
        profile_routes = std::max(profile_routes, std::reduce(layer.scores.begin(), layer.scores.end()));
        for (int expert = 0; expert < experts(index); expert++)
            ranking.emplace_back(-layer.scores[expert], double(expert) / experts(index), index, expert);
        index++;
    }
    std::ranges::sort(ranking);
    std::vector<int> chosen(pools.size()), placed(pools.size());
    for (auto [score, turn, index, expert] : ranking) {
        int pool = layers[index].pool;
        if (chosen[pool]++ < (frozen ? pools[pool].fixed : pools[pool].count)) layers[index].slots[expert] = 0;
    }
    std::vector<std::vector<int32_t>> tables;  // slots rise with the experts, so neighbours can be copied together
    for (Layer& layer : layers) {
        auto& table = tables.emplace_back(layer.slots);
        for (size_t expert = 0; expert < table.size(); expert++) {
            if (table[expert] == ELSEWHERE) continue;
            table[expert] = (layer.slots[expert] = placed[layer.pool]++) | UPLOAD;
            if (!frozen) layer.movable.push_back(expert), pools[layer.pool].taken++;
        }
    }
    return tables;
}

// Only a request says how many routes make a token, so the first one scales the profile.
void Placement::weigh_profile(int used) {
    double worth = std::min(1., half_life * used / std::exchange(profile_routes, 0));
    for (Layer& layer : layers) {
        for (double& score : layer.scores) score *= worth;
        layer.stale = true;
    }
}

void Placement::check(int layer, Choices choices) const {
    int count = experts(layer);
    if (!count) refuse("there is no layer " + to_string(layer));
    for (int id : choices.all())
        if (id < -1 || id >= count) refuse("layer " + to_string(layer) + " has no expert " + to_string(id));
}

void Placement::count_routes(Layer& layer, Choices ids) {
    int tokens = 0;  // rows of padding are none
    for (int row = 0; row < ids.rows; row++) {
        bool real = false;
        for (int id : ids.all().subspan(size_t(row) * ids.used, ids.used)) {
            if (id < 0) continue;
            if (!rows[id]++) distinct.push_back(id);
            real = true;
        }
        tokens += real;
    }
    if (tokens && profile_routes) weigh_profile(ids.used);
    double decay = std::exp2(-tokens / half_life);
    for (double& score : layer.scores) score = (score < FORGOTTEN ? 0 : score) * decay;
    // Like a profile, a prompt is worth one half-life at most, or its early layers would evict all the later ones.
    double worth = std::min(1., half_life / std::max(tokens, 1));
    for (int id : distinct) {
        layer.scores[id] += worth * rows[id], layer.counts[id] += rows[id], totals.routes += rows[id];
        layer.held[id] = true;
    }
    layer.stale = true;
}

// If the share is the link's part of both sides' speed, floor((misses + 1) * share) uploads end the call soonest.
// What is owed shifts that threshold, so it is repaid in the calls where this costs least.
int Placement::share_of(int misses, int rows) {
    on_trial = balancing && misses >= MANY_MISSES ? &leanings[std::bit_width(unsigned(rows))] : nullptr;
    double share = std::clamp(upload_share + (on_trial ? *on_trial : 0), 0., 1.), exact = misses * share;
    int uploads = std::clamp(std::floor(exact + share + owed / PATIENCE), std::floor(exact), std::ceil(exact));
    owed += exact - uploads;
    return uploads;
}

void Placement::rebalance(bool cpu_was_late) {
    std::lock_guard lock(busy);
    if (double* leaning = std::exchange(on_trial, nullptr))
        *leaning = std::clamp(*leaning + (cpu_was_late ? NUDGE : -NUDGE), LEAST_SHARE - upload_share, 1 - upload_share);
}

void Placement::route(int index, Choices ids, Choices guesses, int32_t* slots, int32_t* early) {
    check(index, ids);
    bool guessing = guesses.rows && experts(index + 1);
    if (guessing) check(index + 1, guesses);
    std::lock_guard lock(busy);
    Layer& layer = layers[index];
    std::fill_n(slots, experts(index), ELSEWHERE);
    std::fill_n(early, experts(index + 1), ELSEWHERE);
    count_routes(layer, ids);
    if (std::exchange(guessed_layer, -1) == index)
        for (int id : guessed) totals.early_used += rows[id] > 0;

    std::erase_if(distinct, [&](int id) {
        if (layer.slots[id] < 0 || (frozen && layer.slots[id] >= pools[layer.pool].fixed)) return false;
        slots[id] = layer.slots[id], totals.hits += std::exchange(rows[id], 0);
        return true;
    });
    int uploads = frozen ? 0 : share_of(distinct.size(), ids.rows);
    std::ranges::partial_sort(distinct, distinct.begin() + uploads, {},
                              [&](int id) { return std::tuple(-rows[id], -layer.scores[id], id); });
    for (int id : distinct) {
        if (uploads-- > 0 && admit(layer, id)) slots[id] = layer.slots[id] | UPLOAD, totals.uploads++;
        else totals.computed += rows[id];
        rows[id] = 0;
    }
    distinct.clear();
    if (guessing && !frozen) upload_early(index + 1, guesses, early);
    release(index);
}

void Placement::upload_early(int index, Choices guesses, int32_t* early) {
    Layer& layer = layers[index];
    for (int id : guesses.all())
        if (id >= 0) layer.held[id] = true;
    layer.stale = true;
    guessed.clear(), guessed_layer = index;
    const int most = prefetch + guesses.rows * guesses.used / ROUTES_PER_UPLOAD;
    for (int i = 0; i < guesses.rows * guesses.used && int(guessed.size()) < most; i++) {
        int id = guesses.ids[i % guesses.rows * guesses.used + i / guesses.rows];  // every row's best comes first
        if (id < 0 || layer.slots[id] >= 0) continue;
        if (!admit(layer, id)) break;
        early[id] = layer.slots[id] | UPLOAD, totals.early_uploads++;
        guessed.push_back(id);
    }
    release(index);
}

void Placement::stream(int index, int first, int last, const int32_t* routed, int32_t* slots) {
    check(index, {});
    auto name = [&] {
        return "experts " + to_string(first) + " to " + to_string(last) + " of layer " + to_string(index);
    };
    if (first < 0 || first > last || last > experts(index)) refuse("there are no " + name());
    std::lock_guard lock(busy);
    Layer& layer = layers[index];
    const Range before = streamed;
    hold(before), hold({index, first, last});

    int room = pools[layer.pool].count - pools[layer.pool].taken;
    for (const Layer& other : layers)
        if (other.pool == layer.pool)
            room += std::ranges::count(other.movable, 0, [&](int id) { return other.held[id]; });
    bool fits = std::count(layer.slots.begin() + first, layer.slots.begin() + last, ELSEWHERE) <= room;
    if (fits) {
        std::fill_n(slots, experts(index), LATER);
        for (int id = first; id < last; id++) {
            if (routed && !routed[id]) continue;
            bool missing = layer.slots[id] < 0;
            if (missing) admit(layer, id), totals.streamed++;
            slots[id] = layer.slots[id] | (missing ? UPLOAD : 0);
        }
        streamed = {index, first, last}, guessed_layer = -1;
    }
    release(before.layer), release(index);
    if (!fits) refuse("too few slots are free to stream " + name());
}

void Placement::hold(Range range) {
    Layer& layer = layers[range.layer];
    std::fill(layer.held.begin() + range.first, layer.held.begin() + range.last, true);
    layer.stale = true;
}

void Placement::release(int layer) {
    std::ranges::fill(layers[layer].held, false);
    layers[layer].stale = true;
}

void Placement::Layer::find_coldest() {
    int best = -1;
    double least = INFINITY;
    for (int i = 0; i < int(movable.size()); i++)
        if (int id = movable[i]; scores[id] < least && !held[id]) best = i, least = scores[id];
    coldest = best, lowest = least, stale = false;
}

// Gives a held expert an empty slot, or else the coldest one that is not held.
bool Placement::admit(Layer& layer, int expert) {
    if (Slots& pool = pools[layer.pool]; pool.taken < pool.count) {
        layer.slots[expert] = pool.taken++;
    } else {
        Layer* loser = nullptr;
        for (Layer& other : layers) {
            if (other.pool != layer.pool) continue;
            if (other.stale) other.find_coldest();
            if (other.coldest >= 0 && (!loser || other.lowest < loser->lowest)) loser = &other;
        }
        if (!loser) return false;
        int victim = std::exchange(loser->movable[loser->coldest], loser->movable.back());
        loser->movable.pop_back(), loser->stale = true;
        layer.slots[expert] = std::exchange(loser->slots[victim], ELSEWHERE);
    }
    layer.movable.push_back(expert);
    return true;
}

Placement::Counts Placement::counts() {
    std::lock_guard lock(busy);
    Counts all;
    for (const Layer& layer : layers) all.push_back(layer.counts);
    return all;
}

Statistics Placement::statistics() {
    std::lock_guard lock(busy);
    return totals;
}
