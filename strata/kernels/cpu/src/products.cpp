// Dense and expert matrix products.
#include <cstring>
#include <numeric>
#include <tuple>
#include <utility>

#include "engine.h"

Codebook codebooks[32];

namespace {

// From this many runs and up to this many routes, threads may share a down pass by experts, which costs a third pass.
constexpr size_t APART_RUNS = 4, APART_ROUTES = 512;

struct alignas(64) Tile {
    float at[TILE_ROWS][TILE_COLUMNS];
};

void add_runs(std::vector<Run>& runs, int expert, int first, int count) {
    for (int left = ceil_div(count, TILE_ROWS); left > 0; left--) {
        int share = std::min(count, ceil_div(count, 4 * left) * 4);
        runs.push_back({expert, first, share});
        first += share, count -= share;
    }
}

// A stack's outputs for each run, in chunks of `step` columns that follow each other in memory.
struct Cut {
    const Matrix& matrix;
    const std::vector<Run>& runs;
    int step, across, chunks;

    Cut(const Matrix& matrix, const std::vector<Run>& runs, int step)
        : matrix(matrix), runs(runs), step(step), across(ceil_div(matrix.outputs, step)),
          chunks(across * runs.size()) {}

    // The run, the first column and the number of columns.
    std::tuple<Run, int, int> operator[](int chunk) const {
        int column = chunk % across * step;
        return {runs[chunk / across], column, std::min(step, matrix.outputs - column)};
    }

    const uint8_t* start(int chunk) const { return matrix.row(chunk % across * step, runs[chunk / across].expert); }
};

// `input(i)` is the prepared form of the run's row i.
void multiply(const Matrix& matrix, Run run, int column, int columns, const uint8_t* next, auto input, Tile& out) {
    const uint8_t* inputs[TILE_ROWS];
    for (int i = 0; i < run.count; i++) inputs[i] = input(run.first + i);
    thread_local const uint8_t* foreseen;
    thread_local size_t fetched;
    const uint8_t* weights = matrix.row(column, run.expert);
    if (std::exchange(foreseen, next) != weights) fetched = 0;
    matrix.format->multiply(
        {weights, next, &fetched, matrix.row_bytes(), matrix.width, columns, run.count, inputs, out.at});
    if (matrix.scales)
        for (int i = 0; i < run.count; i++) scale(out.at[i], columns, matrix.scales[run.expert], out.at[i]);
}

}  // namespace

// Returns the rows in the form that the matrix reads. There are two forms, and `forms` keeps those already made.
const uint8_t* Engine::prepare(const float* x, int rows, const Matrix& matrix, const uint8_t* (&forms)[2]) {
    bool quantised = matrix.format->block > 1;
    if (forms[quantised]) return forms[quantised];
    size_t bytes = matrix.prepared_bytes();
    uint8_t* form = prepared[quantised].reserve(rows * bytes);
    for_rows(rows, matrix.width,
             [&](size_t row) { matrix.format->prepare(x + row * matrix.width, matrix.width, form + row * bytes); });
    return forms[quantised] = form;
}

// As wide as leaves each thread several chunks of all the `columns`. One row fills the widest vectors with 16 columns;
// more rows need 32, and so does quantising the result.
int Engine::columns_per_chunk(int columns, int least) const {
    int step = TILE_COLUMNS;
    while (step > least && columns < 8 * step * pool.threads()) step /= 2;
    return step;
}

void Engine::linear(const float* x, int rows, const std::vector<Matrix>& matrices, float* out, size_t stride) {
    const uint8_t* forms[2] = {};
    std::vector<const uint8_t*> inputs;
    for (const Matrix& matrix : matrices) inputs.push_back(prepare(x, rows, matrix, forms));
    runs.clear();
    add_runs(runs, 0, 0, rows);
    int outputs = 0, chunks = 0;
    for (const Matrix& matrix : matrices) outputs += matrix.outputs;
    int step = columns_per_chunk(outputs * runs.size(), rows > 1 ? 32 : 16);
    for (const Matrix& matrix : matrices) chunks += ceil_div(matrix.outputs, step);

    pool.run(chunks * runs.size(), [&](int chunk) {
        Run run = runs[chunk / chunks];
        int index = 0, column = chunk % chunks * step, earlier = 0;
        for (; column >= matrices[index].outputs; index++) {
            column -= ceil_div(matrices[index].outputs, step) * step;
            earlier += matrices[index].outputs;
        }
        const Matrix& matrix = matrices[index];
        int columns = std::min(step, matrix.outputs - column);
        auto input = [first = inputs[index], bytes = matrix.prepared_bytes()](int row) { return first + row * bytes; };
        Tile tile;
        multiply(matrix, run, column, columns, matrix.row(column + columns), input, tile);
        for (int i = 0; i < run.count; i++)
            std::copy_n(tile.at[i], columns, out + size_t(run.first + i) * stride + earlier + column);
    });
}

// `picks` lists places in `ids`, sorted by expert, and `runs` cuts it up.
void Engine::group_by_expert(const int32_t* ids, int count, int experts) {
    starts.assign(experts + 1, 0);
    for (int pick = 0; pick < count; pick++)
        if (ids[pick] >= 0) starts.at(ids[pick] + size_t(1))++;
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    runs.clear(), runs.reserve(count), picks.reserve(count), picks.resize(starts.back());
    for (int id = 0; id < experts; id++)
        if (int routes = starts[id + 1] - starts[id]) add_runs(runs, id, starts[id], routes);
    for (int pick = 0; pick < count; pick++)
        if (ids[pick] >= 0) picks[starts[ids[pick]]++] = pick;
}

// Memory is reserved by `rows` and `used` alone, so no call allocates after a larger one.
void Engine::experts(const float* x, int rows, const int32_t* ids, const float* weights, int used, Experts experts,
                     float* out) {
    const Matrix &up = experts.up, &down = experts.down, &gate = experts.gate ? *experts.gate : up;
    const size_t routes = size_t(rows) * used, inner_bytes = down.prepared_bytes();
    group_by_expert(ids, routes, experts.count);
    const uint8_t* forms[2] = {};
    const uint8_t *gate_input = prepare(x, rows, gate, forms), *up_input = prepare(x, rows, up, forms);
    uint8_t* activated = inner.reserve(routes * inner_bytes);
    float* parts = floats.reserve(std::min(routes, APART_ROUTES) * down.outputs);

    // Where the down matrix has too few columns to give each thread several wide chunks, the experts are taken apart.
    const int narrow = columns_per_chunk(down.outputs, picks.size() > runs.size() ? 32 : 16);
    const bool apart = narrow < TILE_COLUMNS && runs.size() >= APART_RUNS && picks.size() <= APART_ROUTES;
    const Cut ups(gate, runs, columns_per_chunk(up.outputs * runs.size(), 32));
    const Cut downs(down, runs, apart ? columns_per_chunk(down.outputs * runs.size(), 32) : narrow);
    const int down_chunks = apart ? downs.chunks : downs.across;

    pool.run(ups.chunks, [&](int chunk) {
        auto [run, column, columns] = ups[chunk];
        auto input = [&](const uint8_t* first, size_t bytes) {
            return [=, this](int i) { return first + picks[i] / used * bytes; };
        };
        // A thread's last chunk prefetches its first of the down pass, so memory stays busy across the barrier.
        int thread = pool.owner(ups.chunks, chunk);
        bool last = chunk + 1 == pool.first_chunk(ups.chunks, thread + 1);
        auto next = last ? downs.start(pool.first_chunk(down_chunks, thread) % down_chunks) : ups.start(chunk + 1);
        Tile gates, values;
        if (experts.gate)
            multiply(gate, run, column, columns, up.row(column, run.expert), input(gate_input, gate.prepared_bytes()),
                     gates);
        multiply(up, run, column, columns, next, input(up_input, up.prepared_bytes()), values);
        uint8_t* first = activated + run.first * inner_bytes + column / 32 * down.format->prepared_bytes;
        for (int i = 0; i < run.count; i++) {
            isa.activate(experts.activation, experts.limit, gates.at[i], values.at[i], columns, values.at[i]);
            down.format->prepare(values.at[i], columns, first + i * inner_bytes);
        }
    });

    auto inner_row = [&](int i) { return activated + i * inner_bytes; };
    auto part = [&](size_t i, int column) { return parts + i * down.outputs + column; };
    if (apart)
        pool.run(downs.chunks, [&](int chunk) {
            auto [run, column, columns] = downs[chunk];
            Tile tile;
            multiply(down, run, column, columns, downs.start((chunk + 1) % downs.chunks), inner_row, tile);
            for (int i = 0; i < run.count; i++) std::copy_n(tile.at[i], columns, part(run.first + i, column));
        });

    // A chunk takes its columns through every expert, so each sum is made by one thread, in the order of the ids.
    pool.run(downs.across, [&](int chunk) {
        int column = chunk * downs.step, columns = std::min(downs.step, down.outputs - column);
        auto result = [&](size_t row) { return out + row * down.outputs + column; };
        for (int row = 0; row < rows; row++) std::fill_n(result(row), columns, 0.f);
        Tile tile;
        for (const Run& run : runs) {
            auto next = &run == &runs.back() ? down.row(column + columns, runs[0].expert)
                                             : down.row(column, (&run)[1].expert);
            if (!apart) multiply(down, run, column, columns, next, inner_row, tile);
            for (int i = 0; i < run.count; i++) {
                int pick = picks[run.first + i];
                const float* values = apart ? part(run.first + i, column) : tile.at[i];
                isa.add_scaled(result(pick / used), values, weights[pick], columns);
            }
        }
    });
}
