"""Terms for a few vectors in one pass over a block: the Numba twins of kernels/terms_*.cu.

A block is cut into chunks by its shape alone, so the bits do not depend on the number of threads.
"""

from collections.abc import Callable
from functools import partial

import numba
import numpy as np
from numpy.typing import NDArray

from gpucode.compute.arrays import Matrix, Sparse, is_sparse, real_dtype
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
        vectors = _read_only(np.ascontiguousarray(vectors))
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
    nothing = _read_only(np.empty((0, 0), dtype))
    add_up(np.zeros(1, np.intp), nothing, True, np.empty((0, 0, 0), sum_dtype))


def _kernel_on(block: Matrix) -> tuple[Callable[..., None], np.dtype]:
    if is_sparse(block):
        return _sparse_kernel_on(block), np.promote_types(block.dtype, np.float64)
    return partial(_dense, _read_only(block.view(real_dtype(block.dtype)))), np.dtype(np.float64)


def _sparse_kernel_on(block: Sparse) -> Callable[..., None]:
    # Unsigned indices spare each access the test for a negative one.
    unsigned = (part.view(f"u{part.itemsize}") for part in (block.indices, block.indptr))
    parts = (np.ascontiguousarray(part) for part in (block.data, *unsigned))
    return partial(_sparse, *map(_read_only, parts))


def _read_only(array: NDArray) -> NDArray:
    """So that Numba compiles one version for writable arrays too."""
    view = array.view()
    view.flags.writeable = False
    return view


@_kernel
def _dense(block: NDArray, bounds: NDArray, vectors: NDArray, is_gram: bool, sums: NDArray) -> None:
    """Four rows at a time, which stay in cache between their two uses."""
    run, zero = np.empty(sums.shape[1:], block.dtype), block.dtype.type(0)
    for chunk in range(len(bounds) - 1):
        for top in range(bounds[chunk], bounds[chunk + 1], _ROWS_IN_A_RUN):
            bottom = min(top + _ROWS_IN_A_RUN, bounds[chunk + 1])
            run[:] = zero
            for row in range(top, bottom, 4):
                # Spare rows repeat the last one, and are not added.
                i, j, k = (
                    min(row + 1, bottom - 1),
                    min(row + 2, bottom - 1),
                    min(row + 3, bottom - 1),
                )
                a, b, c, d = block[row], block[i], block[j], block[k]
                for vector in range(len(vectors)):
                    x, total = vectors[vector], run[vector]
                    p, q, r, s = _dots(a, b, c, d, x) if is_gram else (x[row], x[i], x[j], x[k])
                    if row + 4 <= bottom:
                        for n in range(len(total)):
                            total[n] += p * a[n] + q * b[n] + r * c[n] + s * d[n]
                    else:
                        for spare in range(bottom - row):
                            factor, values = (p, q, r)[spare], block[row + spare]
                            for n in range(len(total)):
                                total[n] += factor * values[n]
            for vector in range(len(vectors)):
                for n in range(run.shape[1]):
                    sums[chunk, vector, n] += run[vector, n]


@numba.njit(inline="always")
def _dots(a: NDArray, b: NDArray, c: NDArray, d: NDArray, x: NDArray) -> tuple:
    zero = x.dtype.type(0)
    totals = zero, zero, zero, zero
    for start in range(0, len(x), _COLUMNS_IN_A_RUN):
        p = q = r = s = zero
        for n in range(np.uintp(start), np.uintp(min(start + _COLUMNS_IN_A_RUN, len(x)))):
            p, q, r, s = p + a[n] * x[n], q + b[n] * x[n], r + c[n] * x[n], s + d[n] * x[n]
        totals = totals[0] + p, totals[1] + q, totals[2] + r, totals[3] + s
    return totals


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
