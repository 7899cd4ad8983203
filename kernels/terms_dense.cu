// Subtasks that each give a dense block's term of Aᵀy or AᴴAx, for a few vectors, in order.
//
// A thread keeps the same columns throughout, with their sums in registers. Its part of a row stays
// in registers too between the two products, so the matrix is read once. A transposed term may be
// wider than that allows, and is then cut into panels of columns.

template <typename T>
struct DenseBlock {
  const T* matrix;
  i64 rows;
  i64 rows_per_ticket;
  i64 lanes;  // Threads that share a row.
};

// Gives each thread the sums of these values over its `lanes`. The whole block must call it.
template <typename T, int COUNT>
__device__ void share_sums(T (&values)[COUNT], int lanes, int turn) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) values[i] = shared_sum(values[i], min(lanes, 32));
  if (lanes <= 32) return;

  // Two copies take turns, so that one barrier is enough.
  __shared__ T warp_sums[2][THREADS / 32][COUNT];
  const int warp = threadIdx.x / 32, warps = lanes / 32;
  if (threadIdx.x % 32 == 0) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) warp_sums[turn][warp][i] = values[i];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < COUNT; ++i) values[i] = 0;
  for (int other = warp & -warps; other < (warp & -warps) + warps; ++other)
#pragma unroll
    for (int i = 0; i < COUNT; ++i)
      values[i] = multiply_add(warp_sums[turn][other][i], T(1), values[i]);
}

// The first `lanes` threads get the sums over all threads that have the same columns.
template <typename T, int WIDTH>
__device__ Pack<T, WIDTH> sum_over_teams(Pack<T, WIDTH> pack, int lanes) {
  __shared__ Pack<T, WIDTH> packs[THREADS];
  if (lanes == THREADS) return pack;
  for (int distance = 16; distance >= lanes; distance /= 2)
#pragma unroll
    for (int j = 0; j < WIDTH; ++j)
      pack.value[j] =
          multiply_add(__shfl_down_sync(~0u, pack.value[j], distance), T(1), pack.value[j]);
  __syncthreads();
  packs[threadIdx.x] = pack;
  __syncthreads();
  if (threadIdx.x < lanes)
    for (int other = max(lanes, 32); other < THREADS; other += max(lanes, 32))
      add(pack, packs[other + threadIdx.x]);
  return pack;
}

// A thread has BYTES of each row. The vectors of AᴴAx must be contiguous.
template <typename T, int PARTS, int WIDTH, int VECTORS, int BYTES>
__global__ void __launch_bounds__(THREADS, VECTORS * BYTES > 128 ? 1 : 2)
    terms_dense(const __grid_constant__ TermsLaunch<T, DenseBlock<T>> launch) {
  constexpr int PACKS = BYTES / sizeof(T) / WIDTH, ROWS = BYTES < 128 ? 128 / BYTES : 1;
  const Operands<T>& operands = launch.operands;
  const auto held_vector = [&](int v) { return v ? min(i64(v), operands.vector_count - 1) : 0; };

  const auto sum_rows = [&](int index, i64 ticket) {
    const DenseBlock<T>& block = launch.subtasks[index].block;
    const int lanes = block.lanes, lane = threadIdx.x & (lanes - 1), step = lanes * WIDTH;
    const i64 slots = launch.subtasks[index].slots, own = ticket % slots;
    const i64 left = ticket / slots * PACKS * step;
    if (left >= launch.columns) return;
    const int pitch = min(i64(PACKS * step), launch.columns);
    const int count = min(i64(pitch), launch.columns - left), room = count - lane * WIDTH;
    const i64 begin = own * block.rows_per_ticket;
    const i64 end = min(begin + block.rows_per_ticket, block.rows);

    Pack<T, PARTS> sums[VECTORS][PACKS * WIDTH / PARTS] = {};
    int turn = 0;
    for (i64 first = begin; first < end; first += THREADS / lanes * ROWS, turn ^= 1) {
      const i64 top = first + threadIdx.x / lanes * ROWS;
      Pack<T, WIDTH> a[ROWS][PACKS] = {};
#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
        const T* row = block.matrix + (top + r) * launch.columns + left + lane * WIDTH;
#pragma unroll
        for (int p = 0; p < PACKS; ++p)
          if (top + r < end && p * step < room) a[r][p] = load_once<T, WIDTH>(row + p * step);
      }

      T factors[ROWS * VECTORS * PARTS];
      if (launch.is_gram) {
        Pack<T, PARTS> dots[ROWS * VECTORS] = {};
#pragma unroll
        for (int v = 0; v < VECTORS; ++v) {
          const T* vector = operands.vectors + held_vector(v) * launch.columns + lane * WIDTH;
#pragma unroll
          for (int p = 0; p < PACKS; ++p) {
            Pack<T, WIDTH> x = {};
            if (p * step < room) x = load<T, WIDTH>(vector + p * step);
#pragma unroll
            for (int i = 0; i < ROWS * WIDTH; i += PARTS)
              accumulate(dots[i / WIDTH * VECTORS + v], a[i / WIDTH][p].value + i % WIDTH,
                         x.value + i % WIDTH);
          }
        }
#pragma unroll
        for (int i = 0; i < ROWS * VECTORS * PARTS; ++i)
          factors[i] = negated_if(i % PARTS, dots[i / PARTS].value[i % PARTS]);
        share_sums(factors, lanes, turn);
      } else {
#pragma unroll
        for (int i = 0; i < ROWS * VECTORS * PARTS; ++i) {
          const i64 row = min(top + i / (VECTORS * PARTS), end - 1);
          const i64 vector = held_vector(i / PARTS % VECTORS);
          factors[i] = given_factor<PARTS>(launch, index, vector, row, i % PARTS);
        }
      }

#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
        if (top + r >= end) continue;
#pragma unroll
        for (int v = 0; v < VECTORS; ++v)
#pragma unroll
          for (int i = 0; i < PACKS * WIDTH; i += PARTS)
            accumulate(sums[v][i / PARTS], a[r][i / WIDTH].value + i % WIDTH,
                       factors + (r * VECTORS + v) * PARTS);
      }
    }

    const i64 size = operands.vector_count * pitch;
    T* const slot = launch.slot(index, ticket, size);
#pragma unroll
    for (int i = 0; i < VECTORS * PACKS; ++i) {
      const int v = i / PACKS, p = i % PACKS;
      if (v >= operands.vector_count || p * step >= pitch) continue;
      Pack<T, WIDTH> pack;
#pragma unroll
      for (int j = 0; j < WIDTH; ++j)
        pack.value[j] = sums[v][(p * WIDTH + j) / PARTS].value[j % PARTS];
      pack = sum_over_teams(pack, lanes);
      if (const int column = p * step + lane * WIDTH; threadIdx.x < lanes && column < pitch)
        *reinterpret_cast<Pack<T, WIDTH>*>(slot + v * pitch + column) = pack;
    }
    u64* const arrivals = launch.arrivals + index * launch.order.tickets_per_subtask + ticket - own;
    if (climb(slot - own * size, size, arrivals, own, slots))
      write_term<PARTS>(launch, index, slot - own * size, pitch, left, count);
  };
  run_in_order(launch.order, sum_rows, [](int) {});
}
