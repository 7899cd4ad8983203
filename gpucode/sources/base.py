"""Where the master gets an operand's rows from, for shipping, scaling and recomputing."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import cast

import numpy as np
from numpy.typing import NDArray

from gpucode.compute.arrays import Array, Matrix
from gpucode.compute.backend import Backend
from gpucode.compute.devices import CPU
from gpucode.compute.tiles import Span, Tiles
from gpucode.protocol.accuracy import Norms
from gpucode.protocol.messages import Parcel


class Source(ABC):
    """A matrix in the dtype that the workers compute in."""

    shape: tuple[int, int]
    dtype: np.dtype
    nbytes: int
    sparse = False
    is_borrowed = False
    """Whether the caller can take the memory of its `rows` away. Never so for `for_sending`."""
    is_remote = False
    """Whether the workers read its rows themselves."""
    home: Backend = CPU

    @abstractmethod
    def rows(self, start: int, stop: int) -> Matrix: ...

    @abstractmethod
    def for_sending(self, spans: Sequence[Span]) -> Parcel:
        """These rows stacked, in the form that travels best to a worker."""

    @property
    @abstractmethod
    def norms(self) -> Norms: ...

    def tiles(self, spans: Sequence[Span]) -> Tiles:
        """Dense rows with their scales, as the input of a mix on `home`."""
        stacked = cast(Array, self.for_sending(spans))
        return Tiles(stacked, stacked_spans(spans), row_scale=self.scales[span_indices(spans)])

    def block_bytes(self, bounds: Sequence[int]) -> NDArray[np.intp]:
        return np.diff(bounds) * (self.nbytes // max(1, self.shape[0]))

    @property
    def rounding(self) -> float:
        """By how much of a row's length its readers differ."""
        return 0.0

    def lies_on(self, backend: Backend) -> bool:
        return False

    def bounds(self, blocks: int) -> list[int]:
        """Where to cut for blocks of equal work."""
        rows = self.shape[0]
        # Aligned cuts let the kernels use wide loads on the product's columns.
        step = 4 if rows >= 256 * blocks else 1
        return [rows * block // blocks // step * step for block in range(blocks)] + [rows]

    @property
    def longest_row(self) -> int:
        """In stored entries."""
        return self.shape[1]

    @cached_property
    def worst_norms(self) -> Norms:
        """Of one row that is at least as hard to decode as any."""
        return Norms(*(values.max(keepdims=True) for values in self.norms))

    @cached_property
    def scales(self) -> NDArray:
        return self.norms.scales(self.dtype)

    def scales_and_lengths(self, backend: Backend) -> tuple[Array, Array]:
        """Of each row, on this device."""
        if backend.name not in self._norms_on:
            lengths = self.norms.length.astype(self.scales.dtype)
            self._norms_on[backend.name] = backend.adopt(self.scales), backend.adopt(lengths)
        return self._norms_on[backend.name]

    @cached_property
    def _norms_on(self) -> dict[str, tuple[Array, Array]]:
        return {}

    def _forget_derived_norms(self) -> None:
        for name in ("worst_norms", "scales", "_norms_on"):
            vars(self).pop(name, None)


class Held(Source):
    """One that the master has, in memory or in a file."""

    @abstractmethod
    def take(self, indices: NDArray[np.intp]) -> Matrix:
        """The rows at these ascending indices."""


def stacked_spans(spans: Sequence[Span]) -> list[Span]:
    """Where each one lies once their rows are stacked."""
    return list(pairwise(accumulate((stop - start for start, stop in spans), initial=0)))


def span_indices(spans: Sequence[Span]) -> NDArray[np.intp]:
    return np.concatenate([np.arange(start, stop) for start, stop in spans])
