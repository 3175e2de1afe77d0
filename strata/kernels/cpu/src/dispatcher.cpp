#include "dispatcher.h"

#include <chrono>
#include <stdexcept>

namespace {

using namespace std::chrono_literals;
using std::to_string;
using Clock = std::chrono::steady_clock;

// Later than the workers: they stand in for each other, but the GPU stalls while this thread is off its core.
constexpr auto YIELD_AFTER = 1ms;

int32_t read(int32_t* flag) { return std::atomic_ref(*flag).load(std::memory_order_acquire); }
void publish(int32_t* flag, int32_t number) { std::atomic_ref(*flag).store(number, std::memory_order_release); }

}  // namespace

Dispatcher::Dispatcher(Engine& engine, Placement& placement, std::vector<RoutedLayer> routed, Mailbox mailbox)
    : engine(engine), placement(placement), layers(std::move(routed)), mailbox(mailbox) {
    // Each layer's largest request, without routes, makes the engine reserve all that it will need.
    std::lock_guard lock(engine.busy);
    for (const RoutedLayer& layer : layers) {
        missed.resize(std::max(missed.size(), size_t(layer.rows) * layer.used), -1);
        engine.experts(mailbox.x, layer.rows, missed.data(), mailbox.weights, layer.used, layer.experts, mailbox.out);
    }
    thread = std::thread(&Dispatcher::serve, this);
}

void Dispatcher::wake() {
    steps++, alarm++;
    alarm.notify_one();
}

void Dispatcher::rest() {
    if (steps-- > 0) return;
    steps++;
    throw std::logic_error("rest() needs a wake() before it");
}

void Dispatcher::close() {
    stopping = true, alarm++;
    alarm.notify_one();
    std::call_once(joined, [&] { thread.join(); });
}

void Dispatcher::serve() try {
    int32_t answered = read(mailbox.planned);
    while (true) {
        int last = alarm;
        if (stopping) return;
        if (steps <= 0) {
            alarm.wait(last);
            continue;
        }
        Pool::Vigil vigil(engine.pool);
        auto asked = [&] { return read(mailbox.asked) != answered; };
        while (steps > 0 && !stopping) {
            while (!spin_until([&] { return asked() || steps <= 0 || stopping; }, YIELD_AFTER, 1s)) {}
            if (asked() && !stopping) answer(answered = read(mailbox.asked));
        }
    }
} catch (const std::exception& exception) {
    failure = exception.what();
    failed = true;
}

void Dispatcher::answer(int32_t number) {
    const int kind = mailbox.request[0], index = mailbox.request[1];
    if (kind < ROUTE || kind > STREAM_ROUTED)
        throw std::invalid_argument("there is no request of kind " + to_string(kind));
    if (size_t(index) >= layers.size()) throw std::invalid_argument("there is no layer " + to_string(index));
    if (kind != ROUTE) {
        const int32_t* routed = kind == STREAM_ROUTED ? mailbox.ids : nullptr;
        placement.stream(index, mailbox.request[2], mailbox.request[3], routed, mailbox.slots);
        std::fill_n(mailbox.early, placement.experts(index + 1), ELSEWHERE);
        return publish(mailbox.planned, number);
    }

    const RoutedLayer& layer = layers[index];
    const int rows = mailbox.request[2];
    const RoutedLayer* next = mailbox.request[3] && size_t(index + 1) < layers.size() ? &layer + 1 : nullptr;
    if (rows < 0 || rows > layer.rows || (next && rows > next->guessed_rows))
        throw std::invalid_argument("the mailbox has no room for " + to_string(rows) + " rows");
    std::span ids(missed.data(), size_t(rows) * layer.used);
    std::copy_n(mailbox.ids, ids.size(), ids.begin());
    Choices guesses = next ? Choices{mailbox.guesses, rows, next->used} : Choices{};
    placement.rebalance(*mailbox.late);
    placement.route(index, {ids.data(), rows, layer.used}, guesses, mailbox.slots, mailbox.early);
    publish(mailbox.planned, number);

    for (int32_t& id : ids)
        if (id >= 0 && mailbox.slots[id] != ELSEWHERE) id = -1;
    if (std::ranges::any_of(ids, [](int id) { return id >= 0; })) {
        auto start = Clock::now();
        std::lock_guard lock(engine.busy);
        engine.experts(mailbox.x, rows, ids.data(), mailbox.weights, layer.used, layer.experts, mailbox.out);
        computing += std::chrono::duration<double>(Clock::now() - start).count();
    } else {
        std::fill_n(mailbox.out, size_t(rows) * layer.experts.down.outputs, 0.f);
    }
    publish(mailbox.done, number);
}
