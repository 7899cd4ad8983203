// What the kernels for terms share. Each ticket sums some of a block's rows into a slot of its own.
// The slots are then added along a fixed tree, so the same input always gives the same bits.

constexpr int BRANCHES = 16;

// The argument of both. `Block` has a subtask's own fields.
template <typename T, typename Block>
struct TermsLaunch {
  Order order;
  Operands<T> operands;
  u64* arrivals;  // One for each ticket of the launch, zero at its start. The slots follow them.
  i64 is_gram;    // Otherwise each term is the transpose times a span of the vectors.
  i64 columns;    // In real values: a complex entry is two.
  struct {
    Block block;
    i64 slots;
    i64 first_entry;  // Of the span.
    i64 first_result_row;
  } subtasks[MAX_SUBTASKS];

  __device__ T* slot(int subtask, i64 ticket, i64 size) const {
    const i64 tickets = order.subtask_count * order.tickets_per_subtask;
    T* slots = reinterpret_cast<T*>(arrivals + (tickets + 1) / 2 * 2);
    return slots + (subtask * order.tickets_per_subtask + ticket) * size;
  }
};

// Aᴴt is the conjugate of Aᵀ times the conjugate of t.
template <typename T>
__device__ T negated_if(bool condition, T value) {
  return condition ? multiply_add(value, T(-1), T(0)) : value;
}

// The sum over each group of `lanes` adjacent threads of a warp. All get the same bits.
template <typename T>
__device__ T shared_sum(T value, int lanes) {
  for (int distance = lanes / 2; distance > 0; distance /= 2)
    value = multiply_add(__shfl_sync(~0u, value, threadIdx.x % 32 ^ distance), T(1), value);
  return value;
}

// The whole block adds `count` runs of `size` values, which lie `pitch` apart. `sums` may be the first.
template <typename T>
__device__ void add_up(T* sums, const T* first, int count, i64 pitch, i64 size) {
  for (i64 i = threadIdx.x; i < size; i += THREADS) {
    T values[BRANCHES], sum = 0;
#pragma unroll
    for (int k = 0; k < BRANCHES; ++k) values[k] = k < count ? __ldcg(first + k * pitch + i) : 0;
#pragma unroll
    for (int k = 0; k < BRANCHES; ++k) sum = multiply_add(values[k], T(1), sum);
    sums[i] = sum;
  }
}

// The whole block calls it once it has filled slot `own` of `count`. Whoever comes last to a node
// adds up its branches and climbs on. It returns true at the root, with the sum in the first slot.
template <typename T>
__device__ bool climb(T* slots, i64 size, u64* arrivals, i64 own, i64 count) {
  for (i64 span = 1; span < count; span *= BRANCHES) {
    own -= own % (span * BRANCHES);
    const int branches = min(i64(BRANCHES), (count - own + span - 1) / span);
    if (branches == 1) continue;
    __syncthreads();
    bool is_last = false;
    if (threadIdx.x == 0) {
      __threadfence();
      is_last = atomicAdd(arrivals + own + span, 1) == branches - 1;
      if (is_last) __threadfence();
    }
    if (!__syncthreads_or(is_last)) return false;
    add_up(slots + own * size, slots + own * size, branches, span * size, size);
  }
  __syncthreads();
  return true;
}

// From `sums`, with `pitch` values for each vector, to `count` of the result's from `left` on.
template <int PARTS, typename T, typename Block>
__device__ void write_term(const TermsLaunch<T, Block>& launch, int index, const T* sums, i64 pitch,
                           i64 left, i64 count) {
  const Operands<T>& operands = launch.operands;
  for (i64 vector = 0; vector < operands.vector_count; ++vector)
    for (i64 i = threadIdx.x; i < count; i += THREADS) {
      const i64 row = launch.subtasks[index].first_result_row + (left + i) / PARTS;
      operands.result[(row * operands.result_stride + vector) * PARTS + i % PARTS] =
          negated_if(launch.is_gram && i % PARTS, __ldcg(sums + vector * pitch + i));
    }
}

// A part of the entry that a transposed term multiplies this row by.
template <int PARTS, typename T, typename Block>
__device__ T given_factor(const TermsLaunch<T, Block>& launch, int index, i64 vector, i64 row,
                          int part) {
  const Operands<T>& operands = launch.operands;
  const i64 entry = (launch.subtasks[index].first_entry + row) * operands.entry_stride;
  return __ldg(operands.vectors + (vector * operands.vector_stride + entry) * PARTS + part);
}
