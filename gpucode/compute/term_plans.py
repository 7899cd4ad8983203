"""Which terms the kernels take in one pass, and the tables that tell them about those."""

from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from gpucode.compute import cuda_sources
from gpucode.compute.arrays import Matrix, is_sparse, real_dtype, real_parts
from gpucode.compute.backend import Group
from gpucode.compute.cuda_sources import DENSE_VECTORS, THREADS, term_row_bytes
from gpucode.compute.ordered_plans import CSR_TICKET_ITEMS, Plan, Planner
from gpucode.compute.terms import Term

_TICKET_BYTES, _LEAST_ROWS_FOR_A_SUM = 1 << 18, 128
_WIDEST_SPARSE, _LEAST_ENTRIES_IN_A_COLUMN = 1 << 13, 64
"""Every warp has sums as wide as the block, and a wider one would leave work for few warps."""
_ITEMS_FOR_A_SUM, _ENTRIES_FOR_A_LANE = 4, 8
_WARPS = THREADS // 32


def is_tall(block: Matrix) -> bool:
    """Whether a sparse block's terms need no transposed copy."""
    width = block.shape[1]
    is_filled = block.size >= _LEAST_ENTRIES_IN_A_COLUMN * width
    return hasattr(block, "rows_before") and 0 < width <= _WIDEST_SPARSE and is_filled


def planner_for(term: Term, right: Matrix) -> Planner | None:
    """None where it takes ordinary products."""
    block, vectors = term.block, right.shape[0]
    if is_sparse(right) or not 0 < vectors <= DENSE_VECTORS:
        return None
    if is_sparse(block):
        return _plan_csr if is_tall(block) else None
    widest = THREADS * term_row_bytes(vectors)[-1] // block.itemsize
    fits = term.span is not None or block.shape[1] <= widest
    return _plan_dense if fits and block.shape[1] and block.flags.c_contiguous else None


def _terms(group: Group) -> Iterator[tuple[Any, tuple[int, int]]]:
    """Each block, with the last two fields of its subtask."""
    for term, top in zip(cast(list[Term], group.lefts), group.row_bounds, strict=False):
        yield term.block, (term.span[0] if term.span else 0, top)


def _plan_dense(group: Group, vectors: int) -> Plan:
    first = cast(Term, group.lefts[0])
    dtype, parts = real_dtype(first.dtype), real_parts(first.dtype)
    row_bytes = first.shape[0] * first.dtype.itemsize
    alignment = np.bitwise_or.reduce([row_bytes, *(block.data.ptr for block, _ in _terms(group))])
    width = max(parts, cuda_sources.pack_width(dtype, int(alignment)))
    least, most = term_row_bytes(vectors)[0], term_row_bytes(vectors)[-1]
    thread_bytes = least if first.span or row_bytes <= THREADS * least else most
    lanes = min(THREADS, 1 << ((row_bytes - 1) // thread_bytes).bit_length())
    panel_bytes = min(row_bytes, lanes * thread_bytes)
    height = max(_LEAST_ROWS_FOR_A_SUM, 1 << (_TICKET_BYTES // panel_bytes - 1).bit_length())
    subtasks: list[tuple[int, ...]] = [
        (block.data.ptr, len(block), height, lanes, max(1, -(-len(block) // height)), *place)
        for block, place in _terms(group)
    ]
    kernel = cuda_sources.dense_terms_kernel(dtype, parts, width, vectors, thread_bytes)
    return _plan(first, kernel, subtasks, -(-row_bytes // panel_bytes), vectors * panel_bytes)


def _plan_csr(group: Group, vectors: int) -> Plan:
    first = cast(Term, group.lefts[0])
    pieces_per_warp = -(-_ITEMS_FOR_A_SUM * first.shape[0] // CSR_TICKET_ITEMS)
    subtasks: list[tuple[int, ...]] = []
    for block, place in _terms(group):
        arrays = (block.data, block.indices, block.indptr, block.rows_before)
        pieces, row_length = len(block.rows_before) - 1, block.nnz // block.shape[0]
        lanes = min(32, 1 << (row_length // (2 * _ENTRIES_FOR_A_LANE)).bit_length())
        slots = -(-pieces // (_WARPS * pieces_per_warp))
        addresses = (array.data.ptr for array in arrays)
        subtasks.append((*addresses, pieces, pieces_per_warp, lanes, slots, *place))
    kernel = cuda_sources.csr_terms_kernel(real_dtype(first.dtype), real_parts(first.dtype))
    slot_bytes = vectors * first.shape[0] * first.dtype.itemsize
    plan = _plan(first, kernel, subtasks, 1, slot_bytes)
    return plan._replace(bytes_per_thread_block=_WARPS * slot_bytes)


def _plan(
    first: Term,
    kernel: tuple[str, str],
    subtasks: list[tuple[int, ...]],
    panels: int,
    slot_bytes: int,
) -> Plan:
    """As `TermsLaunch` in kernels/terms.cuh."""
    tickets = panels * max(slots for *_, slots, _, _ in subtasks)
    is_gram, in_all = first.span is None, tickets * len(subtasks)
    fields = [is_gram, first.shape[0] * real_parts(first.dtype)]
    counters = 16 * -(-in_all // 2)
    return Plan(
        kernel, tickets, fields, subtasks, not is_gram, counters + in_all * slot_bytes, counters
    )
