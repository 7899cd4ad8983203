"""The host's side of kernels/ordered.cuh: launch subtasks, watch them, stop them."""

import copy
import struct
from collections.abc import Sequence
from typing import NamedTuple

import cupy
import cupyx
import numpy as np

from gpucode.compute import cuda_sources, gpu_kernels
from gpucode.compute.arrays import Matrix, real_dtype, real_parts
from gpucode.compute.backend import LARGEST_GROUP, Batch, Group
from gpucode.compute.cuda_sources import DENSE_VECTORS, THREADS

_CSR_VECTORS = 16
"""With more, neighbouring threads that each take a vector read them faster."""
_LONGEST_DENSE_ROW = 1 << 20
"""One block sums a row, each thread in sequence. A longer one would drift, and idle the GPU."""
_TICKET_BYTES = 1 << 15
_CSR_TICKET_ITEMS = 2048
_BLOCKS_PER_MULTIPROCESSOR = 4
_ORDER_AND_OPERANDS = struct.Struct("11q")


def can_order(left: Matrix, right: Matrix) -> bool:
    if not isinstance(right, cupy.ndarray):
        return False
    if isinstance(left, cupy.ndarray):
        fits = 0 < len(right) <= DENSE_VECTORS and left.shape[1] <= _LONGEST_DENSE_ROW
        return fits and left.flags.c_contiguous
    return 0 < len(right) <= _CSR_VECTORS and _has_tickets(left)


def with_tickets(matrix: Matrix) -> Matrix:
    """The same sparse matrix, with the table that kernels/ordered_csr.cu needs."""
    if matrix.format != "csr" or matrix.indices.dtype != np.int32 or _has_tickets(matrix):
        return matrix
    rows = matrix.shape[0]
    items = rows + matrix.nnz
    row_ends = matrix.indptr[1:] + cupy.arange(1, rows + 1)
    ticket_starts = cupy.arange(0, items + _CSR_TICKET_ITEMS, _CSR_TICKET_ITEMS)
    prepared = copy.copy(matrix)
    prepared.rows_before = cupy.searchsorted(row_ends, ticket_starts, "right").astype(np.int32)
    arrays = (matrix.data, matrix.indices, matrix.indptr, prepared.rows_before)
    prepared.ticket_fields = (*(array.data.ptr for array in arrays), items, rows)
    return prepared


def _has_tickets(matrix: Matrix) -> bool:
    return hasattr(matrix, "ticket_fields")


class OrderedLauncher:
    """Launches share their counters, so they must all go to the stream that is current now."""

    def __init__(self) -> None:
        device = cupy.cuda.Device()
        self.device, self.stream = device.id, cupy.cuda.get_current_stream()
        self.most_blocks = device.attributes["MultiProcessorCount"] * _BLOCKS_PER_MULTIPROCESSOR
        self._counters = cupy.zeros(2 + LARGEST_GROUP, np.uint64)
        signals = cupyx.zeros_pinned(1 + LARGEST_GROUP, np.int64)
        self.addresses = (self._counters.data.ptr, signals.ctypes.data)
        self.signals = memoryview(signals)
        self.launches = 0


class _Plan(NamedTuple):
    """The part of a kernel's argument that follows `Operands`."""

    kernel: tuple[str, str]
    tickets_per_subtask: int
    fields: list[int]
    subtasks: list[tuple[int, ...]]
    scratch: cupy.ndarray | None = None


class OrderedGroup(Group):
    """One launch, worked out beforehand: that takes several times as long as launching does."""

    def __init__(self, launcher: OrderedLauncher, lefts: Sequence[Matrix], vectors: int) -> None:
        super().__init__(lefts)
        self.launcher = launcher
        is_csr = _has_tickets(lefts[0])
        self._takes_strides = is_csr and vectors > 1
        self._plan = plan = (_plan_csr if is_csr else _plan_dense)(self, vectors)
        self._kernel = gpu_kernels.load(*plan.kernel, launcher.device)
        self._grid = (min(plan.tickets_per_subtask * len(lefts), launcher.most_blocks),)

        fields = [*plan.fields, *(field for subtask in plan.subtasks for field in subtask)]
        size = _ORDER_AND_OPERANDS.size + 8 * (
            len(plan.fields) + LARGEST_GROUP * len(plan.subtasks[0])
        )
        self._argument = bytearray(size)
        struct.pack_into(f"{len(fields)}q", self._argument, _ORDER_AND_OPERANDS.size, *fields)
        self._arguments = (np.frombuffer(self._argument, [("fields", np.int64, size // 8)]),)

    def start(self, vectors: cupy.ndarray, out: cupy.ndarray) -> Batch:
        if not (self._takes_strides or (vectors.flags.c_contiguous and vectors.data.ptr % 16 == 0)):
            vectors = vectors.copy()
        launcher, size, (vector_stride, entry_stride) = self.launcher, out.itemsize, vectors.strides
        launcher.launches += 1
        _ORDER_AND_OPERANDS.pack_into(
            self._argument,
            0,
            launcher.launches,
            *launcher.addresses,
            self._plan.tickets_per_subtask,
            len(self.lefts),
            vectors.data.ptr,
            len(vectors),
            vector_stride // size,
            entry_stride // size,
            out.data.ptr,
            out.strides[0] // size,
        )
        self._kernel(self._grid, (THREADS,), self._arguments)
        return _OrderedBatch(self, vectors, out)


def _plan_dense(group: Group, vectors: int) -> _Plan:
    first = group.lefts[0]
    dtype, parts = real_dtype(first.dtype), real_parts(first.dtype)
    columns = first.shape[1] * parts
    alignment = row_bytes = columns * dtype.itemsize
    subtasks: list[tuple[int, ...]] = []
    for left, top in zip(group.lefts, group.row_bounds, strict=False):
        subtasks.append((left.data.ptr, len(left), top))
        alignment |= left.data.ptr

    width = max(parts, cuda_sources.pack_width(dtype, alignment))
    # More vectors make more sums to gather from the lanes, so fewer lanes share a row.
    lanes = cuda_sources.lanes_per_row(columns // width // vectors)
    rows_at_once = THREADS // lanes * cuda_sources.rows_per_thread(parts, vectors)
    rows_per_ticket = rows_at_once * -(-_TICKET_BYTES // (rows_at_once * row_bytes))
    tickets = max(1, -(-max(map(len, group.lefts)) // rows_per_ticket))
    kernel = cuda_sources.dense_kernel(dtype, parts, width, vectors)
    return _Plan(kernel, tickets, [columns, lanes, rows_per_ticket], subtasks)


def _plan_csr(group: Group, vectors: int) -> _Plan:
    lefts, dtype = group.lefts, group.lefts[0].dtype
    subtasks = [
        (*left.ticket_fields, top) for left, top in zip(lefts, group.row_bounds, strict=False)
    ]
    tickets = max(1, *(len(left.rows_before) - 1 for left in lefts))
    carries = cupy.empty(tickets * len(lefts) * vectors, dtype)
    kernel = cuda_sources.csr_kernel(real_dtype(dtype), real_parts(dtype), vectors)
    return _Plan(kernel, tickets, [carries.data.ptr], subtasks, carries)


class _OrderedBatch(Batch):
    def __init__(self, group: OrderedGroup, vectors: cupy.ndarray, out: cupy.ndarray) -> None:
        super().__init__(out, len(group.lefts))
        self._in_use = (group, vectors)
        self._launcher, self._number = group.launcher, group.launcher.launches
        self._finished = 0

    def finished(self) -> int:
        signals, finished = self._launcher.signals, self._finished
        while finished < self.count and signals[1 + finished] >= self._number:
            finished += 1
        self._finished = finished
        return finished

    def cancel(self) -> None:
        signals = self._launcher.signals
        signals[0] = max(signals[0], self._number)

    def is_over(self) -> bool:
        return self._launcher.stream.done
