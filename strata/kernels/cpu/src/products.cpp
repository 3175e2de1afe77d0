// Dense and expert matrix products.
#include <cstring>
#include <numeric>

#include "engine.h"

namespace {

struct alignas(64) Tile {
    float at[TILE_ROWS][TILE_COLUMNS];
};

// Rows that go through one matrix together.
struct Run {
    int expert, first, count;
};

void add_runs(std::vector<Run>& runs, int expert, int first, int count) {
    for (int left = ceil_div(count, TILE_ROWS); left > 0; left--) {
        int share = std::min(count, ceil_div(count, 4 * left) * 4);
        runs.push_back({expert, first, share});
        first += share, count -= share;
    }
}

// `input(i)` is the prepared form of the run's row i.
void multiply(const Matrix& matrix, Run run, int column, int columns, const uint8_t* next, auto input, Tile& out) {
    const uint8_t* inputs[TILE_ROWS];
    for (int i = 0; i < run.count; i++) inputs[i] = input(run.first + i);
    matrix.format->multiply({matrix.row(column, run.expert), next, matrix.row_bytes(), matrix.width, columns, run.count,
                             inputs, out.at});
}

}  // namespace

// Returns the rows in the form that each matrix reads. There are two forms, and neither is made twice.
std::vector<const uint8_t*> Engine::prepare(const float* x, int rows, const std::vector<Matrix>& matrices) {
    std::vector<const uint8_t*> inputs;
    uint8_t* forms[2] = {};
    for (const Matrix& matrix : matrices) {
        bool quantised = matrix.format->block > 1;
        size_t bytes = matrix.prepared_bytes();
        if (uint8_t*& form = forms[quantised]; !form) {
            form = prepared[quantised].reserve(rows * bytes);
            for_rows(rows, matrix.width, [&](size_t row) {
                matrix.format->prepare(x + row * matrix.width, matrix.width, form + row * bytes);
            });
        }
        inputs.push_back(forms[quantised]);
    }
    return inputs;
}

// As wide as leaves each thread several chunks of all the `columns`. One row fills the widest vectors with 16 columns;
// more rows need 32, and so does quantising the result.
int Engine::columns_per_chunk(int columns, int least) const {
    int step = TILE_COLUMNS;
    while (step > least && columns < 8 * step * pool.threads()) step /= 2;
    return step;
}

void Engine::linear(const float* x, int rows, const std::vector<Matrix>& matrices, float* out) {
    auto inputs = prepare(x, rows, matrices);
    std::vector<Run> runs;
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
            std::copy_n(tile.at[i], columns, out + size_t(run.first + i) * outputs + earlier + column);
    });
}

void Engine::experts(const float* x, int rows, const int32_t* ids, const float* weights, int used, Experts experts,
                     float* out) {
    const Matrix &up = experts.up, &down = experts.down, &gate = experts.gate ? *experts.gate : up;

    // `picks` lists places in `ids`, sorted by expert.
    std::vector<int> starts(experts.count + 1);
    for (int pick = 0; pick < rows * used; pick++)
        if (ids[pick] >= 0) starts.at(ids[pick] + size_t(1))++;
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    std::vector<Run> runs;
    for (int id = 0; id < experts.count; id++) add_runs(runs, id, starts[id], starts[id + 1] - starts[id]);
    std::vector<int> picks(starts.back());
    for (int pick = 0; pick < rows * used; pick++)
        if (ids[pick] >= 0) picks[starts[ids[pick]]++] = pick;

    auto inputs = prepare(x, rows, {gate, up});
    const size_t inner_bytes = down.prepared_bytes();
    uint8_t* activated = inner.reserve(picks.size() * inner_bytes);
    int step = columns_per_chunk(up.outputs * runs.size(), 32), chunks = ceil_div(up.outputs, step);
    pool.run(chunks * runs.size(), [&](int chunk) {
        Run run = runs[chunk / chunks];
        int column = chunk % chunks * step, columns = std::min(step, up.outputs - column);
        auto input = [&](const uint8_t* first, size_t bytes) {
            return [=, &picks](int i) { return first + picks[i] / used * bytes; };
        };
        Tile gates, ups;
        if (experts.gate)
            multiply(gate, run, column, columns, up.row(column, run.expert), input(inputs[0], gate.prepared_bytes()),
                     gates);
        auto next = gate.row((chunk + 1) % chunks * step, runs[(chunk + 1) / chunks % runs.size()].expert);
        multiply(up, run, column, columns, next, input(inputs[1], up.prepared_bytes()), ups);
        uint8_t* first = activated + run.first * inner_bytes + column / 32 * down.format->prepared_bytes;
        for (int i = 0; i < run.count; i++) {
            isa.activate(experts.activation, gates.at[i], ups.at[i], columns, ups.at[i]);
            down.format->prepare(ups.at[i], columns, first + i * inner_bytes);
        }
    });

    // A chunk takes its columns through every expert, so each sum is made by one thread, in the order of the ids.
    step = columns_per_chunk(down.outputs, rows > 1 ? 32 : 16);
    pool.run(ceil_div(down.outputs, step), [&](int chunk) {
        int column = chunk * step, columns = std::min(step, down.outputs - column);
        auto result = [&](size_t row) { return out + row * down.outputs + column; };
        for (int row = 0; row < rows; row++) std::fill_n(result(row), columns, 0.f);
        Tile tile;
        for (const Run& run : runs) {
            auto next = &run == &runs.back() ? down.row(column + columns, runs[0].expert)
                                             : down.row(column, (&run)[1].expert);
            multiply(down, run, column, columns, next, [&](int i) { return activated + i * inner_bytes; }, tile);
            for (int i = 0; i < run.count; i++) {
                int pick = picks[run.first + i];
                isa.add_scaled(result(pick / used), tile.at[i], weights[pick], columns);
            }
        }
    });
}
