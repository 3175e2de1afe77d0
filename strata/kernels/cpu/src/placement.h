// Decides, request by request, which experts are uploaded, computed by the CPU, or read from the file.
// strata/experts/placement.py describes each call, and tiers.h where the experts then lie.
#pragma once

#include <array>
#include <atomic>
#include <climits>
#include <cstdint>
#include <mutex>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "tiers.h"

constexpr int32_t UPLOAD = 1 << 30;
constexpr int32_t ELSEWHERE = -1;
constexpr int32_t LATER = -2;

// The experts that each of some rows chose, best first. The id -1 is none.
struct Choices {
    const int32_t* ids = nullptr;
    int rows = 0;
    int top_k = 0;

    std::span<const int32_t> all() const { return {ids, size_t(rows) * top_k}; }
};

// A run of one layer's experts, from `first` to before `last`.
struct ExpertRange {
    int layer = 0;
    int first = 0;
    int last = 0;
};

// How routes become scores. placement.py describes the fields.
struct Scoring {
    double half_life;
    double lasting_half_life;
    double recent_weight;
    double learning_rate;
};

struct Statistics {
    int64_t routes;
    int64_t hits;
    int64_t computed;
    int64_t uploads;
    int64_t prefetched;
    int64_t prefetches_used;
    int64_t streamed;
    int64_t file_routes;
};

// A call that refuses its arguments has changed nothing.
class Placement {
public:
    using Counts = std::vector<std::vector<int64_t>>;

    Placement(const std::vector<std::pair<int, int>>& layers, const std::vector<PoolSizes>&, Scoring, bool frozen,
              ExpertReader*);

    void restart(const std::optional<Counts>&);
    void fill_vram(int layer, int32_t* slots);
    void fill_ram(int layer);
    // Without `prefetch_slots`, the prediction only starts reads from the file.
    void route(int layer, Choices ids, Choices predicted, int32_t* slots, int32_t* prefetch_slots);
    void rebalance(bool cpu_was_late);
    void stream(ExpertRange, const int32_t* routed, int32_t* slots);
    // Starts to read what a `stream` of the range will need, and returns the experts that it can upload at once.
    std::vector<int> read_ahead(ExpertRange, const int32_t* routed);
    void exchange_fixed(int layer);
    void resize(int pool, int first, int last);
    void set_workspace(int pool, int slots);
    void observe(int layer, Choices ids);
    void choose_seeds();

    // Returns once an expert that `route` or `stream` has placed in RAM is there. Throws ReadError.
    void wait_for(int layer, int expert) const;
    // Routes a layer for a CPU that has no GPU beside it, and returns once all its experts are in RAM.
    void route_in_ram(int layer, Choices ids, Choices predicted);

    Counts counts();
    Statistics statistics();
    double learned_weight();
    std::vector<Occupancy> occupancy();
    // A layer that does not exist has 0.
    int num_experts(int layer) const { return size_t(layer) < tiers.layers.size() ? tiers.layers[layer].size() : 0; }
    const int32_t* ram_slots(int layer) const { return tiers.layers.at(layer).ram_slots.data(); }
    ExpertReader* reader() const { return tiers.reader; }

    std::atomic<double> upload_share{0};
    std::atomic<bool> balancing{false};
    std::atomic<int> prefetch{0};
    std::vector<int> max_uploads;  // For each layer: how many one request may upload, and how many it may prefetch.

private:
    struct Wanted {  // Where `restart` or `choose_seeds` has decided to put a layer's experts.
        std::vector<int32_t> vram_rank;  // An expert's place among its pool's experts in VRAM, or NO_SLOT.
        ExpertSet in_ram;
    };

    void check(int layer, Choices) const;
    void check(ExpertRange) const;
    void choose_wanted();
    void weigh_profile(int top_k);
    void score_routes(int layer, Choices);
    void learn_weight(const Tiers::Layer&, int tokens);
    void mix_scores(Tiers::Layer&) const;
    void count_routes(int layer, Choices);
    void take_hits(int layer, int32_t* slots);
    void place_misses(int layer, int num_rows, int32_t* slots);
    int share_of(int misses, int num_rows);
    int uploads_while_computing(Choices);
    void prefetch_layer(int layer, Choices predicted, int32_t* prefetch_slots);
    void read_predicted(int layer, Choices predicted);
    void judge_predictions(int layer);
    void require_in_ram(ExpertId);
    void hold(ExpertRange);
    void hold(int layer, Choices);
    void release(int layer);

    Tiers tiers;
    const Scoring scoring;
    const bool frozen;
    Counts route_counts;
    std::vector<Wanted> wanted;

    std::mutex busy;
    Statistics totals{};
    double recent_weight;
    double profile_routes = 0;          // Those of the profile's busiest layer, until the scores are scaled.
    double owed = 0;                    // `upload_share` is still due so many uploads.
    std::array<double, 33> leanings{};  // They are added to `upload_share`, by the bit width of a request's rows.
    double* on_trial = nullptr;         // The leaning of the last request, if it took one.
    ExpertRange streamed;

    int predicted_layer = -1;
    std::vector<int> last_prefetched;       // The last request uploaded these of the predicted layer.
    std::vector<int> last_predicted_reads;  // It predicted these, and found them only in the file.
    double read_precision = 1;              // The share of such experts that were then used, lately.

    std::vector<int> rows;      // For the request in hand: the rows that chose each expert.
    std::vector<int> distinct;  // The experts that have any.
    std::vector<int32_t> unused_slots;
};
