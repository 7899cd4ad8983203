"""A snapshot in a temporary file, of an array that only the master can read."""

import math
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich import filesize

from gpucode.compute.tiles import Span
from gpucode.errors import GpucodeError
from gpucode.protocol.accuracy import Norms, measure
from gpucode.sources.base import Held
from gpucode.sources.npy_file import read_rows, room_for

_CHUNK_BYTES = 1 << 23


def chunk_spans(
    shape: tuple[int, ...], dtype: np.dtype, multiple_of: int = 1, size: int = _CHUNK_BYTES
) -> list[Span]:
    """All rows, in parts of about `size` bytes. There is always at least one."""
    rows, row_bytes = shape[0], max(1, shape[1] * dtype.itemsize)
    step = multiple_of * max(1, size // row_bytes // multiple_of)
    return [(start, min(start + step, rows)) for start in range(0, max(1, rows), step)]


class Spooled:
    """The master reads it for the workers.

    Workers need a few rows of many blocks at a time. A compressed array, or a transpose, is far
    too slow to read that way, so it is read once, in `bands` of rows.
    """

    def __init__(
        self, shape: tuple[int, ...], dtype: np.dtype, bands: Iterable[Any], *, transpose: bool
    ) -> None:
        self.shape, self.dtype = shape[::-1] if transpose else shape, dtype
        size = math.prod(shape) * dtype.itemsize
        try:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            if not size:
                return
            os.posix_fallocate(self._file.fileno(), 0, size)
        except OSError as error:
            raise GpucodeError(
                f"the operator's snapshot needs {filesize.decimal(size)} in "
                f"{tempfile.tempdir or 'a temporary file'} ({error.strerror}); "
                f"set TMPDIR to a folder with room"
            ) from None
        done = 0
        for band in bands:
            # Mapped anew each time, so that the pages stop counting as ours.
            mapped = np.memmap(self._file, dtype, "r+", shape=self.shape)
            (mapped.T if transpose else mapped)[done : done + len(band)] = band
            done += len(band)

    @property
    def T(self) -> "Spooled":
        bands = self.chunks(self.dtype, 8 * _CHUNK_BYTES)
        return Spooled(self.shape, self.dtype, bands, transpose=True)

    def pieces(self) -> Iterator[tuple[Span, NDArray]]:
        return zip(chunk_spans(self.shape, self.dtype), self.chunks(self.dtype), strict=True)

    def chunks(self, dtype: np.dtype, size: int = _CHUNK_BYTES) -> Iterator[NDArray]:
        for span in chunk_spans(self.shape, dtype, size=size):
            yield self.read([span], dtype)

    def read(self, spans: Sequence[Span], dtype: np.dtype) -> NDArray:
        rows = room_for(spans, self.shape[1], self.dtype)
        read_rows(self._file.fileno(), 0, spans, rows)
        return rows.astype(dtype, copy=False)


class Streamed(Held):
    def __init__(self, storage: Spooled, dtype: np.dtype) -> None:
        rows, columns = storage.shape
        self.shape, self.dtype = (rows, columns), dtype
        self.nbytes = rows * columns * dtype.itemsize
        self._storage = storage

    def rows(self, start: int, stop: int) -> NDArray:
        return self._storage.read([(start, stop)], self.dtype)

    def take(self, indices: NDArray[np.intp]) -> NDArray:
        return self._storage.read(runs_of(indices), self.dtype)

    def for_sending(self, spans: Sequence[Span]) -> NDArray:
        return self._storage.read(spans, self.dtype)

    @cached_property
    def norms(self) -> Norms:
        parts = map(measure, self._storage.chunks(self.dtype))
        return Norms(*map(np.concatenate, zip(*parts, strict=True)))


def runs_of(indices: NDArray[np.intp]) -> list[Span]:
    """The fewest spans that hold these ascending indices."""
    runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    return [(int(run[0]), int(run[-1]) + 1) for run in runs if run.size]
