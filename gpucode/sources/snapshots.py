"""What the caller gave for an operator, as a matrix that the master holds or spools."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
import scipy.sparse

from gpucode.arrays import operands, wrappers
from gpucode.compute.arrays import Array, Matrix, is_sparse
from gpucode.compute.devices import CPU
from gpucode.sources.storage import Spooled, chunk_spans


def snapshot_of(A: Any) -> Matrix | Spooled:
    if wrappers.is_read_by_slices(A) and not hasattr(A, "matvec"):  # An operator is refused.
        return _from_slices(A)
    matrix = operands.accept(A, "A")
    _check_is_matrix(matrix.shape)
    return matrix


def _check_is_matrix(shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        raise ValueError(f"an operator needs a matrix, but A has shape {shape}")


def _from_slices(array: Any) -> Matrix | Spooled:
    """Of an HDF5 dataset, a Zarr array or the like. The slices decide its dtype and kind."""
    _check_is_matrix(tuple(array.shape))
    if wrappers.is_lazy(array) and np.isnan(array.shape).any():
        array = array.copy().compute_chunk_sizes()  # It works in place.
    shape = tuple(map(int, array.shape))
    bands = _bands(array, shape)
    first = next(bands)
    if is_sparse(first):
        return operands.accept(scipy.sparse.vstack([first, *bands], format="csr"), "A")
    dtype, bands = first.dtype, chain([first], bands)
    return Spooled(shape, dtype, (_as_dense(band, dtype) for band in bands), transpose=False)


def _bands(array: Any, shape: tuple[int, ...]) -> Iterator[Matrix]:
    """Each holds whole chunks, so that none is unpacked twice."""
    chunk = int(np.max((getattr(array, "chunks", None) or (1,))[0], initial=1))
    declared = getattr(array, "dtype", None)
    dtype = declared if isinstance(declared, np.dtype) else np.dtype(float)
    for start, stop in chunk_spans(shape, dtype, chunk):
        band = operands.accept(array[start:stop], "A")
        wrappers.check_yielded(band, (stop - start, shape[1]), f"A[{start}:{stop}]")
        yield CPU.adopt(band)


def _as_dense(band: Matrix, dtype: np.dtype) -> Array:
    if not np.can_cast(band.dtype, dtype):
        raise TypeError(
            f"A's first rows are {dtype}, but later ones are {band.dtype}: "
            f"all its slices must have one dtype"
        )
    return band.toarray() if is_sparse(band) else band
