#include "tiers.h"

#include <cmath>
#include <numeric>
#include <utility>

namespace {

// A duplicate joins the fixed part if its lasting score is over this factor and margin above a member's. With less,
// noise would keep the disk busy.
constexpr double EXCHANGE_FACTOR = 2;
constexpr double EXCHANGE_MARGIN = 2;
constexpr size_t EXCHANGE_READS = 4;  // No exchange begins while so many experts are being read.

}  // namespace

Tiers::Layer::Layer(int count, int pool)
    : pool(pool), vram_slots(count, NO_SLOT), ram_slots(count, NO_SLOT), recent(count), lasting(count), scores(count),
      in_vram(count), in_ram(count), frozen(count), held(count), reading(count), uploading(count),
      in_workspace(count) {}

const Tiers::Layer::Candidate& Tiers::Layer::candidate(Search search) {
    Candidate& best = candidates[search];
    if (!(outdated >> search & 1)) return best;
    outdated &= ~(1u << search);
    auto eligible = [&](size_t i) {
        const uint64_t vram = in_vram.words[i] & ~held.words[i];
        const uint64_t ram = in_ram.words[i] & ~held.words[i];
        if (search == COLDEST_DUPLICATE) return vram & ram & ~frozen.words[i];
        if (search == COLDEST_IN_VRAM_ALONE) return vram & ~ram & ~frozen.words[i];
        const uint64_t idle_ram = ram & ~reading.words[i] & ~uploading.words[i];
        if (search == COLDEST_IN_RAM_ALONE) return idle_ram & ~vram;
        return idle_ram & vram & (search == HOTTEST_IN_WORKSPACE ? in_workspace.words[i] : ~in_workspace.words[i]);
    };
    const std::vector<double>& ranks = search == COLDEST_DUPLICATE ? scores : lasting;
    const double sign = search == HOTTEST_DUPLICATE || search == HOTTEST_IN_WORKSPACE ? -1 : 1;
    Candidate found{-1, INFINITY};
    for_each_expert(held.words.size(), eligible, [&](int expert) {
        if (sign * ranks[expert] < found.rank) found = {expert, sign * ranks[expert]};
    });
    return best = found;
}

Tiers::Tiers(const std::vector<std::pair<int, int>>& sizes, const std::vector<PoolSizes>& pool_sizes,
             ExpertReader* reader)
    : reader(reader) {
    for (const PoolSizes& each : pool_sizes) pools.push_back({each});
    for (auto [num_experts, pool] : sizes) {
        pools[pool].num_experts += num_experts;
        pools[pool].layers.push_back(layers.size());
        Layer& layer = layers.emplace_back(num_experts, pool);
        if (reader) continue;
        std::iota(layer.ram_slots.begin(), layer.ram_slots.end(), 0);
        for (int expert = 0; expert < num_experts; expert++) layer.in_ram.add(expert);
    }
    for (Pool& pool : pools) {
        if (!reader) pool.occupancy.ram = pool.ram_slots = pool.num_experts;
        // The lists are stacks, so low slots go first.
        for (int slot = pool.vram_slots - 1; slot >= pool.frozen_slots; slot--) pool.empty_vram.push_back(slot);
        for (int slot = reader ? pool.ram_slots - 1 : -1; slot >= 0; slot--) pool.empty_ram.push_back(slot);
    }
}

void Tiers::begin_request() {
    forget_finished_reads();
    for (auto [index, expert] : earlier_uploads) {
        layers[index].uploading.remove(expert);
        layers[index].touch();
    }
    earlier_uploads.swap(last_uploads);
    last_uploads.clear();
    for (auto [index, expert] : earlier_uploads) layers[index].uploading.add(expert);  // It may be in both lists.
}

void Tiers::forget_finished_reads() {
    std::erase_if(reads, [&](ExpertId id) {
        if (reader->is_reading(id.layer, id.expert)) return false;
        layers[id.layer].reading.remove(id.expert);
        layers[id.layer].touch();
        return true;
    });
}

void Tiers::wait_for_reads() {
    for (auto [layer, expert] : reads) reader->wait(layer, expert);
    forget_finished_reads();
}

bool Tiers::is_ready_in_ram(ExpertId id) const {
    const Layer& layer = layers[id.layer];
    return layer.in_ram.has(id.expert) && !layer.reading.has(id.expert);
}

std::optional<ExpertId> Tiers::find(const Pool& pool, Search search) {
    std::optional<ExpertId> best;
    double best_rank = INFINITY;
    for (int index : pool.layers) {
        const Layer::Candidate& candidate = layers[index].candidate(search);
        if (candidate.rank >= best_rank) continue;
        best = {index, candidate.expert};
        best_rank = candidate.rank;
    }
    return best;
}

bool Tiers::admit_to_vram(ExpertId id, bool essential) {
    Pool& pool = pools[layers[id.layer].pool];
    if (pool.empty_vram.empty()) {
        // The newcomer is a duplicate, so evicting a fixed expert makes up for duplicates that were lent away.
        const bool lacks_duplicates = pool.occupancy.duplicates < pool.min_duplicates;
        std::optional<ExpertId> victim = lacks_duplicates ? find(pool, COLDEST_IN_VRAM_ALONE) : std::nullopt;
        if (!victim) victim = find(pool, COLDEST_DUPLICATE);
        if (!victim && essential) victim = find(pool, COLDEST_IN_VRAM_ALONE);
        if (!victim) return false;
        evict_from_vram(*victim);
    }
    put_in_vram(id, pool.empty_vram.back());
    pool.empty_vram.pop_back();
    return true;
}

void Tiers::put_in_vram(ExpertId id, int32_t slot) {
    Layer& layer = layers[id.layer];
    Pool& pool = pools[layer.pool];
    layer.vram_slots[id.expert] = slot;
    layer.in_vram.add(id.expert);
    if (slot < pool.frozen_slots) layer.frozen.add(id.expert);
    if (slot < pool.workspace_slots) layer.in_workspace.add(id.expert);
    pool.occupancy.vram++;
    pool.occupancy.duplicates++;
    pool.occupancy.uploads++;
    if (pool.is_short_of_ram()) {
        layer.uploading.add(id.expert);
        last_uploads.push_back(id);
    }
}

void Tiers::evict_from_vram(ExpertId id) {
    Layer& layer = layers[id.layer];
    Pool& pool = pools[layer.pool];
    const int32_t slot = std::exchange(layer.vram_slots[id.expert], NO_SLOT);
    if (slot >= pool.frozen_slots) pool.empty_vram.push_back(slot);
    layer.in_vram.remove(id.expert);
    layer.frozen.remove(id.expert);
    layer.in_workspace.remove(id.expert);
    layer.touch();
    pool.occupancy.vram--;
    pool.occupancy.duplicates -= layer.in_ram.has(id.expert);
}

// A spare duplicate goes first, since dropping its copy sends no expert to the file.
std::optional<ExpertId> Tiers::ram_victim(const Pool& pool) {
    const bool has_spare_duplicates = pool.occupancy.duplicates > pool.min_duplicates;
    std::optional<ExpertId> victim = has_spare_duplicates ? std::nullopt : find(pool, COLDEST_IN_RAM_ALONE);
    if (!victim) victim = find(pool, HOTTEST_DUPLICATE);
    if (!victim) victim = find(pool, HOTTEST_IN_WORKSPACE);
    if (!victim) victim = find(pool, COLDEST_IN_RAM_ALONE);
    return victim;
}

bool Tiers::admit_to_ram(ExpertId id, bool urgent) {
    Layer& layer = layers[id.layer];
    Pool& pool = pools[layer.pool];
    if (pool.empty_ram.empty()) {
        std::optional<ExpertId> victim = ram_victim(pool);
        if (!victim && urgent) {
            wait_for_reads();
            victim = ram_victim(pool);
        }
        if (!victim) return false;
        evict_from_ram(*victim);
    }
    layer.ram_slots[id.expert] = pool.empty_ram.back();
    pool.empty_ram.pop_back();
    layer.in_ram.add(id.expert);
    layer.reading.add(id.expert);
    layer.touch();
    pool.occupancy.ram++;
    pool.occupancy.duplicates += layer.in_vram.has(id.expert);
    reads.push_back(id);
    reader->read(id.layer, id.expert, layer.ram_slots[id.expert], urgent);
    return true;
}

void Tiers::evict_from_ram(ExpertId id) {
    Layer& layer = layers[id.layer];
    Pool& pool = pools[layer.pool];
    pool.empty_ram.push_back(std::exchange(layer.ram_slots[id.expert], NO_SLOT));
    layer.in_ram.remove(id.expert);
    layer.touch();
    pool.occupancy.ram--;
    pool.occupancy.duplicates -= layer.in_vram.has(id.expert);
}

// No byte moves in VRAM. The cold expert only gets a copy in RAM again, which lets it be evicted.
void Tiers::exchange_fixed(int index) {
    const Pool& pool = pools[index];
    if (!pool.is_short_of_ram() || reads.size() >= EXCHANGE_READS) return;
    const std::optional<ExpertId> cold = find(pool, COLDEST_IN_VRAM_ALONE);
    const std::optional<ExpertId> hot = find(pool, HOTTEST_DUPLICATE);
    if (!cold || !hot) return;
    auto score = [&](ExpertId id) { return layers[id.layer].lasting[id.expert]; };
    if (score(*hot) <= EXCHANGE_FACTOR * score(*cold) + EXCHANGE_MARGIN) return;
    evict_from_ram(*hot);
    admit_to_ram(*cold, false);
}

void Tiers::resize_vram(int index, int first, int last) {
    Pool& pool = pools[index];
    auto goes = [&](int32_t slot) { return slot != NO_SLOT && (slot < first || slot >= last); };
    for (int layer : pool.layers)
        for (int expert = 0; expert < layers[layer].size(); expert++)
            if (goes(layers[layer].vram_slots[expert])) evict_from_vram({layer, expert});
    std::erase_if(pool.empty_vram, goes);
    for (int slot = last - 1; slot >= first; slot--)
        if (slot < pool.first_vram_slot || slot >= pool.vram_slots) pool.empty_vram.push_back(slot);
    pool.first_vram_slot = first;
    pool.vram_slots = last;
}

int Tiers::available_vram(int index) const {
    int count = pools[index].empty_vram.size();
    for (int member : pools[index].layers) {
        const Layer& layer = layers[member];
        for (size_t i = 0; i < layer.held.words.size(); i++)
            count += std::popcount(layer.in_vram.words[i] & ~layer.held.words[i] & ~layer.frozen.words[i]);
    }
    return count;
}
