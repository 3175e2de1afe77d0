// The thread that answers the GPU. strata/kernels/mailbox.py has the protocol.
#pragma once

#include <string>

#include "engine.h"
#include "placement.h"
#include "staging.h"

constexpr int32_t ROUTE = 0;
constexpr int32_t STREAM = 1;
constexpr int32_t STREAM_ROUTED = 2;

constexpr int32_t NO_PREDICTION = 0;
constexpr int32_t PREDICTED_FOR_UPLOADS = 1;
constexpr int32_t PREDICTED_FOR_READS = 2;

constexpr int32_t FAILED = -1;

struct Mailbox {
    int32_t* asked;
    int32_t* request;
    int32_t* ids;
    float* weights;
    int32_t* predicted;
    float* x;
    int32_t* planned;
    int32_t* slots;
    int32_t* uploads;
    int32_t* prefetches;
    int32_t* cpu_routes;
    int32_t* done;
    int32_t* late;
    float* out;
    int32_t* progress;
};

struct RoutedLayer {
    Experts experts;
    int top_k;
    int max_rows;  // The mailbox has room for so many rows, and for the predictions of the next number.
    int max_predicted_rows;
    bool next_follows;  // The next layer runs right after this one.
};

class Dispatcher {
public:
    Dispatcher(Engine&, Placement&, std::vector<RoutedLayer>, Mailbox, std::optional<Staging>);
    ~Dispatcher() { close(); }

    void wake();
    void rest();
    void close();
    std::optional<std::string> error() const { return failed ? std::optional(failure) : std::nullopt; }
    double seconds() const { return computing; }

private:
    void serve();
    void answer(int32_t number);
    void answer_route(int32_t number, int layer);
    void answer_stream(int32_t number, ExpertRange, bool is_routed);
    void prepare_next_part(int32_t number, ExpertRange, const int32_t* routed);
    // Lists the uploads in `slots`. Where staging is used, they take its slots from `first_staged` on.
    void list_uploads(int layer, std::span<const int32_t> slots, int32_t* list, int first_staged);
    void copy_staged();
    void wait_for(int layer, int expert);

    Engine& engine;
    Placement& placement;
    const std::vector<RoutedLayer> layers;
    const Mailbox mailbox;
    std::optional<Staging> staging;
    std::vector<int32_t> missed;  // The request's ids, with -1 for those that the GPU computes.
    std::vector<int32_t> routed;  // A copy of the flags of a STREAM_ROUTED request.
    std::vector<int32_t> prefetch_slots;
    bool computed_last = false;  // The last ROUTE left routes to the CPU, so `late` in the mailbox tells of that one.

    // The experts that were staged ahead for a request, if it turns out to stream a part that starts like `range`.
    struct {
        int32_t number = 0;
        ExpertRange range;
        std::vector<int> experts;
    } staged_ahead;

    std::atomic<int> steps{0};
    std::atomic<int> alarm{0};
    std::atomic<bool> stopping{false};
    std::atomic<bool> failed{false};
    std::atomic<double> computing{0};
    std::string failure;
    std::once_flag joined;
    std::thread thread;
};
