"""Reading an origin's rows: in pieces, checked, and in the dtype that the workers compute in."""

import traceback
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import pairwise
from time import perf_counter

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from gpucode.arrays import dtypes, operands
from gpucode.compute.arrays import Matrix, gpu_index, is_sparse, size_in_bytes
from gpucode.compute.devices import CPU, backend_holding
from gpucode.compute.tiles import Span
from gpucode.errors import GpucodeError
from gpucode.protocol.accuracy import measure
from gpucode.protocol.messages import Sighting
from gpucode.sources import fingerprints
from gpucode.sources.origin import Origin

PIECE_BYTES = 1 << 25
"""A function's temporary arrays are often several times the size of what it returns."""
_GAPS_IN_A_PIECE = 256
"""Reading across a shorter gap between two wanted rows costs less than another read does."""

reading: "ContextVar[Reader | None]" = ContextVar("reading", default=None)
"""Set by a worker's thread while it runs a user's code, which might call back into the cluster."""


@dataclass(frozen=True)
class Reader:
    """Where `dtype` or `is_sparse` is None, rows stay as they come. So they do without `working`.

    All readers of a block ask the origin for the same pieces, which gives a function its best
    chance to round alike.
    """

    origin: Origin
    dtype: np.dtype | None
    is_sparse: bool | None
    piece_height: int
    working: np.dtype | None = None

    def read(
        self, span: Span, only: NDArray[np.intp] | None = None, *, measures: bool = False
    ) -> tuple[Matrix, Sighting]:
        """The rows, in memory of their own. With `measures`, the sighting has their norms."""
        began, pieces = perf_counter(), []
        for start, stop in self.pieces(span) if only is None else self._pieces_with(span, only):
            if only is None:
                pieces.append(self._piece(start, stop))
            elif (wanted := only[slice(*only.searchsorted([start, stop]))] - start).size:
                piece = self._piece(start, stop)
                with (home := backend_holding(piece)).active():
                    pieces.append(piece[home.xp.asarray(wanted)])
        rows = _stacked(pieces) if pieces else self._no_rows()
        del pieces
        dtype, peak = rows.dtype, dtypes.largest_magnitude(rows) if rows.dtype.kind in "biu" else 0
        if self.origin.is_stored or dtype.kind in "biu":
            prints, leeway = fingerprints.hashes(CPU.adopt(rows)), None
        else:
            prints, leeway = fingerprints.projections(rows)
        if self.working is not None:
            rows = dtypes.cast(rows, self.working)
        norms = measure(rows) if measures else None
        backend_holding(rows).synchronize()
        longest = int(np.diff(rows.indptr).max(initial=0)) if is_sparse(rows) else rows.shape[1]
        where, nbytes = slice(*span) if only is None else only, size_in_bytes(rows)
        seconds = perf_counter() - began
        return rows, Sighting(
            where, prints, leeway, norms, peak, longest, nbytes, dtype, is_sparse(rows), seconds
        )

    def pieces(self, span: Span) -> list[Span]:
        start, stop = span
        tops = np.arange(start, stop, self.piece_height)
        if (cuts := self.origin.cuts) is not None and len(tops):
            chunk_tops = np.append(0, cuts)
            tops = np.unique(
                np.maximum(start, chunk_tops[chunk_tops.searchsorted(tops, "right") - 1])
            )
        return list(pairwise([*tops.tolist(), stop]))

    def _pieces_with(self, span: Span, only: NDArray[np.intp]) -> list[Span]:
        if not (self.origin.has_separate_rows and only.size):
            return self.pieces(span)
        is_far = np.diff(only) > 1 + self.piece_height // _GAPS_IN_A_PIECE
        ends = np.flatnonzero(is_far | (np.diff(only // self.piece_height) > 0))
        return [(int(run[0]), int(run[-1]) + 1) for run in np.split(only, ends + 1)]

    def close(self) -> None:
        self.origin.close()

    def _piece(self, start: int, stop: int) -> Matrix:
        origin = self.origin
        which = f"rows {start:,} to {stop - 1:,} of {origin.name}"
        try:
            given = origin.read(start, stop)
        except GpucodeError as error:
            raise GpucodeError(f"{error} (reading {which})") from None
        except (Exception, SystemExit) as error:
            cause = "".join(traceback.format_exception_only(error)).strip()
            frames = "".join(traceback.format_tb(error.__traceback__)[1:]).rstrip()
            raise GpucodeError(f"reading {which} raised {cause}\n{frames}") from None
        try:
            return self._in_form(operands.accept(given, "the result"), stop - start)
        except (TypeError, ValueError) as error:
            raise GpucodeError(f"reading {which}: {error}") from None

    def _in_form(self, piece: Matrix, height: int) -> Matrix:
        """A copy, since a function may use its array again."""
        if piece.shape != (shape := (height, self.origin.shape[1])):
            raise ValueError(f"the result must have the shape {shape}, but has {piece.shape}")
        dtype = piece.dtype.newbyteorder("=") if self.dtype is None else self.dtype
        if not np.can_cast(piece.dtype, dtype, "same_kind" if dtype.kind in "fc" else "safe"):
            piece = _narrowed_exactly(CPU.adopt(piece), dtype)
        sparse = is_sparse(piece) if self.is_sparse is None else self.is_sparse
        if sparse or is_sparse(piece) or dtype.char not in "fdFD":
            piece = CPU.adopt(piece)
        if not sparse:
            with backend_holding(piece).active():
                return (piece.toarray() if is_sparse(piece) else piece).astype(dtype, "C")
        dtype = np.dtype(np.float32) if dtype.char == "e" else dtype  # SciPy has no half precision.
        csr = piece if is_sparse(piece) else scipy.sparse.csr_array(piece.astype(dtype))
        # SciPy's own conversion would add duplicates up before the product's dtype is known.
        parts = csr.data[: csr.nnz].astype(dtype), csr.indices[: csr.nnz].copy(), csr.indptr.copy()
        return scipy.sparse.csr_array(parts, shape=shape)

    def _no_rows(self) -> Matrix:
        shape = (0, self.origin.shape[1])
        if self.is_sparse:
            return scipy.sparse.csr_array(shape, dtype=self.working or self.dtype)
        return np.empty(shape, self.dtype)


def _narrowed_exactly(piece: Matrix, dtype: np.dtype) -> Matrix:
    """Integers of another width are fine as long as they fit."""
    values = piece.data if is_sparse(piece) else piece
    if piece.dtype.kind not in "iu" or not np.array_equal(values.astype(dtype), values):
        raise TypeError(
            f"the result is {piece.dtype}, which the matrix's dtype {dtype} cannot hold"
        )
    return piece


def _stacked(pieces: list[Matrix]) -> Matrix:
    if len(pieces) == 1:
        return pieces[0]
    if is_sparse(pieces[0]):
        return scipy.sparse.vstack(pieces, format="csr")
    home = next((backend_holding(piece) for piece in pieces if gpu_index(piece) is not None), CPU)
    with home.active():
        return home.xp.concatenate([home.adopt(piece) for piece in pieces])
