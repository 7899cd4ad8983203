"""What can be found out in one pass over a matrix's rows, by whoever has them.

A scan adds each part of the rows into one array, so the parts may come from any workers.
"""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from gpucode.arrays import dtypes
from gpucode.compute.arrays import Matrix, is_sparse
from gpucode.compute.devices import CPU, backend_holding

_ENTRIES_AT_A_TIME = 1 << 20


class Scan(ABC):
    """It travels to the workers. `dtype` is the matrix's."""

    @abstractmethod
    def zeros(self, shape: tuple[int, ...], dtype: np.dtype) -> NDArray:
        """For a matrix of this shape."""

    @abstractmethod
    def add(self, total: NDArray, rows: Matrix, top: int) -> None:
        """These rows begin at `top`. Sparse ones are on the host, and dense ones are current."""

    def add_all(self, total: NDArray, rows: Matrix, top: int) -> None:
        """A few at a time, so that temporary arrays stay small."""
        rows = CPU.adopt(rows) if is_sparse(rows) else rows
        with backend_holding(rows).active(), CPU.active():
            for start, stop in _pieces(rows):
                self.add(total, rows[start:stop], top + start)


@dataclass(frozen=True)
class Scanning:
    """An errand's task. It returns the places that the rows add to, and what they add."""

    scan: Scan
    shape: tuple[int, ...]
    top: int

    def __call__(self, rows: Matrix) -> tuple[NDArray[np.intp], NDArray]:
        total = self.scan.zeros(self.shape, rows.dtype)
        self.scan.add_all(total, rows, self.top)
        places = np.flatnonzero(total.any(axis=tuple(range(1, total.ndim))))
        return places, total[places]


@dataclass(frozen=True)
class Columns:
    """An errand's task: these columns of the rows, or all of them, on the host."""

    wanted: NDArray[np.intp] | None

    def __call__(self, rows: Matrix) -> Matrix:
        if self.wanted is None:
            return CPU.adopt(rows)
        with (home := backend_holding(rows)).sparse_calls():
            return CPU.adopt(rows[:, home.xp.asarray(self.wanted)])


@dataclass(frozen=True)
class Diagonal(Scan):
    offset: int

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype) -> NDArray:
        return np.zeros(len(self.rows_of(shape)), dtype)

    def rows_of(self, shape: tuple[int, ...]) -> range:
        return range(max(0, -self.offset), min(shape[0], shape[1] - self.offset))

    def add(self, total: NDArray, rows: Any, top: int) -> None:
        if own := Diagonal(self.offset + top).rows_of(rows.shape):
            crossed = backend_holding(rows).xp.arange(own.start, own.stop)
            rows = scipy.sparse.csr_array(rows) if is_sparse(rows) else rows
            first = max(0, top + min(0, self.offset))
            total[first : first + len(own)] = CPU.adopt(rows[crossed, crossed + self.offset + top])


@dataclass(frozen=True)
class SquaredNorms(Scan):
    """Of the columns, or of the rows. Integers wrap."""

    of_rows: bool

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype) -> NDArray:
        return np.zeros(shape[0 if self.of_rows else 1], _wide(dtype).type(0).real.dtype)

    def add(self, total: NDArray, rows: Matrix, top: int) -> None:
        rows = _widened(rows)
        squares: Any = _with_values(rows, (_values(rows) * _values(rows).conj()).real)
        sums = CPU.adopt(squares.sum(axis=int(self.of_rows), dtype=total.dtype))
        total[slice(top, top + len(sums)) if self.of_rows else slice(None)] += sums


@dataclass(frozen=True)
class Asymmetry(Scan):
    """For each row: (A - Aᴴ)x for a random x, the same for what is not finite, and its length.

    No entry of x is small, so one wrong entry of A shows in full. Integers are exact, modulo 2⁶⁴.
    """

    seed: int = field(default_factory=lambda: secrets.randbits(64))

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype) -> NDArray:
        return np.zeros((shape[0], 3), _wide(dtype))

    def add(self, total: NDArray, rows: Matrix, top: int) -> None:
        rows, xp = _widened(rows), backend_holding(rows).xp
        values, own = _values(rows), slice(top, top + rows.shape[0])
        if values.dtype.kind == "u":
            self._add_gaps(total[:, 0], rows, own)
            return
        if not (is_finite := xp.isfinite(values)).all():
            kinds = 1.0 if values.dtype.kind == "c" else 1.0 + (values > 0) + 2 * (values < 0)
            self._add_gaps(total[:, 1], _with_values(rows, ~is_finite * kinds), own)
            rows = _with_values(rows, xp.where(is_finite, values, 0))
        rows = _without_real_diagonal(rows, top)
        self._add_gaps(total[:, 0], rows, own)
        sizes: Any = abs(rows)
        sums = CPU.adopt(sizes.sum(axis=1))
        lengths = np.sqrt(CPU.adopt((sizes * sizes).sum(axis=1)))
        # The squares of extreme entries overflow or vanish.
        total[own, 2] = np.where((sums > 1e-140) & (sums < 1e140), lengths, sums)

    def _add_gaps(self, gaps: NDArray, rows: Any, own: slice) -> None:
        columns: Any = slice(None)
        if is_sparse(rows):  # Its cost must not follow the width.
            columns, narrowed = np.unique(rows.indices, return_inverse=True)
            parts = rows.data, narrowed, rows.indptr
            rows = scipy.sparse.csr_array(parts, shape=(rows.shape[0], len(columns)))
        x, y = (self._probe(where, len(gaps), rows) for where in (columns, own))
        gaps[own] += CPU.adopt(rows @ x)
        gaps[columns] -= CPU.adopt(y @ rows).conj()

    def _probe(self, where: Any, length: int, rows: Matrix) -> Any:
        """Entries of x, each a hash of its index, since all of x may be larger than the rows."""
        indices = np.arange(*where.indices(length)) if isinstance(where, slice) else where
        bits = indices.astype(np.uint64) + np.uint64(self.seed)
        for _ in range(3):
            bits *= np.uint64(0x9E3779B97F4A7C15)
            bits ^= bits >> np.uint64(32)
        if rows.dtype.kind == "u":
            return bits | np.uint64(1)
        # From ±1 to ±2, with few enough digits that sums of them are exact.
        steps = (bits >> np.uint64(43)).astype(float) / 2**20 - 1
        return backend_holding(rows).adopt((steps + np.copysign(1, steps)).astype(rows.dtype))


def _pieces(rows: Matrix) -> Iterator[tuple[int, int]]:
    height = rows.shape[0]
    count = min(height, rows.size // _ENTRIES_AT_A_TIME + 1)
    return pairwise(height * piece // max(1, count) for piece in range(count + 1))


def _wide(dtype: np.dtype) -> np.dtype:
    return np.promote_types(dtype, np.float64) if dtype.kind in "fc" else np.dtype(np.uint64)


def _widened(rows: Matrix) -> Matrix:
    """A copy, with duplicates added up."""
    wide = _wide(rows.dtype)
    if not is_sparse(rows):
        return (rows if rows.dtype.kind in "fc" else CPU.adopt(rows)).astype(wide)
    if rows.dtype.kind in "fc":
        return scipy.sparse.csr_array(dtypes.cast(rows, rows.dtype)).astype(wide)
    rows = rows.tocsr(copy=True)
    widened: Any = _with_values(rows, rows.data.astype(wide))
    widened.sum_duplicates()
    return widened


def _without_real_diagonal(rows: Matrix, top: int) -> Matrix:
    """It cancels in A - Aᴴ, and a large one would hide wrong entries. A dense `rows` is changed."""
    if is_sparse(rows):
        row_of_entry = np.arange(top, top + rows.shape[0]).repeat(np.diff(rows.indptr))
        return _with_values(rows, rows.data - rows.data.real * (rows.indices == row_of_entry))
    own = backend_holding(rows).xp.arange(len(rows))
    rows[own, own + top] -= rows[own, own + top].real
    return rows


def _values(rows: Matrix) -> Any:
    return rows.data if is_sparse(rows) else rows


def _with_values(rows: Matrix, values: Any) -> Matrix:
    if not is_sparse(rows):
        return values
    return scipy.sparse.csr_array((values, rows.indices, rows.indptr), shape=rows.shape)
