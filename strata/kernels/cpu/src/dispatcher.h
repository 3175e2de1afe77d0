// The thread that answers the GPU. strata/kernels/mailbox.py has the protocol.
#pragma once

#include <string>

#include "engine.h"
#include "placement.h"

constexpr int32_t ROUTE = 0, STREAM = 1, STREAM_ROUTED = 2;

struct Mailbox {
    int32_t *asked, *request, *ids;
    float* weights;
    int32_t* guesses;
    float* x;
    int32_t *planned, *slots, *early, *done, *late;
    float* out;
};

struct RoutedLayer {
    Experts experts;
    int used;
    int rows, guessed_rows;  // the most that the mailbox has room for
};

class Dispatcher {
public:
    Dispatcher(Engine&, Placement&, std::vector<RoutedLayer>, Mailbox);
    ~Dispatcher() { close(); }

    void wake();
    void rest();
    void close();
    std::optional<std::string> error() const { return failed ? std::optional(failure) : std::nullopt; }
    double seconds() const { return computing; }

private:
    void serve();
    void answer(int32_t number);

    Engine& engine;
    Placement& placement;
    const std::vector<RoutedLayer> layers;
    const Mailbox mailbox;
    std::vector<int32_t> missed;  // the request's ids, with -1 for those that the GPU computes

    std::atomic<int> steps{0}, alarm{0};
    std::atomic<bool> stopping{false}, failed{false};
    std::atomic<double> computing{0};
    std::string failure;
    std::once_flag joined;
    std::thread thread;
};
