// The sum of magnitudes and the sum of squares of every row, in double.

template <typename T, int WIDTH>
__global__ void __launch_bounds__(THREADS, 4)
    row_sums(const T* matrix, i64 rows, i64 columns, int lanes, double* sums) {
  const i64 row = (i64(blockIdx.x) * THREADS + threadIdx.x) / lanes;
  const int lane = threadIdx.x & (lanes - 1);
  double magnitudes = 0, squares = 0;
  constexpr int STEPS = LOADS_IN_FLIGHT<T, WIDTH>;
  for (i64 start = lane * WIDTH; row < rows && start < columns; start += STEPS * lanes * WIDTH) {
    Pack<T, WIDTH> packs[STEPS] = {};
#pragma unroll
    for (int step = 0; step < STEPS; ++step)
      if (const i64 column = start + step * lanes * WIDTH; column < columns)
        packs[step] = load_once<T, WIDTH>(matrix + row * columns + column);
#pragma unroll
    for (int i = 0; i < STEPS * WIDTH; ++i) {
      const double value = widen(packs[i / WIDTH].value[i % WIDTH]);
      magnitudes += fabs(value);
      squares += value * value;
    }
  }
  magnitudes = sum_over_lanes(magnitudes, lanes);
  squares = sum_over_lanes(squares, lanes);
  if (lane == 0 && row < rows) {
    sums[row] = magnitudes;
    sums[rows + row] = squares;
  }
}
