// Subtasks that each give a tall sparse block's term of Aᵀy or AᴴAx, for a few vectors, in order.
//
// Atomic sums would give other bits each time. So every warp has sums of its own, and adds one row
// to them at a time, whose columns all differ. The row is still in cache from its first product.

constexpr int WARPS = THREADS / 32;

template <typename T>
struct CsrBlock {
  const T* values;
  const int* columns;
  const int* row_starts;
  const int* rows_before;  // As in ordered_csr.cu. It cuts the rows into pieces of equal work.
  i64 pieces;
  i64 pieces_per_warp;
  i64 lanes;  // Threads that share a row's first product.
};

template <typename T, int PARTS>
__global__ void __launch_bounds__(THREADS, 4)
    terms_csr(const __grid_constant__ TermsLaunch<T, CsrBlock<T>> launch) {
  using Entry = Pack<T, PARTS>;
  const Operands<T>& operands = launch.operands;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, width = launch.columns / PARTS;
  const i64 size = operands.vector_count * launch.columns;
  // The warps' sums follow the last subtask's slots.
  T* const warp_sums = launch.slot(launch.order.subtask_count, blockIdx.x * WARPS, size);

  const auto sum_rows = [&](int index, i64 ticket) {
    const CsrBlock<T>& block = launch.subtasks[index].block;
    if (ticket >= launch.subtasks[index].slots) return;
    const Entry* const values = reinterpret_cast<const Entry*>(block.values);
    const i64 piece = (ticket * WARPS + warp) * block.pieces_per_warp;
    const int first_row = block.rows_before[min(piece, block.pieces)];
    const int last_row = block.rows_before[min(piece + block.pieces_per_warp, block.pieces)];
    const int lanes = block.lanes;
    for (i64 i = lane; i < size; i += 32) warp_sums[warp * size + i] = 0;
    __syncwarp();

    for (int top = first_row; top < last_row; top += 32 / lanes) {
      const int row = min(top + lane / lanes, last_row - 1), rows = min(32 / lanes, last_row - top);
      const int begin = __ldg(block.row_starts + row), end = __ldg(block.row_starts + row + 1);
      for (int vector = 0; vector < operands.vector_count; ++vector) {
        Entry factor = {};
        if (launch.is_gram) {
          const Entry* x = reinterpret_cast<const Entry*>(operands.vectors) + vector * width;
#pragma unroll 4
          for (int i = begin + lane % lanes; i < end; i += lanes) {
            const Entry a = values[i], entry = x[__ldg(block.columns + i)];
            accumulate(factor, a.value, entry.value);
          }
        }
#pragma unroll
        for (int part = 0; part < PARTS; ++part)
          factor.value[part] = launch.is_gram
                                   ? negated_if(part, shared_sum(factor.value[part], lanes))
                                   : given_factor<PARTS>(launch, index, vector, row, part);

        Entry* const sums = reinterpret_cast<Entry*>(warp_sums + warp * size) + vector * width;
        for (int owner = 0; owner < rows * lanes; owner += lanes) {
          Entry its_factor;
#pragma unroll
          for (int part = 0; part < PARTS; ++part)
            its_factor.value[part] = __shfl_sync(~0u, factor.value[part], owner);
          const int its_begin = __shfl_sync(~0u, begin, owner);
          const int its_end = __shfl_sync(~0u, end, owner);
          for (int i = its_begin + lane; i < its_end; i += 32) {
            const Entry a = values[i];
            accumulate(sums[__ldg(block.columns + i)], a.value, its_factor.value);
          }
          __syncwarp();
        }
      }
    }

    __syncthreads();
    T* const slots = launch.slot(index, 0, size);
    add_up(slots + ticket * size, warp_sums, WARPS, size, size);
    u64* const arrivals = launch.arrivals + index * launch.order.tickets_per_subtask;
    if (climb(slots, size, arrivals, ticket, launch.subtasks[index].slots))
      write_term<PARTS>(launch, index, slots, launch.columns, 0, launch.columns);
  };
  run_in_order(launch.order, sum_rows, [](int) {});
}
