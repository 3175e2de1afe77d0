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

constexpr double FORGOTTEN = 1e-200;          // Lower counts become 0, since denormal numbers are slow.
constexpr double MAX_LASTING_GAIN = 1. / 16;  // A request adds at most this share of a half-life to lasting counts.
constexpr double MIN_WEIGHT = 0.02;           // A weight of 0 could never grow again.
constexpr int MAX_LEARNING_TOKENS = 8;        // A larger request teaches no more than one of so many tokens.
constexpr double MAX_OWED = 4;                // Owing this many uploads forces an unbalanced split.
constexpr int MANY_MISSES = 6;                // With fewer, one side is late however they are split.
constexpr double NUDGE = 0.01;
constexpr double MIN_SHARE = 0.1;
// During one upload, the GPU computes so many routes, dense parts included, or reads so many experts from VRAM.
constexpr int ROUTES_PER_UPLOAD = 512;
constexpr int EXPERTS_PER_UPLOAD = 32;
constexpr int MAX_SHORT_ROWS = 8;  // For a step of up to so many rows, `prefetch` is measured, and nothing is added.
// Predicted experts are read only while this share of them gets used, since a wrong read delays the needed ones.
constexpr double MIN_READ_PRECISION = 0.5;
constexpr double PRECISION_SMOOTHING = 0.01;
constexpr double SEED_FACTOR = 1.5;  // A seed takes another expert's slot only with over so many times its score.

[[noreturn]] void refuse(const std::string& cause) { throw std::invalid_argument(cause); }

std::string describe(ExpertRange range) {
    return "experts " + to_string(range.first) + " to " + to_string(range.last) + " of layer " + to_string(range.layer);
}

Tiers checked_tiers(const std::vector<std::pair<int, int>>& layers, const std::vector<PoolSizes>& pools,
                    ExpertReader* reader) {
    for (const PoolSizes& pool : pools) {
        const std::string slots = to_string(pool.vram_slots);
        if (pool.vram_slots < 0 || pool.vram_slots > UPLOAD) refuse("a pool cannot have " + slots + " slots");
        if (pool.frozen_slots < 0 || pool.frozen_slots > pool.vram_slots)
            refuse("a ring of " + to_string(pool.vram_slots - pool.frozen_slots) + " does not fit a pool of " + slots);
    }
    for (auto [num_experts, pool] : layers) {
        if (num_experts < 1) refuse("a layer cannot have " + to_string(num_experts) + " experts");
        if (size_t(pool) >= pools.size()) refuse("there is no pool " + to_string(pool));
        if (reader && pools[pool].ram_slots < num_experts) refuse("RAM must have room for a whole layer");
    }
    return Tiers(layers, pools, reader);
}

void scale(std::vector<double>& counts, double& sum, double factor) {
    for (double& count : counts) count = (count < FORGOTTEN ? 0 : count) * factor;
    sum *= factor;
}

// A half-life of one token already puts the latest use above all earlier ones together.
Scoring checked_scoring(Scoring scoring) {
    if (!(scoring.half_life > 0 && scoring.lasting_half_life > 0)) refuse("a half-life must be positive");
    scoring.half_life = std::max(scoring.half_life, 1.);
    return scoring;
}

// Calls `visit` for the valid ids, each row's best first, until it returns false.
void in_order_of_rank(Choices choices, auto visit) {
    for (int rank = 0; rank < choices.top_k; rank++) {
        for (int row = 0; row < choices.rows; row++) {
            const int id = choices.ids[size_t(row) * choices.top_k + rank];
            if (id >= 0 && !visit(id)) return;
        }
    }
}

}  // namespace

Placement::Placement(const std::vector<std::pair<int, int>>& layers, const std::vector<PoolSizes>& pools,
                     Scoring scoring, bool frozen, ExpertReader* reader)
    : max_uploads(layers.size(), INT_MAX), tiers(checked_tiers(layers, pools, reader)),
      scoring(checked_scoring(scoring)), frozen(frozen), recent_weight(scoring.recent_weight) {
    int largest = 0;
    for (auto [count, pool] : layers) {
        route_counts.emplace_back(count);
        wanted.push_back({std::vector(count, NO_SLOT), ExpertSet(count)});
        largest = std::max(largest, count);
    }
    rows.resize(largest);
    unused_slots.resize(largest);
}

// Starting afresh.

void Placement::restart(const std::optional<Counts>& counts) {
    auto fits = [](auto& saved, auto& own) { return saved.size() == own.size() && std::ranges::min(saved) >= 0; };
    if (counts && !std::ranges::equal(*counts, route_counts, fits)) refuse("the counts do not fit these layers");
    std::lock_guard lock(busy);
    tiers.wait_for_reads();
    totals = {};
    streamed = {};
    owed = 0;
    recent_weight = scoring.recent_weight;
    predicted_layer = -1;
    profile_routes = 0;
    for (size_t index = 0; index < tiers.layers.size(); index++) {
        Tiers::Layer& layer = tiers.layers[index];
        route_counts[index] = counts ? (*counts)[index] : std::vector<int64_t>(layer.size());
        std::ranges::copy(route_counts[index], layer.recent.begin());
        layer.recent_sum = std::reduce(layer.recent.begin(), layer.recent.end());
        layer.lasting = layer.recent;
        layer.lasting_sum = layer.recent_sum;
        mix_scores(layer);
        profile_routes = std::max(profile_routes, layer.recent_sum);
    }
    choose_wanted();
    // What is already in its place stays, since the fixed part would have to be read from the file again.
    for (int index = 0; index < int(tiers.layers.size()); index++) {
        const Tiers::Layer& layer = tiers.layers[index];
        for (int expert = 0; expert < layer.size(); expert++) {
            const int32_t rank = wanted[index].vram_rank[expert];
            const bool stays = frozen ? rank == layer.vram_slots[expert] : rank != NO_SLOT;
            if (layer.in_vram.has(expert) && !stays) tiers.evict_from_vram({index, expert});
        }
    }
}

// In the order of the scores, a pool's experts are: in VRAM alone, duplicates, in RAM alone, and only in the file.
void Placement::choose_wanted() {
    for (const Tiers::Pool& pool : tiers.pools) {
        std::vector<std::tuple<double, double, int, int>> ranking;  // Equals are taken from each layer in turn.
        for (int index : pool.layers) {
            const Tiers::Layer& layer = tiers.layers[index];
            wanted[index].in_ram.clear();
            for (int expert = 0; expert < layer.size(); expert++)
                ranking.emplace_back(-layer.lasting[expert], double(expert) / layer.size(), index, expert);
        }
        std::ranges::sort(ranking);
        const int in_vram = std::min(pool.num_experts, frozen ? pool.frozen_slots : pool.num_vram_slots());
        const int spare_ram = pool.ram_slots - (pool.num_experts - in_vram);
        const int duplicates = std::min(in_vram, std::max(spare_ram, frozen ? 0 : pool.min_duplicates));
        const int first_in_ram = in_vram - duplicates;
        for (int rank = 0; rank < pool.num_experts; rank++) {
            const auto [score, turn, index, expert] = ranking[rank];
            wanted[index].vram_rank[expert] = rank < in_vram ? rank : NO_SLOT;
            if (rank >= first_in_ram && rank < first_in_ram + pool.ram_slots) wanted[index].in_ram.add(expert);
        }
    }
}

void Placement::fill_vram(int index, int32_t* slots) {
    check(index, {});
    std::lock_guard lock(busy);
    // The caller has waited for all uploads, which is as good as two requests.
    tiers.begin_request();
    tiers.begin_request();
    Tiers::Layer& layer = tiers.layers[index];
    hold({index, 0, layer.size()});
    int uploads = 0;
    for (int expert = 0; expert < layer.size(); expert++) {
        slots[expert] = layer.vram_slots[expert];
        const int32_t rank = wanted[index].vram_rank[expert];
        if (rank == NO_SLOT || layer.in_vram.has(expert) || uploads == max_uploads[index]) continue;
        require_in_ram({index, expert});
        if (frozen)
            tiers.put_in_vram({index, expert}, rank);
        else
            tiers.admit_to_vram({index, expert}, true);
        slots[expert] = layer.vram_slots[expert] | UPLOAD;
        uploads++;
    }
    release(index);
    tiers.wait_for_reads();
}

void Placement::fill_ram(int index) {
    check(index, {});
    if (!tiers.reader) return;
    std::lock_guard lock(busy);
    Tiers::Pool& pool = tiers.pools[tiers.layers[index].pool];
    for (int other : pool.layers)
        for (int expert = 0; expert < num_experts(other); expert++)
            if (tiers.layers[other].in_ram.has(expert) && !wanted[other].in_ram.has(expert))
                tiers.evict_from_ram({other, expert});
    for (int expert = 0; expert < num_experts(index); expert++)
        if (wanted[index].in_ram.has(expert) && !tiers.layers[index].in_ram.has(expert))
            tiers.admit_to_ram({index, expert}, false);
    tiers.wait_for_reads();
    pool.occupancy.uploads = 0;
}

// Routing a step that the CPU takes part in.

void Placement::route(int index, Choices ids, Choices predicted, int32_t* slots, int32_t* prefetch_slots) {
    check(index, ids);
    const bool has_prediction = predicted.rows && num_experts(index + 1);
    if (has_prediction) check(index + 1, predicted);
    std::lock_guard lock(busy);
    tiers.begin_request();
    std::fill_n(slots, num_experts(index), ELSEWHERE);
    if (prefetch_slots) std::fill_n(prefetch_slots, num_experts(index + 1), ELSEWHERE);
    count_routes(index, ids);
    judge_predictions(index);
    take_hits(index, slots);
    place_misses(index, ids.rows, slots);
    if (has_prediction) {
        predicted_layer = index + 1;
        hold(index + 1, predicted);
        if (prefetch_slots && !frozen) prefetch_layer(index + 1, predicted, prefetch_slots);
        read_predicted(index + 1, predicted);
        release(index + 1);
    }
    release(index);
}

void Placement::route_in_ram(int index, Choices ids, Choices predicted) {
    route(index, ids, predicted, unused_slots.data(), nullptr);
    for (int id : ids.all())
        if (id >= 0) wait_for(index, id);
}

void Placement::wait_for(int layer, int expert) const {
    if (tiers.reader) tiers.reader->wait(layer, expert);
}

// Only a request says how many routes make a token, so the first one scales the profile to one half-life.
void Placement::weigh_profile(int top_k) {
    const double profile_tokens = std::exchange(profile_routes, 0) / top_k;
    for (Tiers::Layer& layer : tiers.layers) {
        scale(layer.recent, layer.recent_sum, std::min(1., scoring.half_life / profile_tokens));
        scale(layer.lasting, layer.lasting_sum, std::min(1., scoring.lasting_half_life / profile_tokens));
        mix_scores(layer);
    }
}

// Fills `rows` and `distinct`, and updates the scores.
void Placement::score_routes(int index, Choices ids) {
    Tiers::Layer& layer = tiers.layers[index];
    int tokens = 0;  // Rows of padding are none.
    for (int row = 0; row < ids.rows; row++) {
        bool is_token = false;
        for (int id : ids.all().subspan(size_t(row) * ids.top_k, ids.top_k)) {
            if (id < 0) continue;
            if (rows[id]++ == 0) distinct.push_back(id);
            is_token = true;
        }
        tokens += is_token;
    }
    if (!tokens) return;
    if (profile_routes) weigh_profile(ids.top_k);
    learn_weight(layer, tokens);
    // A prompt's worth is limited, or its early layers would evict all the later ones.
    auto add_routes = [&](std::vector<double>& counts, double& sum, double half_life, double max_tokens) {
        scale(counts, sum, std::exp2(-tokens / half_life));
        const double worth = std::min(1., max_tokens / tokens);
        for (int id : distinct) {
            counts[id] += worth * rows[id];
            sum += worth * rows[id];
        }
    };
    const double lasting_half_life = scoring.lasting_half_life;
    add_routes(layer.recent, layer.recent_sum, scoring.half_life, scoring.half_life);
    add_routes(layer.lasting, layer.lasting_sum, lasting_half_life, MAX_LASTING_GAIN * lasting_half_life);
    mix_scores(layer);
}

// This is a step of online expectation maximisation. Each count predicts the routes in `rows`, and the weight moves
// towards the recent counts' share of what the mixture gave them.
void Placement::learn_weight(const Tiers::Layer& layer, int tokens) {
    if (!scoring.learning_rate || !layer.recent_sum) return;
    double credit = 0;
    int routes = 0;
    for (int id : distinct) {
        const double by_recent = recent_weight * layer.recent[id] / layer.recent_sum;
        const double by_lasting = (1 - recent_weight) * layer.lasting[id] / layer.lasting_sum;
        if (!(by_recent + by_lasting > 0)) continue;
        credit += rows[id] * by_recent / (by_recent + by_lasting);
        routes += rows[id];
    }
    if (!routes) return;
    const double step = scoring.learning_rate * std::min(tokens, MAX_LEARNING_TOKENS);
    recent_weight = std::clamp(std::lerp(recent_weight, credit / routes, step), MIN_WEIGHT, 1 - MIN_WEIGHT);
}

// The scores have the sum of the recent counts, so a layer that has seldom run has low ones.
void Placement::mix_scores(Tiers::Layer& layer) const {
    const double weight = recent_weight;
    const double lasting_weight = layer.lasting_sum ? (1 - weight) * layer.recent_sum / layer.lasting_sum : 0;
    for (int id = 0; id < layer.size(); id++)
        layer.scores[id] = weight * layer.recent[id] + lasting_weight * layer.lasting[id];
    layer.touch();
}

// Scores the routes, adds them to the totals, and holds the chosen experts.
void Placement::count_routes(int index, Choices ids) {
    score_routes(index, ids);
    for (int id : distinct) {
        tiers.layers[index].held.add(id);
        route_counts[index][id] += rows[id];
        totals.routes += rows[id];
    }
}

// Leaves only the misses in `distinct`. With frozen placement, what a stream has left in the ring does not count.
void Placement::take_hits(int index, int32_t* slots) {
    const Tiers::Layer& layer = tiers.layers[index];
    const ExpertSet& usable = frozen ? layer.frozen : layer.in_vram;
    std::erase_if(distinct, [&](int id) {
        if (!usable.has(id)) return false;
        slots[id] = layer.vram_slots[id];
        totals.hits += std::exchange(rows[id], 0);
        return true;
    });
}

// The GPU never waits for the file: what is not in RAM yet goes to the CPU.
void Placement::place_misses(int index, int num_rows, int32_t* slots) {
    const Tiers::Layer& layer = tiers.layers[index];
    const auto in_file = std::ranges::partition(distinct, [&](int id) { return tiers.is_ready_in_ram({index, id}); });
    for (int id : in_file) {
        require_in_ram({index, id});
        totals.file_routes += rows[id];
    }
    const std::span in_ram(distinct.begin(), in_file.begin());
    const int uploads = frozen ? 0 : std::min(share_of(in_ram.size(), num_rows), max_uploads[index]);
    auto priority = [&](int id) { return std::tuple(-rows[id], -layer.scores[id], id); };
    std::ranges::partial_sort(in_ram, in_ram.begin() + uploads, {}, priority);
    for (int i = 0; i < int(distinct.size()); i++) {
        const int id = distinct[i];
        if (i < uploads && tiers.admit_to_vram({index, id}, false)) {
            slots[id] = layer.vram_slots[id] | UPLOAD;
            totals.uploads++;
        } else {
            totals.computed += rows[id];
        }
        rows[id] = 0;
    }
    distinct.clear();
}

// If the share is the link's part of both sides' speed, floor((misses + 1) * share) uploads end the call soonest.
// What is owed shifts that threshold, so it is repaid in the calls where this costs least.
int Placement::share_of(int misses, int num_rows) {
    on_trial = balancing && misses >= MANY_MISSES ? &leanings[std::bit_width(unsigned(num_rows))] : nullptr;
    const double share = std::clamp(upload_share + (on_trial ? *on_trial : 0), 0., 1.);
    const double exact = misses * share;
    const int uploads = std::clamp(std::floor(exact + share + owed / MAX_OWED), std::floor(exact), std::ceil(exact));
    owed += exact - uploads;
    return uploads;
}

void Placement::rebalance(bool cpu_was_late) {
    std::lock_guard lock(busy);
    double* leaning = std::exchange(on_trial, nullptr);
    if (!leaning) return;
    *leaning = std::clamp(*leaning + (cpu_was_late ? NUDGE : -NUDGE), MIN_SHARE - upload_share, 1 - upload_share);
}

// Returns how many uploads fit in the time that the GPU works on a layer of such a step, during which PCIe would idle.
int Placement::uploads_while_computing(Choices choices) {
    if (choices.rows <= MAX_SHORT_ROWS) return 0;
    int experts = 0;
    for (int id : choices.all())
        if (id >= 0) experts += rows[id]++ == 0;
    std::ranges::fill(rows, 0);
    return std::max(choices.rows * choices.top_k / ROUTES_PER_UPLOAD, experts / EXPERTS_PER_UPLOAD);
}

void Placement::prefetch_layer(int index, Choices predicted, int32_t* prefetch_slots) {
    const Tiers::Layer& layer = tiers.layers[index];
    const int limit = std::min(prefetch + uploads_while_computing(predicted), max_uploads[index]);
    in_order_of_rank(predicted, [&](int id) {
        if (int(last_prefetched.size()) == limit) return false;
        if (layer.in_vram.has(id) || !tiers.is_ready_in_ram({index, id})) return true;
        if (!tiers.admit_to_vram({index, id}, false)) return false;
        prefetch_slots[id] = layer.vram_slots[id] | UPLOAD;
        totals.prefetched++;
        last_prefetched.push_back(id);
        return true;
    });
}

void Placement::read_predicted(int index, Choices predicted) {
    const Tiers::Layer& layer = tiers.layers[index];
    if (!tiers.pools[layer.pool].is_short_of_ram()) return;
    in_order_of_rank(predicted, [&](int id) {
        const bool is_in_file = !layer.in_vram.has(id) && !layer.in_ram.has(id);
        if (is_in_file && rows[id]++ == 0) last_predicted_reads.push_back(id);
        return true;
    });
    for (int id : last_predicted_reads) {
        rows[id] = 0;
        if (read_precision >= MIN_READ_PRECISION) tiers.admit_to_ram({index, id}, false);
    }
}

// Compares the last request's prediction with the routes in `rows`.
void Placement::judge_predictions(int index) {
    if (std::exchange(predicted_layer, -1) == index) {
        for (int id : last_prefetched) totals.prefetches_used += rows[id] > 0;
        for (int id : last_predicted_reads) read_precision += PRECISION_SMOOTHING * ((rows[id] > 0) - read_precision);
    }
    last_prefetched.clear();
    last_predicted_reads.clear();
}

void Placement::exchange_fixed(int layer) {
    std::lock_guard lock(busy);
    if (!frozen) tiers.exchange_fixed(tiers.layers.at(layer).pool);
}

// Streaming a layer through the expert slots.

void Placement::stream(ExpertRange range, const int32_t* routed, int32_t* slots) {
    check(range);
    std::lock_guard lock(busy);
    const Tiers::Layer& layer = tiers.layers[range.layer];
    const ExpertRange before = streamed;  // The GPU is still computing with these.
    auto is_missing = [&](int id) { return (!routed || routed[id]) && !layer.in_vram.has(id); };
    hold(before);
    hold(range);
    const auto range_slots = std::span(layer.vram_slots).subspan(range.first, range.last - range.first);
    const bool fits = std::ranges::count(range_slots, NO_SLOT) <= tiers.available_vram(layer.pool);
    if (fits) {
        tiers.begin_request();
        std::fill_n(slots, layer.size(), LATER);
        // All reads are queued first, while the experts of the part before are still duplicates and keep their RAM.
        for (int id = range.first; id < range.last; id++)
            if (is_missing(id)) require_in_ram({range.layer, id});
        for (int id = range.first; id < range.last; id++) {
            if (is_missing(id)) {
                tiers.admit_to_vram({range.layer, id}, true);
                slots[id] = layer.vram_slots[id] | UPLOAD;
                totals.streamed++;
            } else if (!routed || routed[id]) {
                slots[id] = layer.vram_slots[id];
            }
        }
        streamed = range;
        predicted_layer = -1;
    }
    release(before.layer);
    release(range.layer);
    if (!fits) refuse("too few slots are free to stream " + describe(range));
}

std::vector<int> Placement::read_ahead(ExpertRange range, const int32_t* routed) {
    check(range);
    std::lock_guard lock(busy);
    const Tiers::Layer& layer = tiers.layers[range.layer];
    std::vector<int> ready;
    hold(range);
    for (int id = range.first; id < range.last; id++) {
        if ((routed && !routed[id]) || layer.in_vram.has(id)) continue;
        if (!layer.in_ram.has(id)) tiers.admit_to_ram({range.layer, id}, false);
        if (tiers.is_ready_in_ram({range.layer, id})) ready.push_back(id);
    }
    release(range.layer);
    return ready;
}

// Lending expert slots, and filling them again.

void Placement::resize(int pool, int first, int last) {
    if (size_t(pool) >= tiers.pools.size()) refuse("there is no pool " + to_string(pool));
    const int frozen_slots = tiers.pools[pool].frozen_slots;
    if (first < 0 || last < first || last > UPLOAD || (frozen_slots && (first > 0 || last < frozen_slots)))
        refuse("a pool cannot have the slots from " + to_string(first) + " to " + to_string(last));
    std::lock_guard lock(busy);
    tiers.resize_vram(pool, first, last);
}

void Placement::set_workspace(int pool, int slots) {
    if (size_t(pool) >= tiers.pools.size()) refuse("there is no pool " + to_string(pool));
    std::lock_guard lock(busy);
    tiers.pools[pool].workspace_slots = slots;
}

void Placement::observe(int index, Choices ids) {
    check(index, ids);
    std::lock_guard lock(busy);
    score_routes(index, ids);
    for (int id : distinct) rows[id] = 0;
    distinct.clear();
}

// Only experts that are in RAM compete, so seeding reads nothing from the file and sends nothing there.
void Placement::choose_seeds() {
    if (frozen) refuse("frozen placement cannot be seeded");
    std::lock_guard lock(busy);
    for (const Tiers::Pool& pool : tiers.pools) {
        std::vector<std::tuple<double, bool, int, int>> ranking;
        int room = pool.num_vram_slots();
        for (int index : pool.layers) {
            const Tiers::Layer& layer = tiers.layers[index];
            std::ranges::fill(wanted[index].vram_rank, NO_SLOT);
            for (int expert = 0; expert < layer.size(); expert++) {
                const bool has_slot = layer.in_vram.has(expert);
                const double score = layer.scores[expert] * (has_slot ? SEED_FACTOR : 1);
                if (!tiers.is_ready_in_ram({index, expert}))
                    room -= has_slot;
                else if (has_slot || score > 0)
                    ranking.emplace_back(-score, !has_slot, index, expert);
            }
        }
        std::ranges::sort(ranking);
        for (int rank = 0; rank < int(ranking.size()); rank++) {
            const auto [score, lacks_slot, index, expert] = ranking[rank];
            if (rank < room)
                wanted[index].vram_rank[expert] = rank;
            else if (!lacks_slot)
                tiers.evict_from_vram({index, expert});
        }
    }
}

// What all calls share.

void Placement::check(int layer, Choices choices) const {
    const int count = num_experts(layer);
    if (!count) refuse("there is no layer " + to_string(layer));
    for (int id : choices.all())
        if (id < -1 || id >= count) refuse("layer " + to_string(layer) + " has no expert " + to_string(id));
}

void Placement::check(ExpertRange range) const {
    check(range.layer, {});
    if (range.first < 0 || range.first > range.last || range.last > num_experts(range.layer))
        refuse("there are no " + describe(range));
}

void Placement::require_in_ram(ExpertId id) {
    if (tiers.layers[id.layer].in_ram.has(id.expert) || tiers.admit_to_ram(id, true)) return;
    throw std::logic_error("RAM has no slot left for an expert of layer " + to_string(id.layer));
}

void Placement::hold(ExpertRange range) {
    Tiers::Layer& layer = tiers.layers[range.layer];
    for (int id = range.first; id < range.last; id++) layer.held.add(id);
    layer.touch();
}

void Placement::hold(int index, Choices choices) {
    Tiers::Layer& layer = tiers.layers[index];
    for (int id : choices.all())
        if (id >= 0) layer.held.add(id);
    layer.touch();
}

void Placement::release(int index) {
    tiers.layers[index].held.clear();
    tiers.layers[index].touch();
}

Placement::Counts Placement::counts() {
    std::lock_guard lock(busy);
    return route_counts;
}

Statistics Placement::statistics() {
    std::lock_guard lock(busy);
    return totals;
}

double Placement::learned_weight() {
    std::lock_guard lock(busy);
    return recent_weight;
}

std::vector<Occupancy> Placement::occupancy() {
    std::lock_guard lock(busy);
    std::vector<Occupancy> all;
    for (const Tiers::Pool& pool : tiers.pools) all.push_back(pool.occupancy);
    return all;
}
