"""Which ordered kernel takes a worker's blocks, and the table that tells it about them."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import cupy
import numpy as np

from gpucode.compute import cublas, cuda_sources
from gpucode.compute.arrays import Matrix, Sparse, is_sparse, real_dtype, real_parts
from gpucode.compute.backend import Group
from gpucode.compute.cuda_sources import DENSE_VECTORS, THREADS
from gpucode.errors import GpucodeError

_CSR_VECTORS = 16
"""With more, neighbouring threads that each take a vector read them faster."""
_LONGEST_DENSE_ROW = 1 << 20
"""One block sums a row, each thread in sequence. A longer one would drift, and idle the GPU."""
_LONGEST_LONE_TILE = 1 << 15
_MOST_WORK_IN_TILES = 1 << 31
"""Multiply-adds in a subtask. For more, cuBLAS's speed is worth a call for each."""
_LARGEST_INDEX = 2**31 - 1
_TICKET_BYTES = 1 << 15
# As in the kernels.
CSR_TICKET_ITEMS, _GATHER_TICKET_ENTRIES, _TILE = 2048, 4 * THREADS, 32


class Plan(NamedTuple):
    """The part of a kernel's argument that follows `Operands`."""

    kernel: tuple[str, str]
    tickets_per_subtask: int
    fields: list[int]
    subtasks: list[tuple[int, ...]]
    takes_strides: bool = True
    """Otherwise the vectors must be contiguous and aligned."""
    scratch_bytes: int = 0
    """If not zero, each launch gets so much memory, whose address comes before the `fields`."""
    zeroed_bytes: int = 0
    """At the start of that memory."""
    bytes_per_thread_block: int = 0
    """To add to its end."""


Planner: TypeAlias = Callable[[Group, int], Plan]
"""Of a group, for so many vectors."""


def planner_for(left: Matrix, right: Matrix) -> Planner | None:
    """None where a library call is the better choice."""
    vectors = right.shape[0]
    if not vectors or (is_sparse(left) and is_sparse(right)):
        return None
    if is_sparse(left):
        return _plan_csr if vectors <= _CSR_VECTORS else _plan_gather
    if is_sparse(right):
        return _plan_gather
    fits = vectors <= DENSE_VECTORS and left.shape[1] <= _LONGEST_DENSE_ROW
    return _plan_dense if fits and left.flags.c_contiguous else None


def suits_tiles(left: cupy.ndarray, vectors: int) -> bool:
    rows, terms = left.shape
    if not vectors or cublas.work(left.size, vectors) >= _MOST_WORK_IN_TILES:
        return False
    # One block sums a tile, so a few long ones would leave most of the GPU idle.
    return terms <= (_LONGEST_DENSE_ROW if _tiles(rows, vectors) >= 8 else _LONGEST_LONE_TILE)


def _tiles(rows: int, vectors: int) -> int:
    return -(-rows // _TILE) * -(-vectors // _TILE)


def with_narrow_indices(matrix: Sparse) -> Sparse:
    """The same compressed sparse matrix, with the 32-bit indices that the kernels take."""
    if matrix.indices.dtype == matrix.indptr.dtype == np.int32:
        return matrix
    if max(matrix.nnz, *matrix.shape) > _LARGEST_INDEX:
        raise GpucodeError(
            f"a sparse block on a GPU may have {_LARGEST_INDEX:,} rows, columns and non-zeros, but "
            f'this one has shape {matrix.shape} and {matrix.nnz:,} non-zeros; use device="cpu"'
        )
    narrowed = copy.copy(matrix)
    narrowed.indices, narrowed.indptr = (
        part.astype(np.int32) for part in (matrix.indices, matrix.indptr)
    )
    return narrowed


def with_tickets(matrix: Sparse) -> Sparse:
    """The same sparse matrix, with the table that kernels/ordered_csr.cu needs."""
    if matrix.format != "csr" or hasattr(matrix, "rows_before"):
        return matrix
    prepared: Any = copy.copy(with_narrow_indices(matrix))
    rows = matrix.shape[0]
    row_ends = prepared.indptr[1:] + cupy.arange(1, rows + 1)
    ticket_starts = cupy.arange(0, rows + matrix.nnz + CSR_TICKET_ITEMS, CSR_TICKET_ITEMS)
    prepared.rows_before = cupy.searchsorted(row_ends, ticket_starts, "right").astype(np.int32)
    return prepared


def layout(matrix: Matrix) -> tuple[int, int, int, int, int]:
    """The values' address, two strides in entries, and the addresses of a CSR matrix's indices."""
    if isinstance(matrix, cupy.ndarray):
        (down, across), size = matrix.strides, matrix.itemsize
        return matrix.data.ptr, down // size, across // size, 0, 0
    csr: Any = matrix
    return csr.data.data.ptr, 0, 0, csr.indices.data.ptr, csr.indptr.data.ptr


def _blocks(group: Group) -> Iterator[tuple[Any, int]]:
    """CuPy matrices of the kind that the planner takes, each with its first row in the result."""
    return zip(group.lefts, group.row_bounds, strict=False)


def _entry_type(group: Group) -> tuple[np.dtype, int]:
    return real_dtype(group.lefts[0].dtype), real_parts(group.lefts[0].dtype)


def _tallest(group: Group) -> int:
    return max(1, *(left.shape[0] for left in group.lefts))


def _plan_dense(group: Group, vectors: int) -> Plan:
    dtype, parts = _entry_type(group)
    columns = group.lefts[0].shape[1] * parts
    alignment = row_bytes = columns * dtype.itemsize
    subtasks: list[tuple[int, ...]] = []
    for left, top in _blocks(group):
        subtasks.append((left.data.ptr, len(left), top))
        alignment |= left.data.ptr

    width = max(parts, cuda_sources.pack_width(dtype, alignment))
    # More vectors make more sums to gather from the lanes, so fewer lanes share a row.
    lanes = cuda_sources.lanes_per_row(columns // width // vectors)
    rows_at_once = THREADS // lanes * cuda_sources.rows_per_thread(parts, vectors)
    rows_per_ticket = rows_at_once * -(-_TICKET_BYTES // (rows_at_once * row_bytes))
    tickets = -(-_tallest(group) // rows_per_ticket)
    kernel = cuda_sources.dense_kernel(dtype, parts, width, vectors)
    return Plan(kernel, tickets, [columns, lanes, rows_per_ticket], subtasks, takes_strides=False)


def _plan_csr(group: Group, vectors: int) -> Plan:
    subtasks: list[tuple[int, ...]] = []
    for left, top in _blocks(group):
        arrays, rows = (left.data, left.indices, left.indptr, left.rows_before), left.shape[0]
        subtasks.append((*(array.data.ptr for array in arrays), rows + left.nnz, rows, top))
    tickets = max(1, *(len(left.rows_before) - 1 for left, _ in _blocks(group)))
    carry_bytes = tickets * len(subtasks) * vectors * group.lefts[0].dtype.itemsize
    kernel = cuda_sources.csr_kernel(*_entry_type(group), vectors)
    return Plan(kernel, tickets, [], subtasks, vectors > 1, carry_bytes)


def _plan_gather(group: Group, vectors: int) -> Plan:
    kernel = cuda_sources.gather_kernel(*_entry_type(group), is_sparse(group.lefts[0]))
    return _plan_wide(group, kernel, -(-_tallest(group) * vectors // _GATHER_TICKET_ENTRIES))


def plan_tiles(group: Group, vectors: int) -> Plan:
    kernel = cuda_sources.tiles_kernel(*_entry_type(group))
    return _plan_wide(group, kernel, _tiles(_tallest(group), vectors))


def _plan_wide(group: Group, kernel: tuple[str, str], tickets: int) -> Plan:
    subtasks: list[tuple[int, ...]] = [
        (*layout(left), left.shape[0], top) for left, top in _blocks(group)
    ]
    return Plan(kernel, tickets, [group.lefts[0].shape[1]], subtasks)
