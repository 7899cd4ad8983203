"""A matrix's entries, from wherever its rows are: some of them, or what a scan makes of all."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from gpucode.compute.arrays import Matrix
from gpucode.compute.devices import CPU, backend_holding
from gpucode.compute.tiles import Span
from gpucode.master.errands import Errand, read_on_workers
from gpucode.master.loop import Master
from gpucode.master.opening import Data, parts_of
from gpucode.sources.fingerprints import allowed_rounding
from gpucode.sources.remote import Remote, RemoteMatrix
from gpucode.sources.scans import Asymmetry, Columns, Scan, Scanning
from gpucode.sources.storage import Spooled, runs_of

_ERRANDS_FOR_A_WORKER = 10
_ALLOWANCES = 4
"""A probe's entries are up to 2, and two rows' rounding meets in each gap."""


def scan(master: Master, data: Data, what: Scan, rows: range | None = None) -> NDArray:
    """Only these `rows` matter."""
    rows = range(data.shape[0]) if rows is None else rows
    total = what.zeros(data.shape, data.dtype.newbyteorder("="))

    def add(_: int, found: tuple[NDArray[np.intp], NDArray]) -> None:
        places, values = found
        with CPU.active():
            total[places] += values

    if isinstance(data, RemoteMatrix):
        spans = _spans(master, data, rows)
        errands = [Errand(span, task=Scanning(what, data.shape, span[0])) for span in spans]
        read_on_workers(master, Remote(data, None), errands, add)
    else:
        for (top, _), part in parts_of(data):
            what.add_all(total, part, top)
    return total


def take(master: Master, data: Data, wanted: range, *, transposed: bool) -> Matrix:
    """These rows of the matrix, or of its transpose, in host memory of their own."""
    indices = np.arange(wanted.start, wanted.stop, wanted.step)
    if not isinstance(data, RemoteMatrix | Spooled):
        with (home := backend_holding(data)).sparse_calls():
            rows = CPU.adopt((data.T if transposed else data)[home.xp.asarray(indices)])
        return rows if isinstance(rows, np.ndarray) else scipy.sparse.csr_array(rows)
    if transposed:
        return _columns(master, data, indices).T
    ascending = _rows(master, data, wanted if wanted.step > 0 else wanted[::-1])
    return ascending if wanted.step > 0 else ascending[::-1]


def check_hermitian(master: Master, data: Data) -> None:
    if data.shape[0] != data.shape[1]:
        raise ValueError(f"hermitian=True needs a square matrix, but A has shape {data.shape}")
    gaps, gaps_of_others, lengths = abs(scan(master, data, Asymmetry())).T
    if gaps_of_others.any():
        row, fault = gaps_of_others.argmax(), "in where NaN or infinity stands"
    elif (is_wrong := gaps > _ALLOWANCES * allowed_rounding(data.dtype) * lengths).any():
        row, fault = is_wrong.argmax(), "by more than rounding"
    else:
        return
    raise ValueError(
        f"hermitian=True, but row {row:,} of A differs from the conjugate of column {row:,} "
        f"{fault}: leave hermitian out, or pass (A + A.conj().T) / 2"
    )


class _Gathering:
    """Rows that arrive in any order. Dense ones go straight into place."""

    def __init__(self, data: RemoteMatrix | Spooled, shape: tuple[int, int]) -> None:
        self._dense: NDArray | None = None
        dtype = data.dtype.newbyteorder("=")
        if isinstance(data, RemoteMatrix) and data.is_sparse:
            self._sparse = {-1: scipy.sparse.csr_array((0, shape[1]), dtype=dtype)}
        else:
            CPU.require(shape[0] * shape[1] * dtype.itemsize, "the rows that were asked for")
            self._dense = np.empty(shape, dtype)

    def put(self, top: int, rows: Any) -> None:
        if self._dense is None:
            self._sparse[top] = rows
        else:
            self._dense[top : top + len(rows)] = rows

    @property
    def result(self) -> Matrix:
        if self._dense is not None:
            return self._dense
        return scipy.sparse.vstack([self._sparse[top] for top in sorted(self._sparse)], "csr")


def _rows(master: Master, data: RemoteMatrix | Spooled, wanted: range) -> Matrix:
    indices = np.arange(wanted.start, wanted.stop, wanted.step)
    if isinstance(data, Spooled):
        return data.read(runs_of(indices), data.dtype.newbyteorder("="))
    errands, tops = [], []
    for span in _spans(master, data, wanted):
        first, last = indices.searchsorted(span)
        if first < last:
            only = indices[first:last]
            span = int(only[0]), int(only[-1]) + 1
            errands.append(Errand(span, None if wanted.step == 1 else only, task=Columns(None)))
            tops.append(first)
    rows = _Gathering(data, (len(wanted), data.shape[1]))
    read_on_workers(
        master, Remote(data, None), errands, lambda number, part: rows.put(tops[number], part)
    )
    return rows.result


def _columns(master: Master, data: RemoteMatrix | Spooled, wanted: NDArray[np.intp]) -> Matrix:
    """Storage is slow to read by columns, so all rows are read."""
    columns, task = _Gathering(data, (data.shape[0], len(wanted))), Columns(wanted)
    if isinstance(data, Spooled):
        for (top, _), part in data.pieces():
            columns.put(top, task(part))
    elif len(wanted) or data.is_sparse:
        spans = list(_spans(master, data, range(data.shape[0])))
        errands = [Errand(span, task=task) for span in spans]
        read_on_workers(
            master,
            Remote(data, None),
            errands,
            lambda number, part: columns.put(spans[number][0], part),
        )
    return columns.result


def _spans(master: Master, data: RemoteMatrix, rows: range) -> Iterator[Span]:
    """From the first of these ascending rows to the last, in parts like a layout's blocks."""
    count = _ERRANDS_FOR_A_WORKER * max(1, len(master.roster.alive))
    for start, stop in pairwise(Remote(data, None).bounds(count)) if rows else ():
        if (start := max(start, rows[0])) < (stop := min(stop, rows[-1] + 1)):
            yield start, stop
