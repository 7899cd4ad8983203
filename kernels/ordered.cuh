// A worker's subtasks, as one launch that keeps their order and can be stopped.
//
// Thread blocks draw tickets, each a small part of one subtask, from a counter. Whichever finishes
// a subtask's last ticket tells the host through pinned memory. Nothing here ever waits.

constexpr int MAX_SUBTASKS = 32;
constexpr u64 STOPPED = 1ull << 62;

// Zero between launches.
struct Counters {
  u64 next_ticket;
  u64 exited_blocks;
  u64 finished_tickets[MAX_SUBTASKS];
};

// In pinned host memory. Both hold launch numbers, which only grow, so neither needs a reset.
struct Signals {
  volatile i64 stop_through;
  volatile i64 finished_by[MAX_SUBTASKS];
};

// The start of every ordered kernel's argument, which gpucode.compute.ordered packs.
struct Order {
  i64 number;
  Counters* counters;
  Signals* signals;
  i64 tickets_per_subtask;
  i64 subtask_count;
};

// What follows `Order`: the part that changes from one product to the next. Strides count entries.
template <typename T>
struct Operands {
  const T* vectors;
  i64 vector_stride;
  i64 entry_stride;
  const int* indices;  // With `starts`, only if the vectors are the rows of a CSR matrix.
  const int* starts;
  i64 vector_count;
  T* result;  // A column for each vector.
  i64 result_stride;
};

// The argument of the kernels for many vectors. A block has strides, or is a CSR matrix.
template <typename T>
struct WideLaunch {
  Order order;
  Operands<T> operands;
  i64 terms;
  struct {
    const T* values;
    i64 row_stride;
    i64 entry_stride;
    const int* indices;
    const int* starts;
    i64 rows;
    i64 first_result_row;
  } subtasks[MAX_SUBTASKS];
};

// The whole block calls work(subtask, ticket within it) for each ticket that it draws, and
// finish(subtask) if that was the subtask's last, when all of its other tickets' writes are visible.
template <typename Work, typename Finish>
__device__ void run_in_order(const Order& order, Work work, Finish finish) {
  __shared__ u64 drawn;
  Counters& counters = *order.counters;
  const auto draw = [&] {
    u64 ticket = atomicAdd(&counters.next_ticket, 1);
    // Reading the host's flag crosses the bus, so one block does it for all.
    if (blockIdx.x == 0 && order.signals->stop_through >= order.number)
      ticket = atomicOr(&counters.next_ticket, STOPPED) | STOPPED;
    drawn = ticket;
  };

  if (threadIdx.x == 0) draw();
  __syncthreads();
  for (i64 ticket; (ticket = drawn) < order.subtask_count * order.tickets_per_subtask;) {
    const int subtask = ticket / order.tickets_per_subtask;
    work(subtask, ticket - subtask * order.tickets_per_subtask);
    __syncthreads();

    // Two warps, so that the two atomics overlap.
    bool was_last = false;
    if (threadIdx.x == 0) draw();
    if (threadIdx.x == 32) {
      __threadfence();
      was_last = atomicAdd(&counters.finished_tickets[subtask], 1) == order.tickets_per_subtask - 1;
      if (was_last) __threadfence();
    }
    if (!__syncthreads_or(was_last)) continue;

    finish(subtask);
    __syncthreads();
    if (was_last) {
      __threadfence_system();
      order.signals->finished_by[subtask] = order.number;
    }
  }

  if (threadIdx.x == 0) {
    __threadfence();
    if (atomicAdd(&counters.exited_blocks, 1) == gridDim.x - 1) counters = Counters{};
  }
}
