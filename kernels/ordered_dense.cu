// Subtasks that multiply a dense block by a few vectors, in order. A ticket is a few rows.

// Sizes count real values: a complex entry is two.
template <typename T>
struct DenseLaunch {
  Order order;
  Operands<T> operands;
  i64 columns;
  i64 lanes;  // Threads that share a row.
  i64 rows_per_ticket;
  struct {
    const T* matrix;
    i64 rows;
    i64 first_result_row;
  } subtasks[MAX_SUBTASKS];
};

// A thread multiplies ROWS rows by VECTORS vectors at once, since reading the vectors again for
// every row would take longer than reading the matrix. The vectors must be contiguous.
template <typename T, int PARTS, int WIDTH, int VECTORS, int ROWS>
__global__ void __launch_bounds__(THREADS, VECTORS > 1 ? 2 : 4)
    ordered_dense(const __grid_constant__ DenseLaunch<T> launch) {
  constexpr int STEPS = (LOADS_IN_FLIGHT<T, WIDTH> + ROWS - 1) / ROWS;
  const Operands<T>& operands = launch.operands;
  const int lanes = launch.lanes;
  const int lane = threadIdx.x & (lanes - 1);

  const auto multiply_rows = [&](int index, i64 ticket) {
    const auto& subtask = launch.subtasks[index];
    const i64 begin = ticket * launch.rows_per_ticket;
    const i64 end = min(begin + launch.rows_per_ticket, subtask.rows);
    for (i64 first = begin; first < end; first += THREADS / lanes * ROWS) {
      const i64 top = first + threadIdx.x / lanes * ROWS;
      const i64 columns = top < end ? launch.columns : 0;
      Pack<T, PARTS> sums[ROWS][VECTORS] = {};
      for (i64 start = lane * WIDTH; start < columns; start += STEPS * lanes * WIDTH) {
        // Spare rows and vectors repeat the last one.
        Pack<T, WIDTH> a[STEPS][ROWS] = {}, x[STEPS][VECTORS] = {};
#pragma unroll
        for (int step = 0; step < STEPS; ++step) {
          const i64 column = start + step * lanes * WIDTH;
          if (column >= columns) continue;
#pragma unroll
          for (int r = 0; r < ROWS; ++r) {
            const i64 row = r ? min(top + r, end - 1) : top;
            a[step][r] = load_once<T, WIDTH>(subtask.matrix + row * launch.columns + column);
          }
#pragma unroll
          for (int v = 0; v < VECTORS; ++v) {
            const i64 vector = v ? min(i64(v), operands.vector_count - 1) : 0;
            x[step][v] = load<T, WIDTH>(operands.vectors + vector * launch.columns + column);
          }
        }
#pragma unroll
        for (int i = 0; i < STEPS * ROWS * VECTORS; ++i) {
          const int step = i / (ROWS * VECTORS), r = i / VECTORS % ROWS, v = i % VECTORS;
#pragma unroll
          for (int j = 0; j < WIDTH; j += PARTS)
            accumulate(sums[r][v], a[step][r].value + j, x[step][v].value + j);
        }
      }
#pragma unroll
      for (int i = 0; i < ROWS * VECTORS * PARTS; ++i) {
        const int r = i / (VECTORS * PARTS), v = i / PARTS % VECTORS, part = i % PARTS;
        const T total = sum_over_lanes(sums[r][v].value[part], lanes);
        const i64 entry = (subtask.first_result_row + top + r) * operands.result_stride + v;
        if (lane == 0 && top + r < end && v < operands.vector_count)
          operands.result[entry * PARTS + part] = total;
      }
    }
  };
  run_in_order(launch.order, multiply_rows, [](int) {});
}
