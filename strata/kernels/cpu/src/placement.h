// Which experts hold the GPU's slots. strata/experts/placement.py describes each call.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>
#include <span>
#include <utility>
#include <vector>

constexpr int32_t UPLOAD = 1 << 30, ELSEWHERE = -1, LATER = -2;

// The experts that each of some rows chose, best first; -1 is none.
struct Choices {
    const int32_t* ids = nullptr;
    int rows = 0, used = 0;

    std::span<const int32_t> all() const { return {ids, size_t(rows) * used}; }
};

struct Statistics {
    int64_t routes, hits, computed, uploads, early_uploads, early_used, streamed;
};

// A call that throws has changed nothing. `route` and `stream` allocate nothing.
class Placement {
public:
    using Counts = std::vector<std::vector<int64_t>>;

    Placement(const std::vector<std::pair<int, int>>& layers, const std::vector<int>& pools, double half_life,
              const std::optional<std::vector<int>>& ring);

    std::vector<std::vector<int32_t>> fill(const std::optional<Counts>&);
    void route(int layer, Choices ids, Choices guesses, int32_t* slots, int32_t* early);
    void rebalance(bool cpu_was_late);
    void stream(int layer, int first, int last, const int32_t* routed, int32_t* slots);
    Counts counts();
    Statistics statistics();

    // 0 for a layer that does not exist.
    int experts(int layer) const { return size_t(layer) < layers.size() ? int(layers[layer].slots.size()) : 0; }

    std::atomic<double> upload_share{0};
    std::atomic<bool> balancing{false};
    std::atomic<int> prefetch{0};

private:
    struct Layer {
        int pool;
        std::vector<int32_t> slots;
        std::vector<double> scores;
        std::vector<int64_t> counts;
        std::vector<uint8_t> held;  // by the request in hand, so no victim
        std::vector<int> movable;   // the experts in slots that may change
        // The best victim's place in `movable`, or -1. Decay keeps a layer's order, so only its own events stale this.
        int coldest = -1;
        double lowest = 0;
        bool stale = true;

        void find_coldest();
    };

    struct Slots {
        int count, fixed, taken;  // those below `fixed` never change; those from `taken` on are empty
    };

    struct Range {
        int layer = 0, first = 0, last = 0;
    };

    void forget();
    void check(int layer, Choices) const;
    void weigh_profile(int used);
    void count_routes(Layer&, Choices);
    int share_of(int misses, int rows);
    void upload_early(int layer, Choices guesses, int32_t* early);
    bool admit(Layer&, int expert);
    void hold(Range);
    void release(int layer);

    std::vector<Layer> layers;
    std::vector<Slots> pools;
    const double half_life;
    const bool frozen;

    std::mutex busy;
    Statistics totals{};
    double profile_routes = 0;  // of its busiest layer, until the scores are scaled
    double owed = 0;            // uploads that `upload_share` is still due
    std::array<double, 33> leanings{};  // added to `upload_share`, by the bit width of a request's rows
    double* on_trial = nullptr;         // the leaning of the last request, if it took one
    Range streamed;
    int guessed_layer = -1;
    std::vector<int> guessed;         // what the last request uploaded early
    std::vector<int> rows, distinct;  // of the request in hand: each expert's rows, and the experts that have any
};
