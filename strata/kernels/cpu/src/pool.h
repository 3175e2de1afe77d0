// Threads that share the chunks of one job at a time.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

// Each thread starts on its own run of consecutive chunks, then takes what is left of the others'. A job is over when
// its chunks are, so nobody waits for a thread that is asleep or has lost its core.
class Pool {
public:
    explicit Pool(int threads);
    ~Pool();

    int threads() const { return int(shares.size()); }

    // Calls body(chunk) for each chunk below `count`, on the caller's thread too. `body` must not throw.
    template <class Body> void run(int count, const Body& body) {
        if (count > 1 && threads() > 1)
            share_out(count, &body, [](const void* body, int chunk) { (*static_cast<const Body*>(body))(chunk); });
        else
            for (int chunk = 0; chunk < count; chunk++) body(chunk);
    }

private:
    using Call = void (*)(const void* body, int chunk);

    struct alignas(128) Share {
        std::atomic<int> left{0};
        int end = 0;
        Call call = nullptr;
        const void* body = nullptr;
    };

    void share_out(int count, const void* body, Call call);
    void take_chunks(int thread);
    void serve(int thread);
    void wake();
    void stop();

    std::vector<Share> shares;
    std::vector<std::thread> workers;
    alignas(128) std::atomic<int> unfinished{0};
    alignas(128) std::atomic<int> sleepers{0}, alarm{0};
    std::atomic<bool> stopping{false};
};
