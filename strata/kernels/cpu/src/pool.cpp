#include "pool.h"

#include <algorithm>
#include <chrono>

namespace {

using namespace std::chrono_literals;

constexpr auto YIELD_AFTER = 50us;  // longer than most gaps between the jobs of one step
constexpr auto SLEEP_AFTER = 1ms;   // longer than most gaps between steps

void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
}

// Returns false if SLEEP_AFTER passes first.
bool spin_until(auto ready) {
    auto start = std::chrono::steady_clock::now();
    while (true) {
        for (int i = 0; i < 64; i++, relax())
            if (ready()) return true;
        auto waited = std::chrono::steady_clock::now() - start;
        if (waited > SLEEP_AFTER) return false;
        if (waited > YIELD_AFTER) std::this_thread::yield();
    }
}

}  // namespace

Pool::Pool(int threads) : shares(threads) {
    try {
        for (int thread = 1; thread < threads; thread++) workers.emplace_back(&Pool::serve, this, thread);
    } catch (...) {
        stop();
        throw;
    }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
    stopping = true;
    wake();
    for (auto& worker : workers) worker.join();
}

void Pool::wake() {
    alarm++;
    alarm.notify_all();
}

void Pool::share_out(int count, const void* body, Call call) {
    unfinished.store(count, std::memory_order_relaxed);
    int64_t takers = std::min(count, threads());
    for (int i = 0; i < takers; i++) {
        Share& share = shares[i];
        share.end = count * int64_t(i + 1) / takers, share.call = call, share.body = body;
        share.left.store(share.end - count * int64_t(i) / takers, std::memory_order_release);
    }
    std::atomic_thread_fence(std::memory_order_seq_cst);  // a worker going to sleep sees its share, or is seen here
    if (sleepers) wake();
    take_chunks(0);
    while (!spin_until([&] { return unfinished == 0; })) {}
}

// A share's other fields are read only after a claim, and the job cannot end before that claim is reported.
void Pool::take_chunks(int thread) {
    int done = 0;
    for (int i = 0; i < threads(); i++) {
        Share& share = shares[(thread + i) % threads()];
        for (int left; share.left > 0 && (left = share.left--) > 0; done++) share.call(share.body, share.end - left);
    }
    if (done) unfinished -= done;
}

void Pool::serve(int thread) {
    auto ready = [&] { return shares[thread].left > 0 || stopping; };
    while (!stopping) {
        if (spin_until(ready)) {
            take_chunks(thread);
            continue;
        }
        sleepers++;
        if (int last = alarm; !ready()) alarm.wait(last);
        sleepers--;
    }
}
