"""What the caller gave for an operator: a matrix that the workers read, or one for the master."""

import os
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse

from gpucode.compute.arrays import Matrix
from gpucode.compute.tiles import Span
from gpucode.errors import WorkerError
from gpucode.master.errands import Errand, read_on_workers
from gpucode.master.loop import Master
from gpucode.sources.origin import Origin
from gpucode.sources.origins import origin_of
from gpucode.sources.remote import Remote, RemoteMatrix
from gpucode.sources.snapshots import snapshot_of
from gpucode.sources.storage import Spooled

Data: TypeAlias = Matrix | Spooled | RemoteMatrix

_MOST_SAMPLE_ROWS, _ROWS_FOR_A_SAMPLE_ROW = 16, 200


def open_matrix(master: Master, A: Any) -> Data:
    transport = master.transport
    origin = origin_of(A, in_process=transport.is_embedded, scheduler=transport.scheduler)
    if origin is None:
        return snapshot_of(A)
    if 0 in origin.shape:
        if origin.dtype is None:
            return snapshot_of(A)
        kind = scipy.sparse.csr_array if origin.is_sparse else np.empty
        return kind(origin.shape, dtype=origin.dtype)
    try:
        return _sampled(master, origin)
    except WorkerError:
        is_paths = isinstance(A, str | os.PathLike | list | tuple)
        if is_paths or origin.is_on_the_workers or not hasattr(A, "__getitem__"):
            raise
    return snapshot_of(A)  # An open array whose file the workers cannot reach.


def parts_of(data: Data) -> Iterator[tuple[Span, Matrix]]:
    """All rows, read here."""
    if isinstance(data, RemoteMatrix | Spooled):
        return data.pieces()
    return iter([((0, data.shape[0]), data)])


def _sampled(master: Master, origin: Origin) -> RemoteMatrix:
    """A worker reads the first few rows, which show their dtype, kind and fullness."""
    rows, columns = origin.shape
    height = max(1, min(rows // _ROWS_FOR_A_SAMPLE_ROW, _MOST_SAMPLE_ROWS))
    source = Remote(RemoteMatrix(origin, origin.dtype, origin.is_sparse, rows * columns), None)
    read_on_workers(master, source, [Errand((0, height))])
    sample = source.latest
    assert sample
    entries = rows * columns
    if sample.is_sparse and origin.entries_above is not None:
        entries = int(origin.entries_above[1][-1])
    elif sample.is_sparse:
        entries = rows * max(1, sample.longest_row)
    return RemoteMatrix(origin, sample.dtype, sample.is_sparse, entries)
