// Where each expert's bytes are: in an expert slot of VRAM, in a slot of RAM, in both, or only in the model's file.
//
// The file always has every expert, so evicting never writes anything back. An expert in both VRAM and RAM is a
// duplicate. Only duplicates normally lose their expert slots, so the experts that are in VRAM alone form its fixed
// part. Where RAM is short, a few duplicates are kept all the same, so that VRAM can still cache and stream.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "expert_reader.h"
#include "expert_set.h"

constexpr int32_t NO_SLOT = -1;

struct PoolSizes {
    int vram_slots;
    int frozen_slots;  // The first so many expert slots never change hands.
    int ram_slots;
    int min_duplicates;
};

struct ExpertId {
    int layer;
    int expert;
};

// The number of a pool's experts in each tier, and of those that have been uploaded.
struct Occupancy {
    int64_t vram = 0;
    int64_t ram = 0;
    int64_t duplicates = 0;
    int64_t uploads = 0;
};

class Tiers {
public:
    // The ways to look for an expert to evict.
    enum Search {
        COLDEST_DUPLICATE,
        COLDEST_IN_VRAM_ALONE,
        COLDEST_IN_RAM_ALONE,
        HOTTEST_DUPLICATE,  // This leaves out those in the workspace, which the next search finds.
        HOTTEST_IN_WORKSPACE,
        NUM_SEARCHES
    };

    struct Layer {
        int pool;
        std::vector<int32_t> vram_slots;
        std::vector<int32_t> ram_slots;  // Its address never changes, since the CPU's kernels read it.
        // Two decaying counts of routes, and their sums. RAM is large and slow to fill, so it follows the lasting ones.
        std::vector<double> recent;
        std::vector<double> lasting;
        double recent_sum = 0;
        double lasting_sum = 0;
        std::vector<double> scores;  // VRAM follows this mixture of both.
        ExpertSet in_vram;
        ExpertSet in_ram;     // This includes those that are still being read.
        ExpertSet frozen;     // They have frozen slots.
        ExpertSet held;       // The request in hand needs them, so they are no victims.
        ExpertSet reading;    // Their RAM slots are being written.
        ExpertSet uploading;  // Their RAM slots may still be read by the GPU.
        // The next prompt takes the slots of these, so they should keep their copies in RAM.
        ExpertSet in_workspace;

        // Each search's result in this layer. Only the layer's own events outdate these.
        struct Candidate {
            int expert = -1;
            double rank = 0;  // The lowest wins.
        };
        std::array<Candidate, NUM_SEARCHES> candidates{};
        unsigned outdated = ~0u;  // It has a bit for each search.

        Layer(int num_experts, int pool);
        int size() const { return int(vram_slots.size()); }
        void touch() { outdated = ~0u; }
        const Candidate& candidate(Search);
    };

    struct Pool : PoolSizes {
        int first_vram_slot = 0;  // The expert slots are those from here to before `vram_slots`.
        int workspace_slots = 0;  // The first so many lie in the workspace.
        int num_experts = 0;
        std::vector<int> layers{};
        std::vector<int32_t> empty_vram{};  // Frozen slots are never among these.
        std::vector<int32_t> empty_ram{};
        Occupancy occupancy{};

        int num_vram_slots() const { return vram_slots - first_vram_slot; }
        bool is_short_of_ram() const { return ram_slots < num_experts; }
    };

    // A layer is its number of experts and its pool. Without a reader, every expert lies in RAM under its own number.
    Tiers(const std::vector<std::pair<int, int>>& layers, const std::vector<PoolSizes>&, ExpertReader*);

    // Notes finished reads and uploads. The GPU has finished a request's uploads by the second request after it.
    void begin_request();
    // Tells whether an expert is in RAM and has been read.
    bool is_ready_in_ram(ExpertId) const;

    // Gives a held expert an expert slot, for an upload from RAM. Returns false if all slots are held. Unless it is
    // `essential`, it also returns false rather than evict the only copy of an expert.
    bool admit_to_vram(ExpertId, bool essential);
    // Gives a held expert a RAM slot, and starts to read it. Returns false if no slot can be had.
    bool admit_to_ram(ExpertId, bool urgent);
    // Lets the fixed part of VRAM follow the routing: a cold member takes over the RAM slot of a hot duplicate.
    void exchange_fixed(int pool);

    void put_in_vram(ExpertId, int32_t slot);
    void evict_from_vram(ExpertId);
    void evict_from_ram(ExpertId);
    // Leaves a pool the expert slots from `first` to before `last`. The experts in slots that go are evicted.
    void resize_vram(int pool, int first, int last);
    // Counts the expert slots that `admit_to_vram` could hand out.
    int available_vram(int pool) const;
    void wait_for_reads();

    std::vector<Layer> layers;
    std::vector<Pool> pools;
    ExpertReader* const reader;

private:
    std::optional<ExpertId> find(const Pool&, Search);
    std::optional<ExpertId> ram_victim(const Pool&);
    void forget_finished_reads();

    std::vector<ExpertId> reads;
    std::vector<ExpertId> last_uploads;
    std::vector<ExpertId> earlier_uploads;
};
