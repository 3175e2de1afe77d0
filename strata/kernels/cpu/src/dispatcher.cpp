#include "dispatcher.h"

#include <chrono>
#include <stdexcept>

namespace {

using namespace std::chrono_literals;
using std::to_string;
using Clock = std::chrono::steady_clock;

// The workers yield sooner. They stand in for each other, but the GPU stalls while this thread is off its core.
constexpr auto YIELD_AFTER = 1ms;

int32_t read(int32_t* flag) { return std::atomic_ref(*flag).load(std::memory_order_acquire); }
void publish(int32_t* flag, int32_t number) { std::atomic_ref(*flag).store(number, std::memory_order_release); }

void add_upload(int32_t* list, int expert, int source, int32_t entry) {
    int32_t* words = list + 1 + 3 * list[0]++;
    words[0] = expert;
    words[1] = source;
    words[2] = entry - UPLOAD;
}

}  // namespace

Dispatcher::Dispatcher(Engine& engine, Placement& placement, std::vector<RoutedLayer> routed_layers, Mailbox mailbox,
                       std::optional<Staging> staging)
    : engine(engine), placement(placement), layers(std::move(routed_layers)), mailbox(mailbox), staging(staging) {
    // Each layer's largest request, without routes, makes the engine reserve all that it will need.
    std::lock_guard lock(engine.busy);
    for (const RoutedLayer& layer : layers) {
        missed.resize(std::max(missed.size(), size_t(layer.max_rows) * layer.top_k), -1);
        engine.experts(mailbox.x, layer.max_rows, missed.data(), mailbox.weights, layer.top_k, layer.experts,
                       mailbox.out);
    }
    for (size_t index = 0; staging && index < layers.size(); index++)
        placement.max_uploads[index] = staging->capacity(placement.reader()->layer(index));
    thread = std::thread(&Dispatcher::serve, this);
}

void Dispatcher::wake() {
    steps++;
    alarm++;
    alarm.notify_one();
}

void Dispatcher::rest() {
    if (steps-- > 0) return;
    steps++;
    throw std::logic_error("rest() needs a wake() before it");
}

void Dispatcher::close() {
    stopping = true;
    alarm++;
    alarm.notify_one();
    std::call_once(joined, [&] { thread.join(); });
}

void Dispatcher::serve() try {
    int32_t answered = read(mailbox.planned);
    while (true) {
        const int last_alarm = alarm;
        if (stopping) return;
        if (steps <= 0) {
            alarm.wait(last_alarm);
            continue;
        }
        Pool::Vigil vigil(engine.pool);
        auto is_asked = [&] { return read(mailbox.asked) != answered; };
        while (steps > 0 && !stopping) {
            while (!spin_until([&] { return is_asked() || steps <= 0 || stopping; }, YIELD_AFTER, 1s)) {}
            if (!is_asked() || stopping) continue;
            answered = read(mailbox.asked);
            answer(answered);
        }
    }
} catch (const std::exception& exception) {
    failure = exception.what();
    failed = true;
    publish(mailbox.progress, FAILED);
}

void Dispatcher::answer(int32_t number) {
    const int kind = mailbox.request[0];
    const int index = mailbox.request[1];
    if (kind < ROUTE || kind > STREAM_ROUTED)
        throw std::invalid_argument("there is no request of kind " + to_string(kind));
    if (size_t(index) >= layers.size()) throw std::invalid_argument("there is no layer " + to_string(index));
    mailbox.uploads[0] = 0;
    mailbox.prefetches[0] = 0;
    *mailbox.cpu_routes = 0;
    if (kind == ROUTE)
        answer_route(number, index);
    else
        answer_stream(number, {index, mailbox.request[2], mailbox.request[3]}, kind == STREAM_ROUTED);
}

void Dispatcher::answer_route(int32_t number, int index) {
    const RoutedLayer& layer = layers[index];
    const int rows = mailbox.request[2];
    const int prediction = mailbox.request[3];
    const bool has_prediction = prediction != NO_PREDICTION && size_t(index + 1) < layers.size();
    if (rows < 0 || rows > layer.max_rows || (has_prediction && rows > layers[index + 1].max_predicted_rows))
        throw std::invalid_argument("the mailbox has no room for " + to_string(rows) + " rows");
    const std::span ids(missed.data(), size_t(rows) * layer.top_k);
    std::copy_n(mailbox.ids, ids.size(), ids.begin());
    const Choices predicted = has_prediction ? Choices{mailbox.predicted, rows, layers[index + 1].top_k} : Choices{};
    const bool prefetches = has_prediction && prediction == PREDICTED_FOR_UPLOADS;
    prefetch_slots.resize(prefetches ? placement.num_experts(index + 1) : 0);
    placement.rebalance(computed_last && *mailbox.late);
    placement.route(index, {ids.data(), rows, layer.top_k}, predicted, mailbox.slots,
                    prefetches ? prefetch_slots.data() : nullptr);

    auto first_staged = [&](int layer, Staging::Use use) {
        return staging ? staging->first_slot(placement.reader()->layer(layer), number, use) : 0;
    };
    const std::span slots(mailbox.slots, placement.num_experts(index));
    list_uploads(index, slots, mailbox.uploads, first_staged(index, Staging::NOW));
    if (prefetches)
        list_uploads(index + 1, prefetch_slots, mailbox.prefetches, first_staged(index + 1, Staging::NEXT_LAYER));
    copy_staged();
    for (int32_t& id : ids) {
        if (id >= 0 && slots[id] != ELSEWHERE) id = -1;
        *mailbox.cpu_routes += id >= 0;
    }
    computed_last = *mailbox.cpu_routes > 0;
    publish(mailbox.planned, number);

    if (computed_last) {
        for (int32_t id : ids)
            if (id >= 0) wait_for(index, id);
        const auto start = Clock::now();
        std::lock_guard lock(engine.busy);
        engine.experts(mailbox.x, rows, ids.data(), mailbox.weights, layer.top_k, layer.experts, mailbox.out);
        computing += std::chrono::duration<double>(Clock::now() - start).count();
    }
    publish(mailbox.done, number);
    placement.exchange_fixed(index);
}

void Dispatcher::list_uploads(int index, std::span<const int32_t> slots, int32_t* list, int first_staged) {
    const int32_t* ram_slots = placement.ram_slots(index);
    for (int id = 0; id < int(slots.size()); id++) {
        if (slots[id] < UPLOAD) continue;
        const int source = staging ? first_staged++ : ram_slots[id];
        add_upload(list, id, source, slots[id]);
        if (staging) staging->add(placement.reader()->layer(index), ram_slots[id], source);
    }
}

void Dispatcher::answer_stream(int32_t number, ExpertRange range, bool is_routed) {
    routed.assign(mailbox.ids, mailbox.ids + (is_routed ? placement.num_experts(range.layer) : 0));
    const int32_t* flags = is_routed ? routed.data() : nullptr;
    if (range.last - range.first > placement.max_uploads[range.layer])
        throw std::invalid_argument("the part does not fit the staging buffer");
    placement.stream(range, flags, mailbox.slots);

    const bool was_foreseen = staged_ahead.number == number && staged_ahead.range.layer == range.layer &&
                              staged_ahead.range.first == range.first;
    const int32_t* ram_slots = placement.ram_slots(range.layer);
    for (int id = range.first; id < range.last; id++) {
        if (mailbox.slots[id] < UPLOAD) continue;
        wait_for(range.layer, id);
        int source = ram_slots[id];
        if (staging) {
            const StoredLayer& layer = placement.reader()->layer(range.layer);
            source = staging->first_slot(layer, number, Staging::NOW) + id - range.first;
            const bool is_staged = was_foreseen && std::ranges::binary_search(staged_ahead.experts, id);
            if (!is_staged) staging->add(layer, ram_slots[id], source);
        }
        add_upload(mailbox.uploads, id, source, mailbox.slots[id]);
    }
    copy_staged();
    publish(mailbox.planned, number);
    prepare_next_part(number + 1, range, flags);
}

// While the GPU uploads a part, the next one is read from the file and staged. It is taken to be as long.
void Dispatcher::prepare_next_part(int32_t number, ExpertRange part, const int32_t* flags) {
    ExpertRange next{part.layer, part.last, 0};
    if (part.last == placement.num_experts(part.layer)) {
        if (!layers[part.layer].next_follows) return;
        next = {part.layer + 1, 0, 0};
        flags = nullptr;
    }
    const int length = std::min(part.last - part.first, placement.max_uploads[next.layer]);
    next.last = std::min(next.first + length, placement.num_experts(next.layer));
    const std::vector<int> ready = placement.read_ahead(next, flags);
    if (!staging) return;
    const StoredLayer& layer = placement.reader()->layer(next.layer);
    const int first_slot = staging->first_slot(layer, number, Staging::NOW);
    for (int id : ready) staging->add(layer, placement.ram_slots(next.layer)[id], first_slot + id - next.first);
    copy_staged();
    staged_ahead = {number, next, ready};
}

void Dispatcher::copy_staged() {
    if (!staging) return;
    std::lock_guard lock(engine.busy);
    staging->copy(engine.pool);
}

// The GPU goes on waiting for as long as it sees that bytes arrive.
void Dispatcher::wait_for(int layer, int expert) {
    ExpertReader* reader = placement.reader();
    if (!reader || !reader->is_reading(layer, expert)) return;
    reader->wait(layer, expert, [&] { publish(mailbox.progress, reader->pieces_read() & INT32_MAX); });
}
