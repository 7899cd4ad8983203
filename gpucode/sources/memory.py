"""A matrix that the master holds, on the host or on a GPU."""

from collections.abc import Sequence
from functools import cached_property
from typing import cast
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from gpucode.compute.arrays import Array, Matrix, is_borrowed, is_sparse, size_in_bytes
from gpucode.compute.backend import Backend
from gpucode.compute.devices import CPU, backend_holding
from gpucode.compute.tiles import Span, Tiles
from gpucode.protocol.accuracy import Norms, measure
from gpucode.sources.base import Held, span_indices


class InMemory(Held):
    """Dense with a contiguous axis, or compressed sparse, on the host or on a GPU."""

    def __init__(self, matrix: Matrix) -> None:
        self.matrix = matrix
        self.shape, self.dtype, self.nbytes = matrix.shape, matrix.dtype, size_in_bytes(matrix)
        self.sparse = is_sparse(matrix)
        self.is_borrowed = is_borrowed(matrix)
        self.home = backend_holding(matrix)
        self._copies: WeakValueDictionary[Span, Matrix] = WeakValueDictionary()

    def rows(self, start: int, stop: int) -> Matrix:
        if stop - start == self.shape[0]:
            return self.matrix
        if self.sparse:
            return self.for_sending([(start, stop)])
        return self.matrix[start:stop]

    def take(self, indices: NDArray[np.intp]) -> Matrix:
        with self.home.active():
            rows = self.matrix[self.home.xp.asarray(indices)]
            if not self.sparse:
                rows = self.home.xp.ascontiguousarray(rows)
        self.home.synchronize()
        return rows

    def for_sending(self, spans: Sequence[Span]) -> Matrix:
        if len(spans) > 1:
            return self.take(span_indices(spans))
        ((start, stop),) = spans
        if stop - start == self.shape[0] and not self.is_borrowed:
            return self.matrix
        # Workers that need the same block share one copy of it.
        if (rows := self._copies.get((start, stop))) is None:
            with self.home.active():
                rows = self.matrix[start:stop]
                if not is_sparse(rows) and (self.is_borrowed or not rows.flags.forc):
                    rows = rows.copy(order="K")
                elif self.is_borrowed and is_borrowed(rows):
                    rows = rows.copy()
            self.home.synchronize()
            self._copies[start, stop] = rows
        return rows

    @cached_property
    def norms(self) -> Norms:
        return measure(self.row_major)

    def tiles(self, spans: Sequence[Span]) -> Tiles:
        scales, _ = self.scales_and_lengths(self.home)
        return Tiles(cast(Array, self.row_major), spans, row_scale=scales)

    def block_bytes(self, bounds: Sequence[int]) -> NDArray[np.intp]:
        if not is_sparse(self.matrix):
            return super().block_bytes(bounds)
        entries = np.diff(CPU.adopt(self.matrix.indptr)[bounds]).astype(np.intp)
        return entries * (self.dtype.itemsize + 4) + np.diff(bounds) * 4

    def lies_on(self, backend: Backend) -> bool:
        return backend.name == self.home.name

    def bounds(self, blocks: int) -> list[int]:
        if not is_sparse(self.matrix) or blocks == 1:
            return super().bounds(blocks)
        # A row costs about as much as a non-zero.
        work = CPU.adopt(self.matrix.indptr) + np.arange(self.shape[0] + 1)
        return work.searchsorted(np.linspace(0, work[-1], blocks + 1)).tolist()

    @cached_property
    def longest_row(self) -> int:
        if not is_sparse(self.matrix):
            return self.shape[1]
        with self.home.active():
            return int(self.home.xp.diff(self.matrix.tocsr().indptr).max())

    @cached_property
    def row_major(self) -> Matrix:
        """What the kernels read. A transposed matrix is copied only once they need it."""
        if self.sparse:
            return self.matrix
        with self.home.active():
            matrix = self.home.xp.ascontiguousarray(self.matrix)
        self.home.synchronize()
        return matrix
