#include "pool.h"

namespace {

using namespace std::chrono_literals;

constexpr auto YIELD_AFTER = 50us;  // longer than most gaps between the jobs of one step
constexpr auto SLEEP_AFTER = 1ms;   // longer than most gaps between steps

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
    for (int i = 0; i < std::min(count, threads()); i++) {
        Share& share = shares[i];
        share.end = first_chunk(count, i + 1), share.call = call, share.body = body;
        share.left.store(share.end - first_chunk(count, i), std::memory_order_release);
    }
    std::atomic_thread_fence(std::memory_order_seq_cst);  // a worker going to sleep sees its share, or is seen here
    if (sleepers) wake();
    take_chunks(0);
    while (!spin_until([&] { return unfinished == 0; }, YIELD_AFTER, SLEEP_AFTER)) {}
}

// A share's other fields are read only after a claim, and the job cannot end before that claim is reported.
void Pool::take_chunks(int thread) {
    for (int i = 0; i < threads(); i++) {
        int done = 0;
        Share& share = shares[(thread + i) % threads()];
        for (int left; share.left > 0 && (left = share.left--) > 0; done++) share.call(share.body, share.end - left);
        if (done) unfinished -= done;
    }
}

void Pool::serve(int thread) {
    auto ready = [&] { return shares[thread].left > 0 || stopping; };
    while (!stopping) {
        if (spin_until(ready, YIELD_AFTER, SLEEP_AFTER)) {
            take_chunks(thread);
            continue;
        }
        if (vigils) continue;
        sleepers++;
        if (int last = alarm; !ready() && !vigils) alarm.wait(last);
        sleepers--;
    }
}
