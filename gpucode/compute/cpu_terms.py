"""Terms for a few vectors in one pass over a block: the Numba twins of kernels/terms_*.cu.

A block is cut into chunks by its shape alone, so the bits do not depend on the number of threads.
"""

from collections.abc import Callable
from functools import partial

import numba
import numpy as np
from numpy.typing import NDArray

from gpucode.compute.arrays import Matrix, Sparse, is_sparse, read_only, real_dtype
from gpucode.compute.blas_threads import share_out, threads_for
from gpucode.compute.long_sums import LONGEST_RUN, LONGEST_SPARSE_RUN
from gpucode.compute.terms import Term

_MOST_CHUNKS, _CHUNK_ENTRIES, _ENTRIES_FOR_A_SUM = 64, 1 << 19, 64
_ROWS_IN_A_RUN = LONGEST_RUN["f"]
_SPARSE_RUN = LONGEST_SPARSE_RUN["d"]
_COLUMNS_IN_A_RUN = 1 << 14
"""Each of the vector unit's lanes adds up only a part of them."""

_kernel = numba.njit(nogil=True, cache=True, fastmath={"contract", "reassoc"})


class FusedTerm:
    """Call it with the right factor and `out`."""

    def __init__(self, term: Term) -> None:
        block, self._span = term.block, term.span
        self._is_paired = not is_sparse(block) and block.dtype.kind == "c"
        self._width = block.shape[1] * (1 + self._is_paired)
        self._add_up, self._sum_dtype = _kernel_on(block)
        most = min(block.size // _CHUNK_ENTRIES, block.size // (_ENTRIES_FOR_A_SUM * self._width))
        chunks = max(1, min(most, _MOST_CHUNKS))
        self._bounds = np.arange(chunks + 1) * block.shape[0] // chunks
        self._entries = block.size

    def __call__(self, right: NDArray, out: NDArray) -> None:
        is_gram, bounds = self._span is None, self._bounds
        vectors = right if self._span is None else right[:, slice(*self._span)]
        if self._is_paired:
            # The real part of a row's product, and then its imaginary part, each as a real one.
            pairs = (
                (vectors.conj(), vectors.conj() * 1j) if is_gram else (vectors.real, vectors.imag)
            )
            vectors = np.ascontiguousarray(np.concatenate(pairs)).view(real_dtype(right.dtype))
        vectors = read_only(np.ascontiguousarray(vectors))
        sums = np.zeros((chunks := len(bounds) - 1, len(vectors), self._width), self._sum_dtype)
        threads = min(chunks, threads_for(self._entries * len(vectors))) if chunks > 1 else 1

        def add_up(thread: int) -> None:
            first, last = chunks * thread // threads, chunks * (thread + 1) // threads
            self._add_up(bounds[first : last + 1], vectors, is_gram, sums[first:last])

        share_out(add_up, range(threads), threads)
        total = sums.sum(axis=0) if chunks > 1 else sums[0]
        if self._is_paired:
            real, imaginary = np.split(total.view(complex), 2)
            total = real.conj() + 1j * imaginary.conj() if is_gram else real + 1j * imaginary
        out[...] = total.T


def compile_for(block: Matrix) -> None:
    add_up, sum_dtype = _kernel_on(block)
    dtype = block.dtype if is_sparse(block) else real_dtype(block.dtype)
    nothing = read_only(np.empty((0, 0), dtype))
    add_up(np.zeros(1, np.intp), nothing, True, np.empty((0, 0, 0), sum_dtype))


def _kernel_on(block: Matrix) -> tuple[Callable[..., None], np.dtype]:
    if is_sparse(block):
        return _sparse_kernel_on(block), np.promote_types(block.dtype, np.float64)
    return partial(_dense, read_only(block.view(real_dtype(block.dtype)))), np.dtype(np.float64)


def _sparse_kernel_on(block: Sparse) -> Callable[..., None]:
    # Unsigned indices spare each access the test for a negative one.
    unsigned = (part.view(f"u{part.itemsize}") for part in (block.indices, block.indptr))
    parts = (np.ascontiguousarray(part) for part in (block.data, *unsigned))
    return partial(_sparse, *map(read_only, parts))


@_kernel
def _dense(block: NDArray, bounds: NDArray, vectors: NDArray, is_gram: bool, sums: NDArray) -> None:
    run, factors = np.empty(sums.shape[1:], block.dtype), np.empty(4, block.dtype)
    for chunk in range(len(bounds) - 1):
        for top in range(bounds[chunk], bounds[chunk + 1], _ROWS_IN_A_RUN):
            run[:] = 0
            bottom = min(top + _ROWS_IN_A_RUN, bounds[chunk + 1])
            _add_rows(block, np.uintp(top), np.uintp(bottom), vectors, is_gram, factors, run)
            for vector in range(len(vectors)):
                for n in range(run.shape[1]):
                    sums[chunk, vector, n] += run[vector, n]


@_kernel
def _add_rows(
    A: NDArray, top: int, bottom: int, X: NDArray, is_gram: bool, factors: NDArray, run: NDArray
) -> None:
    """Four at a time, which stay in cache between their two uses. Views would slow short rows."""
    one, width, zero = np.uintp(1), np.uintp(A.shape[1]), A.dtype.type(0)
    for h in range(top, bottom, np.uintp(4)):
        # Spare rows repeat the last one, and are not added.
        i = min(h + one, bottom - one)
        j = min(i + one, bottom - one)
        k = min(j + one, bottom - one)
        for v in range(np.uintp(len(X))):
            p = q = r = s = zero
            if not is_gram:
                p, q, r, s = X[v, h], X[v, i], X[v, j], X[v, k]
            start = np.uintp(0)
            while is_gram and start < width:
                a = b = c = d = zero
                end = min(start + np.uintp(_COLUMNS_IN_A_RUN), width)
                for n in range(start, end):
                    x = X[v, n]
                    a, b, c, d = a + A[h, n] * x, b + A[i, n] * x, c + A[j, n] * x, d + A[k, n] * x
                p, q, r, s, start = p + a, q + b, r + c, s + d, end
            if j < k:
                for n in range(width):
                    run[v, n] += p * A[h, n] + q * A[i, n] + r * A[j, n] + s * A[k, n]
            else:
                factors[0], factors[1], factors[2] = p, q, r
                for row in range(h, bottom):
                    for n in range(width):
                        run[v, n] += factors[row - h] * A[row, n]


@_kernel
def _sparse(
    values: NDArray,
    columns: NDArray,
    starts: NDArray,
    bounds: NDArray,
    vectors: NDArray,
    is_gram: bool,
    sums: NDArray,
) -> None:
    zero = sums.dtype.type(0)
    for chunk in range(len(bounds) - 1):
        is_one_run = bounds[chunk + 1] - bounds[chunk] <= _SPARSE_RUN
        for top in range(bounds[chunk], bounds[chunk + 1], _SPARSE_RUN):
            run = sums[chunk] if is_one_run else np.zeros(sums.shape[1:], sums.dtype)
            for row in range(top, min(top + _SPARSE_RUN, bounds[chunk + 1])):
                begin, end = np.uintp(starts[row]), np.uintp(starts[row + 1])
                for vector in range(len(vectors)):
                    if not is_gram:
                        factor = zero + vectors[vector, row]
                        for n in range(begin, end):
                            run[vector, columns[n]] += values[n] * factor
                        continue
                    factor, first = zero, begin
                    while first < end:
                        part, last = zero, min(first + np.uintp(_SPARSE_RUN), end)
                        for n in range(first, last):
                            part += values[n] * vectors[vector, columns[n]]
                        factor, first = factor + part, last
                    for n in range(begin, end):
                        run[vector, columns[n]] += np.conj(values[n]) * factor
            if not is_one_run:
                sums[chunk] += run
