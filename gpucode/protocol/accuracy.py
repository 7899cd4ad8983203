"""Which decoded entries can be trusted.

Rows are scaled to unit length before mixing, so a decoded entry carries noise of about

    eps × growth × amplification × ‖row of A‖ × ‖column of B‖.

It is trusted if that is a small share of a lower bound on the same entry of |A| @ |B|. Three
bounds are tried, cheapest first:

1. If |row| and |column| make angles α and β with the vector of ones, they make at most α + β
   with each other. This needs only norms, and settles whole blocks of ordinary dense data.
2. The entry's own magnitude.
3. The sum over every 16th term.

Where the rows are not at hand, another takes the place of the third. For any level t,

    |row| · |column| ≥ t ‖row‖₁ − ‖row‖₂ ‖(t − |column|)₊‖₂,

since |column| ≥ t − (t − |column|)₊. It also holds with the norms of any row whose entries are no
larger. For a row with a few dominant entries, it is much tighter once those have been clipped.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from gpucode.compute.arrays import Array, Matrix, is_sparse, real_dtype
from gpucode.compute.backend import Backend
from gpucode.compute.devices import CPU, backend_holding
from gpucode.compute.long_sums import LONGEST_RUN, LONGEST_SPARSE_RUN, LONGEST_STRETCH

_PROMISE = {"d": 1e-10, "f": 2e-3}
_TOLERANCE = {"d": 1e-11, "f": 1e-3}
_INTEGER_TOLERANCE = 0.05
_LARGEST_NORM = {"d": 1e140, "f": 1e16}
"""Products of two norms in range neither overflow nor lose bits to underflow."""
_TYPICAL_BOUND = 0.25
"""Bound 1 on Gaussian data, as a share of the norms' product."""
_SAMPLE_STEP = 16
_LEVELS = 2.0 ** np.arange(1, -5, -1)
"""As multiples of a column's mean magnitude."""


class Norms(NamedTuple):
    """Of each row, in double. A row that is unfit for mixing has NaN for both."""

    length: NDArray[np.float64]
    angle: NDArray[np.float64]

    def scales(self, dtype: np.dtype) -> NDArray:
        """What brings each row to unit length. Zero leaves a row out of the mixes."""
        usable = self.length > 0
        return (usable / np.where(usable, self.length, 1)).astype(real_dtype(dtype))

    def select(self, rows: slice | NDArray[np.intp]) -> "Norms":
        return Norms(self.length[rows], self.angle[rows])


def measure(matrix: Matrix) -> Norms:
    """Complex rows count as real ones of twice the length, for which the bounds still hold."""
    dtype = real_dtype(matrix.dtype)
    terms = matrix.shape[1] * matrix.dtype.itemsize // dtype.itemsize
    with np.errstate(all="ignore"):
        if is_sparse(matrix):
            entries = abs(CPU.adopt(matrix)).astype(np.float64)
            magnitudes, squares = (np.ravel(m.sum(axis=1)) for m in (entries, entries.power(2)))
        else:
            magnitudes, squares = backend_holding(matrix).row_sums(matrix.view(dtype))
        length, largest = np.sqrt(squares), _LARGEST_NORM[dtype.char]
        length[~((length > 1 / largest) & (length < largest)) & (magnitudes != 0)] = np.nan
        cosine = np.where(length == 0, 1, magnitudes / length / math.sqrt(terms))
        return Norms(length, np.arccos(np.minimum(1, cosine)))


class Accuracy(NamedTuple):
    """The noise model of one product."""

    noise: float
    """At amplification 1, as a share of the norms' product."""
    tolerance: float
    integers: bool
    """Entries will be rounded, so what counts is the absolute noise."""

    @classmethod
    @lru_cache(maxsize=64)
    def of(
        cls,
        dtype: np.dtype,
        terms: int,
        width: int,
        blocks: int,
        *,
        sparse_terms: int | None = None,
        integers: bool = False,
    ) -> "Accuracy":
        """`sparse_terms` is the longest sum, where an operand is sparse."""
        dtype = real_dtype(dtype)
        tolerance = _TOLERANCE[dtype.char]
        if sparse_terms is None:
            run = LONGEST_RUN[dtype.char] // (2 if width == 1 else 1)
            in_sequence = min(terms, run) + min(terms, LONGEST_STRETCH[dtype.char]) / 256
        else:
            # The host adds up its runs in double. A GPU's two shorter levels leave one sum in 2¹⁸.
            in_sequence = min(sparse_terms, LONGEST_SPARSE_RUN[dtype.char]) + (sparse_terms >> 18)
        # A run of n terms can drift by n/4, and equal terms come near that. Being the worst case,
        # it needs none of the margin between the tolerance and the promise.
        drift = in_sequence / 4 * tolerance / _PROMISE[dtype.char]
        growth = 2 + max(drift, math.sqrt(in_sequence) / 6) + math.sqrt(min(blocks, 512)) / 3
        return cls(float(np.finfo(dtype).eps) * growth, tolerance, integers)

    @property
    def limit(self) -> float:
        """The amplification above which one more result is cheaper than recomputing entries."""
        return min(100.0, max(20.0, _TYPICAL_BOUND * self.tolerance / self.noise))

    def rows_to_inspect(self, amplification: float, left: Norms, right: Norms) -> NDArray[np.intp]:
        """The rows of a decoded block that its norms alone do not clear."""
        noise = self.noise * amplification
        if self.integers:
            cleared = noise * left.length * right.length.max() <= _INTEGER_TOLERANCE
        else:
            widest = math.acos(min(1.0, noise / self.tolerance))
            cleared = left.angle < widest - right.angle.max()
        return np.flatnonzero(~cleared)

    def doubts(
        self, backend: Backend, values: Array, amplification: NDArray, left: Norms, right: Norms
    ) -> tuple[Array, Array]:
        """Which `values` bounds 1 and 2 do not clear, and the floor that would clear each."""
        xp = backend.xp
        noise = xp.asarray(self.noise * amplification)[:, None]
        norms = xp.asarray(left.length)[:, None] * xp.asarray(right.length)
        floor = noise * norms / self.tolerance
        if self.integers:
            return ~(noise * norms <= _INTEGER_TOLERANCE), floor + xp.inf
        cosine = xp.cos(xp.asarray(left.angle)[:, None] + xp.asarray(right.angle))
        return ~((cosine * norms >= floor) | (abs(values) >= floor)), floor


def sampled_bound(backend: Backend, left: Array, right: Array) -> Array:
    """Bound 3, for every pair of a left and a right row."""
    return backend.multiply(*(abs(backend.adopt(m[:, ::_SAMPLE_STEP])) for m in (left, right)))


def level_bound(lefts: Sequence[Norms], right: NDArray) -> NDArray[np.float64]:
    """The best for every pair of a left and a right row, given some norms for the left rows."""
    magnitudes = _magnitudes(right)
    best = np.zeros((len(lefts[0].length), len(right)))
    masses = [np.cos(left.angle)[:, None] * math.sqrt(magnitudes.shape[1]) for left in lefts]
    with np.errstate(all="ignore"):
        for level in np.outer(_LEVELS, magnitudes.mean(axis=1)):
            shortfall = np.linalg.norm(np.maximum(level[:, None] - magnitudes, 0), axis=1)
            for left, mass in zip(lefts, masses, strict=True):
                best = np.fmax(best, left.length[:, None] * (level * mass - shortfall))
    return best


def measure_clipped(rows: Matrix) -> Norms:
    """Of dense rows, each with no entry above its mean magnitude."""
    magnitudes = _magnitudes(cast(NDArray, CPU.adopt(rows)))
    with np.errstate(all="ignore"):
        return measure(np.minimum(magnitudes, magnitudes.mean(axis=1)[:, None], out=magnitudes))


def _magnitudes(rows: NDArray) -> NDArray[np.float64]:
    return np.abs(np.ascontiguousarray(rows).view(real_dtype(rows.dtype)), dtype=np.float64)
