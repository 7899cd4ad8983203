"""Numba twins of kernels/mix.cu and norms.cu. Imported on first use, as Numba is slow to load."""

from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic
from numpy.typing import NDArray

from gpucode.compute.tiles import COLUMN_SCALE, COLUMNS, DATA, ROW_SCALE, ROWS, STRIDE

# Entries mixed at a time: enough for the prefetcher to get going, and the sums stay in cache.
_PATCH = 4096
_PITCH = _PATCH + 16  # Rows a power of two apart would evict each other.
_LONG_ROW = 512  # Worth a patch of its own, which can then be read where it lies.

# Sums may be reordered, but NaN and infinity keep their meaning.
_kernel = numba.njit(nogil=True, cache=True, fastmath={"contract", "reassoc"})
_ordered_kernel = numba.njit(nogil=True, cache=True, fastmath={"contract"})


@intrinsic
def _pointer(_context: Any, address: Any, like: Any) -> Any:
    """An integer address as a pointer to values of `like`'s dtype."""
    pointer = numba.types.CPointer(like.dtype)

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(address, like), generate


@_ordered_kernel
def _read_patch(
    tile: NDArray, top: int, height: int, left: int, width: int, patch: NDArray
) -> None:
    """Copy part of a tile into `patch`, scaled, and padded with zeros."""
    data, values = _pointer(tile[DATA], patch), _pointer(patch.ctypes.data, patch)
    row_scale, column_scale = _pointer(tile[ROW_SCALE], patch), _pointer(tile[COLUMN_SCALE], patch)
    zero, one = patch.dtype.type(0), patch.dtype.type(1)
    rows, columns = min(height, tile[ROWS] - top), min(width, tile[COLUMNS] - left)
    if rows < height or columns < width:
        patch[: height * width] = zero
    for i in range(rows):
        scale = row_scale[top + i] if tile[ROW_SCALE] else one
        source, target = (top + i) * tile[STRIDE] + left, i * width
        if scale == 0:
            for j in range(columns):
                values[target + j] = zero
        elif tile[COLUMN_SCALE]:
            for j in range(columns):
                factor = column_scale[left + j]
                values[target + j] = data[source + j] * factor * scale if factor != 0 else zero
        else:
            for j in range(columns):
                values[target + j] = data[source + j] * scale


@_ordered_kernel
def _write_patch(
    tile: NDArray, top: int, height: int, left: int, width: int, patch: NDArray
) -> None:
    data, values = _pointer(tile[DATA], patch), _pointer(patch.ctypes.data, patch)
    row_scale, column_scale = _pointer(tile[ROW_SCALE], patch), _pointer(tile[COLUMN_SCALE], patch)
    one = patch.dtype.type(1)
    for i in range(min(height, tile[ROWS] - top)):
        scale = row_scale[top + i] if tile[ROW_SCALE] else one
        source, target = i * width, (top + i) * tile[STRIDE] + left
        for j in range(min(width, tile[COLUMNS] - left)):
            factor = column_scale[left + j] if tile[COLUMN_SCALE] else one
            data[target + j] = values[source + j] * scale * factor


@_ordered_kernel
def _accumulate(sums: NDArray, w: NDArray, sources: NDArray, count: int) -> None:
    """Add w.T × the four `sources` to four rows of `sums`. The weights stay in registers."""
    a, b = _pointer(sources[0], w), _pointer(sources[1], w)
    c, d = _pointer(sources[2], w), _pointer(sources[3], w)
    values = _pointer(sums.ctypes.data, w)
    weights = (
        (w[0, 0], w[1, 0], w[2, 0], w[3, 0]),
        (w[0, 1], w[1, 1], w[2, 1], w[3, 1]),
        (w[0, 2], w[1, 2], w[2, 2], w[3, 2]),
        (w[0, 3], w[1, 3], w[2, 3], w[3, 3]),
    )
    for i in range(count):
        x = a[i], b[i], c[i], d[i]
        for target in range(4):
            p, q, r, s = weights[target]
            at = target * _PITCH + i
            values[at] = values[at] + p * x[0] + q * x[1] + r * x[2] + s * x[3]


@_ordered_kernel
def _locate(
    tile: NDArray, top: int, height: int, left: int, width: int, patch: NDArray
) -> tuple[np.int64, float]:
    """The address of a tile's part as one run of values, and the factor that they still need."""
    is_one_run = height == 1 and top < tile[ROWS] and left + width <= tile[COLUMNS]
    if is_one_run and not tile[COLUMN_SCALE]:
        scale = _pointer(tile[ROW_SCALE], patch)[top] if tile[ROW_SCALE] else patch.dtype.type(1)
        if scale != 0:
            return tile[DATA] + (top * tile[STRIDE] + left) * patch.itemsize, scale
    _read_patch(tile, top, height, left, width, patch)
    return np.int64(patch.ctypes.data), patch.dtype.type(1)


@_ordered_kernel
def mix(weights: NDArray, inputs: NDArray, outputs: NDArray) -> None:
    """Four inputs by four outputs at a time, since loading and storing the sums takes the time."""
    rows = columns = 0
    for tile in outputs:
        rows, columns = max(rows, tile[ROWS]), max(columns, tile[COLUMNS])
    widest = max(1, min(columns, _PATCH))
    in_place = widest >= _LONG_ROW and not inputs[:, COLUMN_SCALE].any()
    height = 1 if in_place else max(1, min(rows, _PATCH // widest))
    fours = (len(outputs) + 3) // 4
    patches = np.empty((4, _PITCH), weights.dtype)
    sums = np.empty((4 * fours, _PITCH), weights.dtype)
    sources, scaled = np.empty(4, np.int64), np.zeros((fours, 4, 4), weights.dtype)
    for top in range(0, rows, height):
        for left in range(0, columns, widest):
            width = min(widest, columns - left)
            sums[:, : height * width] = 0
            for first in range(0, len(inputs), 4):
                for i in range(4):
                    if first + i >= len(inputs):
                        patches[i, : height * width], scaled[:, i] = 0, 0
                        sources[i] = patches[i].ctypes.data
                        continue
                    tile = inputs[first + i]
                    sources[i], scale = _locate(tile, top, height, left, width, patches[i])
                    for target in range(len(outputs)):
                        scaled[target // 4, i, target % 4] = weights[first + i, target] * scale
                for four in range(fours):
                    _accumulate(sums[4 * four], scaled[four], sources, height * width)
            for target in range(len(outputs)):
                _write_patch(outputs[target], top, height, left, width, sums[target])


@_kernel
def row_sums(matrix: NDArray) -> NDArray[np.float64]:
    sums = np.empty((2, len(matrix)))
    for row in range(len(matrix)):
        magnitudes = squares = 0.0
        for column in range(matrix.shape[1]):
            value = np.float64(matrix[row, column])
            magnitudes += abs(value)
            squares += value * value
        sums[0, row], sums[1, row] = magnitudes, squares
    return sums
