"""A matrix whose rows the workers read, as the master knows it: by its sizes and a few vectors."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from gpucode.compute.arrays import Matrix
from gpucode.compute.devices import CPU
from gpucode.compute.tiles import Span
from gpucode.protocol.accuracy import Norms
from gpucode.protocol.messages import Attach, Sighting, Unread, new_number
from gpucode.sources.base import Source
from gpucode.sources.ledger import Ledger
from gpucode.sources.origin import Origin
from gpucode.sources.reader import PIECE_BYTES, Reader

_INDEX_BYTES = 4


class RemoteMatrix:
    """`entries` are those stored in all, as far as is known."""

    def __init__(
        self, origin: Origin, dtype: np.dtype | None, is_sparse: bool | None, entries: int
    ) -> None:
        self.origin, self.shape, self.entries = origin, origin.shape, entries
        self.dtype: np.dtype = np.dtype(float) if dtype is None else dtype
        self.is_sparse = bool(is_sparse)
        self.ledger = Ledger(origin)
        row_bytes = max(1, entries * self.dtype.itemsize // origin.shape[0])
        self.reader = Reader(origin, dtype, is_sparse, max(1, PIECE_BYTES // row_bytes))

    def pieces(self) -> Iterator[tuple[Span, Matrix]]:
        """Read here, for the few products that workers cannot compute."""
        for span in self.reader.pieces((0, self.shape[0])):
            rows, sighting = self.reader.read(span)
            self.ledger.note(sighting)
            yield span, CPU.adopt(rows)
        self.reader.close()


class Remote(Source):
    """Its norms fill in as workers report them, which is before they use those rows."""

    is_remote = True

    def __init__(self, matrix: RemoteMatrix, dtype: np.dtype | None) -> None:
        self.shape, self.sparse, self.ledger = matrix.shape, matrix.is_sparse, matrix.ledger
        self.dtype = matrix.dtype if dtype is None else dtype
        self.attach = Attach(new_number(), replace(matrix.reader, working=dtype))
        self.latest: Sighting | None = None
        self.errand_seconds: dict[Hashable, float] = {}
        """What the latest errand of each kind took, from the order to the result."""
        rows = self.shape[0]
        self.nbytes = matrix.entries * self.dtype.itemsize
        if self.sparse:
            self.nbytes += (matrix.entries + rows) * _INDEX_BYTES
        self._entries_above = matrix.origin.entries_above
        self._norms = Norms(np.zeros(rows), np.zeros(rows))  # Unused pages take no memory.
        self._measured: set[Span] = set()
        self._nbytes: dict[Span, int] = {}
        self.rows_repaired: Counter[Span] = Counter()
        self.clipped_spans: set[Span] = set()
        self.clipped_norms = Norms(np.zeros(rows), np.zeros(rows))
        """Zero outside those spans."""

    def note(self, sighting: Sighting) -> None:
        self.ledger.note(sighting)
        self.latest = sighting._replace(norms=None, leeway=None)
        if isinstance(rows := sighting.rows, slice):
            self._nbytes[span := (rows.start, rows.stop)] = sighting.nbytes
            if sighting.norms and span not in self._measured:
                self._measured.add(span)
                self._norms.length[rows], self._norms.angle[rows] = sighting.norms
                self._forget_derived_norms()

    def note_clipped(self, span: Span, norms: Norms) -> None:
        self.clipped_spans.add(span)
        self.clipped_norms.length[slice(*span)], self.clipped_norms.angle[slice(*span)] = norms

    @property
    def longest_read(self) -> float:
        return self.ledger.longest_read

    def rows(self, start: int, stop: int, only: NDArray[np.intp] | None = None) -> Matrix:
        """Read here, which is the last resort."""
        reader = self.attach.reader
        rows, sighting = reader.read((start, stop), only)
        reader.close()
        self.note(sighting)
        return rows

    def for_sending(self, spans: Sequence[Span]) -> Unread:
        (span,) = spans
        return Unread(self.attach.key, span)

    @property
    def norms(self) -> Norms:
        return self._norms

    @property
    def longest_row(self) -> int:
        return self.ledger.longest_row if self.sparse else self.shape[1]

    @property
    def rounding(self) -> float:
        return self.ledger.rounding

    def bounds(self, blocks: int) -> list[int]:
        if not self.sparse or self._entries_above is None:
            return super().bounds(blocks)
        rows, entries = self._entries_above
        work = entries + rows  # A row costs about as much as a non-zero.
        cuts = np.interp(np.linspace(0, work[-1], blocks + 1), work, rows)
        return np.rint(cuts).astype(int).tolist()

    def block_bytes(self, bounds: Sequence[int]) -> NDArray[np.intp]:
        spans = pairwise(bounds)
        expected = super().block_bytes(bounds)
        return np.array([self._nbytes.get(s, e) for s, e in zip(spans, expected, strict=True)])
