"""cuBLAS on strided blocks. `cupy.matmul` would copy every column slice first."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import cupy
import numpy as np
from cupy.cuda import cublas

from gpucode.compute.arrays import real_dtype
from gpucode.compute.backend import Group
from gpucode.compute.long_sums import LONGEST_RUN, LONGEST_STRETCH, in_halves

_GEMM = {"f": cublas.sgemm, "d": cublas.dgemm, "F": cublas.cgemm, "D": cublas.zgemm}
_BATCHED_GEMM = {
    "f": cublas.sgemmStridedBatched,
    "d": cublas.dgemmStridedBatched,
    "F": cublas.cgemmStridedBatched,
    "D": cublas.zgemmStridedBatched,
}
_ZERO_AND_ONE = {char: np.array([0, 1], char) for char in _GEMM}
_FILLS_THE_GPU = 1 << 18
"""Entries of a result for which each run of terms is worth a call of its own."""
_WORTH_A_CALL = 1 << 33
"""Multiply-adds, which take a fast GPU about as long as the call takes Python."""
_COLUMNS_AT_MEMORY_RATE = 48
"""A product with fewer columns takes as long as one with this many."""


class Stack(Group):
    """Small blocks that follow one another in an array, to be multiplied as one `matrix`."""

    def __init__(self, lefts: Sequence[cupy.ndarray], columns: int) -> None:
        first, count, entries = lefts[0], 1, lefts[0].size
        for above, below in pairwise(lefts):
            if work(entries, columns) >= _WORTH_A_CALL or not _are_adjacent(above, below):
                break
            count, entries = count + 1, entries + below.size
        super().__init__(lefts[:count])
        shape = (self.row_bounds[-1], first.shape[1])
        self.matrix = (
            first if count == 1 else cupy.ndarray(shape, first.dtype, first.data, first.strides)
        )


def work(entries: int, columns: int) -> int:
    """In multiply-adds, or as many as take the same time."""
    return entries * max(columns, _COLUMNS_AT_MEMORY_RATE)


def worth_a_call(entries: int, columns: int) -> int:
    """How many blocks of this size it takes."""
    return -(-_WORTH_A_CALL // max(1, work(entries, columns)))


def calls(left: cupy.ndarray, out: cupy.ndarray) -> int:
    """About how many `multiply` makes."""
    char, terms = real_dtype(out.dtype).char, left.shape[1]
    if out.size < _FILLS_THE_GPU:
        return 3 + 8 * (terms // LONGEST_STRETCH[char])
    return -(-terms // LONGEST_RUN[char])


def _are_adjacent(above: cupy.ndarray, below: cupy.ndarray) -> bool:
    return (
        above.size > 0
        and above.itemsize in above.strides
        and below.strides == above.strides
        and below.data.mem is above.data.mem
        and below.data.ptr == above.data.ptr + len(above) * above.strides[0]
    )


def multiply(handle: int, left: cupy.ndarray, right: cupy.ndarray, out: cupy.ndarray) -> None:
    """Queue `out = left @ right.T`. Each has a contiguous axis, which for `out` is the last.

    cuBLAS may add all terms of an entry in sequence, so long sums are cut into runs.
    """
    in_halves(partial(_multiply_stretch, handle), left, right, out, cupy.empty)


def _multiply_stretch(
    handle: int, left: cupy.ndarray, right: cupy.ndarray, out: cupy.ndarray
) -> None:
    (rows, columns), terms = out.shape, left.shape[1]
    if rows == 0 or columns == 0:
        return
    char, size, run = out.dtype.char, out.itemsize, LONGEST_RUN[real_dtype(out.dtype).char]
    zero = _ZERO_AND_ONE[char].ctypes.data
    one = zero + size
    # cuBLAS is column-major, so it computes out.T = right @ left.T.
    right_operation, right_stride = _as_column_major(right)
    left_operation, left_stride = _as_column_major(left.T)
    common = (handle, right_operation, left_operation, columns, rows)
    right_step, left_step = right.strides[1], left.strides[1]

    done = 0
    if terms >= 2 * run and out.size < _FILLS_THE_GPU:
        runs = cupy.empty((terms // run, rows, columns), out.dtype)
        _BATCHED_GEMM[char](
            *(*common, run, one),
            *(right.data.ptr, right_stride, run * right_step // size),
            *(left.data.ptr, left_stride, run * left_step // size),
            *(zero, runs.data.ptr, columns, out.size, len(runs)),
        )
        runs.sum(axis=0, out=out)
        done = len(runs) * run
    for start in range(done, terms, run):
        _GEMM[char](
            *(*common, min(run, terms - start), one),
            *(right.data.ptr + start * right_step, right_stride),
            *(left.data.ptr + start * left_step, left_stride),
            *(one if start else zero, out.data.ptr, max(columns, out.strides[0] // size)),
        )


def _as_column_major(matrix: cupy.ndarray) -> tuple[int, int]:
    """The operation and leading dimension that make cuBLAS see `matrix`."""
    rows, columns = matrix.shape
    down, across = (stride // matrix.itemsize for stride in matrix.strides)
    if rows == 1 or down == 1:
        return cublas.CUBLAS_OP_N, max(rows, across if columns > 1 else 0)
    return cublas.CUBLAS_OP_T, max(columns, down)
