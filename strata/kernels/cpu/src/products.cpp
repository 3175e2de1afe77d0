// Dense and expert matrix products. A column is an output feature, which is one row of the weights.
// A route is one row's use of one expert, and is numbered by its place in `ids`.
#include <cstring>
#include <numeric>
#include <tuple>
#include <utility>

#include "engine.h"

Codebook codebooks[32];

namespace {

// Within these limits, threads may split the down pass by experts, which costs a third pass to add up.
constexpr size_t SPLIT_MIN_ROW_TILES = 4;
constexpr size_t SPLIT_MAX_ROUTES = 512;

// One row fills the widest vectors with 16 columns. More rows need 32, and so does quantising the result.
constexpr int MIN_COLUMNS_ONE_ROW = 16;
constexpr int MIN_COLUMNS = 32;

constexpr int CHUNKS_PER_THREAD = 8;

// Weights are unpacked once for each tile of rows, so long tiles are faster. Short ones are for rows whose activations
// would not stay in the second-level cache, and for products that have too few chunks for the threads.
constexpr int SHORT_TILE_ROWS = TILE_ROWS / 2;
constexpr size_t MAX_TILE_INPUT_BYTES = 384 << 10;

int max_tile_rows(const Matrix& matrix) {
    return TILE_ROWS * matrix.prepared_bytes() <= MAX_TILE_INPUT_BYTES ? TILE_ROWS : SHORT_TILE_ROWS;
}

struct alignas(64) OutputTile {
    float at[TILE_ROWS][TILE_COLUMNS];
};

// Cuts `count` rows into the fewest tiles. They are of nearly equal size, and all but the last are multiples of 4.
void add_row_tiles(std::vector<RowTile>& row_tiles, int expert, int first, int count, int max_rows) {
    for (int left = ceil_div(count, max_rows); left > 0; left--) {
        int rows = std::min(count, ceil_div(count, 4 * left) * 4);
        row_tiles.push_back({expert, first, rows});
        first += rows;
        count -= rows;
    }
}

// Cuts the product of each row tile with its expert into chunks of `step` columns, in the order of their weights.
struct ChunkGrid {
    const Matrix& matrix;
    const std::vector<RowTile>& row_tiles;
    int step, chunks_per_tile, num_chunks;

    ChunkGrid(const Matrix& matrix, const std::vector<RowTile>& row_tiles, int step)
        : matrix(matrix),
          row_tiles(row_tiles),
          step(step),
          chunks_per_tile(ceil_div(matrix.out_features, step)),
          num_chunks(chunks_per_tile * row_tiles.size()) {}

    // Returns a chunk's rows, its first column and its number of columns.
    std::tuple<RowTile, int, int> operator[](int chunk) const {
        int column = chunk % chunks_per_tile * step;
        return {row_tiles[chunk / chunks_per_tile], column, std::min(step, matrix.out_features - column)};
    }

    const uint8_t* weights(int chunk) const {
        return matrix.row(chunk % chunks_per_tile * step, row_tiles[chunk / chunks_per_tile].expert);
    }
};

// Computes one chunk. `input(i)` returns the prepared form of row i, and `next_weights` is prefetched.
void multiply(const Matrix& matrix, RowTile tile, int column, int columns, const uint8_t* next_weights, auto input,
              OutputTile& out) {
    const uint8_t* inputs[TILE_ROWS];
    for (int i = 0; i < tile.count; i++) inputs[i] = input(tile.first + i);

    // What this thread's last call prefetched counts only if it predicted these weights.
    thread_local const uint8_t* predicted_weights;
    thread_local size_t prefetched_bytes;
    const uint8_t* weights = matrix.row(column, tile.expert);
    if (predicted_weights != weights) prefetched_bytes = 0;
    predicted_weights = next_weights;

    matrix.format->multiply({
        .weights = weights,
        .next_weights = next_weights,
        .prefetched_bytes = &prefetched_bytes,
        .row_bytes = matrix.row_bytes(),
        .in_features = matrix.in_features,
        .columns = columns,
        .rows = tile.count,
        .inputs = inputs,
        .out = out.at,
    });
    if (matrix.scales)
        for (int i = 0; i < tile.count; i++) scale(out.at[i], columns, matrix.scales[tile.expert], out.at[i]);
    if (matrix.biases) {
        const float* bias = matrix.biases + size_t(tile.expert) * matrix.out_features + column;
        for (int i = 0; i < tile.count; i++)
            for (int j = 0; j < columns; j++) out.at[i][j] += bias[j];
    }
}

}  // namespace

// Returns the rows in the form that the matrix reads. Each form is made once after `forget_inputs`.
const uint8_t* Engine::prepare_input(const float* x, int rows, const Matrix& matrix) {
    PreparedInput& form = prepared[matrix.format->prepare];
    if (form.rows) return form.rows;
    const size_t bytes = matrix.prepared_bytes();
    form.rows = form.memory.reserve(rows * bytes);
    for_rows(rows, matrix.in_features, [&](size_t row) {
        matrix.format->prepare(x + row * matrix.in_features, matrix.in_features, form.rows + row * bytes);
    });
    return form.rows;
}

void Engine::forget_inputs() {
    for (auto& [prepare, form] : prepared) form.rows = nullptr;
}

// Returns the widest chunk that still leaves each thread several chunks of all the `columns`.
int Engine::columns_per_chunk(int columns, int min_columns) const {
    int step = TILE_COLUMNS;
    while (step > min_columns && columns < CHUNKS_PER_THREAD * step * pool.threads()) step /= 2;
    return step;
}

void Engine::linear(const float* x, int rows, const std::vector<Matrix>& matrices, float* out, size_t out_stride) {
    forget_inputs();
    std::vector<const uint8_t*> inputs;
    for (const Matrix& matrix : matrices) inputs.push_back(prepare_input(x, rows, matrix));
    int out_features = 0;
    for (const Matrix& matrix : matrices) out_features += matrix.out_features;
    const bool few_chunks = columns_per_chunk(out_features, MIN_COLUMNS) < TILE_COLUMNS;
    row_tiles.clear();
    add_row_tiles(row_tiles, 0, 0, rows, few_chunks ? SHORT_TILE_ROWS : max_tile_rows(matrices[0]));
    const int step = columns_per_chunk(out_features * row_tiles.size(), rows > 1 ? MIN_COLUMNS : MIN_COLUMNS_ONE_ROW);
    int chunks_per_tile = 0;
    for (const Matrix& matrix : matrices) chunks_per_tile += ceil_div(matrix.out_features, step);

    pool.run(chunks_per_tile * row_tiles.size(), [&](int chunk) {
        const RowTile tile = row_tiles[chunk / chunks_per_tile];

        // This finds the chunk's matrix, its column there, and where that matrix's outputs start.
        int index = 0;
        int column = chunk % chunks_per_tile * step;
        int out_start = 0;
        for (; column >= matrices[index].out_features; index++) {
            column -= ceil_div(matrices[index].out_features, step) * step;
            out_start += matrices[index].out_features;
        }

        const Matrix& matrix = matrices[index];
        const int columns = std::min(step, matrix.out_features - column);
        auto input = [first = inputs[index], bytes = matrix.prepared_bytes()](int row) { return first + row * bytes; };
        OutputTile result;
        multiply(matrix, tile, column, columns, matrix.row(column + columns), input, result);
        for (int i = 0; i < tile.count; i++)
            std::copy_n(result.at[i], columns, out + size_t(tile.first + i) * out_stride + out_start + column);
    });
}

// Each head is like an expert that all rows use.
void Engine::linear_by_head(const float* x, int rows, int num_heads, Matrix stack, float* out) {
    forget_inputs();
    const uint8_t* inputs = prepare_input(x, rows * num_heads, stack);
    row_tiles.clear();
    for (int head = 0; head < num_heads; head++) add_row_tiles(row_tiles, head, 0, rows, SHORT_TILE_ROWS);
    const ChunkGrid grid(stack, row_tiles, columns_per_chunk(stack.out_features * row_tiles.size(), MIN_COLUMNS));
    pool.run(grid.num_chunks, [&](int chunk) {
        auto [tile, column, columns] = grid[chunk];
        auto place = [num_heads, head = tile.expert](size_t row) { return row * num_heads + head; };
        auto input = [&](int row) { return inputs + place(row) * stack.prepared_bytes(); };
        OutputTile result;
        multiply(stack, tile, column, columns, grid.weights((chunk + 1) % grid.num_chunks), input, result);
        for (int i = 0; i < tile.count; i++)
            std::copy_n(result.at[i], columns, out + place(tile.first + i) * stack.out_features + column);
    });
}

// Sorts the routes by expert into `sorted_routes`, by counting, and cuts that list into `row_tiles`.
void Engine::group_by_expert(const int32_t* ids, int count, int num_experts, int max_rows) {
    expert_starts.assign(num_experts + 1, 0);
    for (int route = 0; route < count; route++)
        if (ids[route] >= 0) expert_starts.at(ids[route] + size_t(1))++;
    std::partial_sum(expert_starts.begin(), expert_starts.end(), expert_starts.begin());
    row_tiles.clear();
    row_tiles.reserve(count);
    sorted_routes.reserve(count);
    sorted_routes.resize(expert_starts.back());
    for (int expert = 0; expert < num_experts; expert++) {
        const int num_routes = expert_starts[expert + 1] - expert_starts[expert];
        if (num_routes) add_row_tiles(row_tiles, expert, expert_starts[expert], num_routes, max_rows);
    }
    for (int route = 0; route < count; route++)
        if (ids[route] >= 0) sorted_routes[expert_starts[ids[route]]++] = route;
}

// Memory is reserved by `rows` and `top_k` alone, so no call allocates after a larger one.
void Engine::experts(const float* x, int rows, const int32_t* ids, const float* weights, int top_k, Experts experts,
                     float* out) {
    const Matrix& up = experts.up;
    const Matrix& down = experts.down;
    const Matrix& gate = experts.gate ? *experts.gate : up;
    const size_t max_routes = size_t(rows) * top_k;
    const size_t inner_bytes = down.prepared_bytes();
    group_by_expert(ids, max_routes, experts.num_experts, std::min(max_tile_rows(up), max_tile_rows(down)));
    forget_inputs();
    const uint8_t* gate_input = prepare_input(x, rows, gate);
    const uint8_t* up_input = prepare_input(x, rows, up);
    uint8_t* activated = prepared_inner.reserve(max_routes * inner_bytes);
    float* route_outputs = floats.reserve(std::min(max_routes, SPLIT_MAX_ROUTES) * down.out_features);

    // If the down matrix has too few columns to give each thread several wide chunks, its pass is split by experts.
    const size_t num_tiles = row_tiles.size();
    const size_t num_routes = sorted_routes.size();
    const int min_columns = num_routes > num_tiles ? MIN_COLUMNS : MIN_COLUMNS_ONE_ROW;
    const int unsplit_step = columns_per_chunk(down.out_features, min_columns);
    const bool split =
        unsplit_step < TILE_COLUMNS && num_tiles >= SPLIT_MIN_ROW_TILES && num_routes <= SPLIT_MAX_ROUTES;
    const int down_step = split ? columns_per_chunk(down.out_features * num_tiles, MIN_COLUMNS) : unsplit_step;
    const ChunkGrid up_grid(gate, row_tiles, columns_per_chunk(up.out_features * num_tiles, MIN_COLUMNS));
    const ChunkGrid down_grid(down, row_tiles, down_step);
    const int down_chunks = split ? down_grid.num_chunks : down_grid.chunks_per_tile;

    // The first pass computes gate and up, activates them, and prepares the result for the down matrix.
    pool.run(up_grid.num_chunks, [&](int chunk) {
        auto [tile, column, columns] = up_grid[chunk];
        auto input = [&](const uint8_t* first, size_t bytes) {
            return [=, this](int i) { return first + sorted_routes[i] / top_k * bytes; };
        };
        // A thread's last chunk prefetches its first of the down pass, so memory stays busy across the barrier.
        const int thread = pool.owner(up_grid.num_chunks, chunk);
        const bool is_last = chunk + 1 == pool.first_chunk(up_grid.num_chunks, thread + 1);
        const uint8_t* next_weights = is_last ? down_grid.weights(pool.first_chunk(down_chunks, thread) % down_chunks)
                                              : up_grid.weights(chunk + 1);
        OutputTile gates, values;
        if (experts.gate)
            multiply(gate, tile, column, columns, up.row(column, tile.expert), input(gate_input, gate.prepared_bytes()),
                     gates);
        multiply(up, tile, column, columns, next_weights, input(up_input, up.prepared_bytes()), values);
        uint8_t* first = activated + tile.first * inner_bytes + column / 32 * down.format->prepared_bytes;
        // Each of the two is a long chain of instructions. In separate loops, the processor overlaps several rows.
        for (int i = 0; i < tile.count; i++)
            isa.activate(experts.activation, gates.at[i], values.at[i], columns, values.at[i]);
        for (int i = 0; i < tile.count; i++) down.format->prepare(values.at[i], columns, first + i * inner_bytes);
    });

    auto inner_row = [&](int i) { return activated + i * inner_bytes; };
    auto route_output = [&](size_t i, int column) { return route_outputs + i * down.out_features + column; };
    if (split) {
        pool.run(down_grid.num_chunks, [&](int chunk) {
            auto [tile, column, columns] = down_grid[chunk];
            const uint8_t* next_weights = down_grid.weights((chunk + 1) % down_grid.num_chunks);
            OutputTile result;
            multiply(down, tile, column, columns, next_weights, inner_row, result);
            for (int i = 0; i < tile.count; i++)
                std::copy_n(result.at[i], columns, route_output(tile.first + i, column));
        });
    }

    // A chunk takes its columns through every expert, so each sum is made by one thread, in the order of the ids.
    pool.run(down_grid.chunks_per_tile, [&](int chunk) {
        const int column = chunk * down_grid.step;
        const int columns = std::min(down_grid.step, down.out_features - column);
        auto sum = [&](size_t row) { return out + row * down.out_features + column; };
        for (int row = 0; row < rows; row++) std::fill_n(sum(row), columns, 0.f);
        OutputTile result;
        for (const RowTile& tile : row_tiles) {
            const uint8_t* next_weights = &tile == &row_tiles.back() ? down.row(column + columns, row_tiles[0].expert)
                                                                     : down.row(column, (&tile + 1)->expert);
            if (!split) multiply(down, tile, column, columns, next_weights, inner_row, result);
            for (int i = 0; i < tile.count; i++) {
                const int route = sorted_routes[tile.first + i];
                const float* values = split ? route_output(tile.first + i, column) : result.at[i];
                isa.add_scaled(sum(route / top_k), values, weights[route], columns);
            }
        }
    });
}
