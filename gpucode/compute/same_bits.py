"""Dense products on the CPU whose bits depend only on the operands' values and shapes.

BLAS shares a large call out among its threads, and rounds differently for each number of them. That
number belongs to the whole process, and anyone may change it at any time. So a product is cut into
calls that are too small to be shared out, and threads of our own take whole parts of the result.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucode.compute.arrays import real_dtype
from gpucode.compute.blas_threads import WORTH_THREADS, share_out, threads_for
from gpucode.compute.long_sums import LONGEST_RUN, in_halves

# OpenBLAS keeps to one thread up to 10,000 terms of a dot product, 9,216 entries of a real matrix
# times a vector, and 2¹⁸ multiply-adds of a real matrix product.
_DOT_TERMS, _TILE_ENTRIES, _TILE_WORK = 4096, 8192, 1 << 18
_TILE_COLUMNS = 32
_PANEL_ENTRIES, _PANEL_COLUMNS = 1 << 16, 256
"""The sums of one NumPy call, which should stay in cache."""
_SHORT_ROW, _MANY_ROWS = 128, 2048
"""For many short rows, a call for each would cost more than the row."""
_SUMS_TO_RELEASE_GIL = 1024
"""`vecdot` keeps it for up to 500 sums, however long they are."""


class _Tiles(NamedTuple):
    """Tiles of one size along one axis."""

    span: slice
    number: int
    size: int


def multiply(left: NDArray, right: NDArray, out: NDArray) -> None:
    """`out = left @ right.T`, for a C-contiguous `left`."""
    in_halves(_multiply_stretch, left, right, out)


def _multiply_stretch(left: NDArray, right: NDArray, out: NDArray) -> None:
    columns, (rows, terms) = np.ascontiguousarray(right.T), left.shape
    is_complex = out.dtype.kind == "c"
    if not terms or not out.size:
        out.fill(0)
    elif len(right) == 1 and (terms >= _SHORT_ROW or rows <= _MANY_ROWS or is_complex):
        _by_rows(left, columns[:, 0], out[:, 0])
    elif is_complex:
        real = real_dtype(out.dtype)
        # What a real part of `left` adds to the result, and then what an imaginary part does.
        pairs = np.stack([columns, columns * 1j], axis=1).view(real)
        _by_tiles(left.view(real), pairs.reshape(2 * terms, -1), out.view(real))
    else:
        _by_tiles(left, columns, out)


def _by_rows(left: NDArray, vector: NDArray, out: NDArray) -> None:
    terms = len(vector)
    run = min(_DOT_TERMS, max(_SHORT_ROW, left.size // _SUMS_TO_RELEASE_GIL))
    whole = terms - terms % run if terms > _DOT_TERMS else 0

    def multiply_rows(rows: slice) -> None:
        # Given three axes, `dot` makes a BLAS call for each row, and always releases the GIL.
        out[rows] = left[None, rows, whole:].dot(vector[whole:])
        if whole:
            runs = left[rows, :whole].reshape(-1, whole // run, run)
            out[rows] += np.vecdot(vector[:whole].conj().reshape(-1, run), runs).sum(axis=1)

    threads = threads_for(left.size)
    step = -(-len(left) // threads)
    share_out(multiply_rows, [slice(i, i + step) for i in range(0, len(left), step)], threads)


def _by_tiles(left: NDArray, columns: NDArray, out: NDArray) -> None:
    terms, width = columns.shape
    across = min(width, _TILE_COLUMNS)
    run = min(terms, _TILE_ENTRIES // across, LONGEST_RUN["f"])
    down = _TILE_ENTRIES // run if width == 1 else _TILE_WORK // (across * run)

    def multiply_panel(panel: tuple[_Tiles, _Tiles]) -> None:
        rows, strips = panel
        place, total = out[rows.span, strips.span], None
        for runs in _cut(terms, run, _PANEL_ENTRIES // place.size):
            a = left[rows.span, runs.span].reshape(rows.number, 1, rows.size, -1, runs.size)
            b = columns[runs.span, strips.span].reshape(-1, 1, runs.size, *strips[1:])
            sums = a.transpose(3, 0, 1, 2, 4) @ b.transpose(0, 1, 3, 2, 4)
            part = sums.sum(axis=0) if runs.number > 1 else sums[0]
            total = part if total is None else np.add(total, part, out=total)
        assert total is not None
        place[...] = total.transpose(0, 2, 1, 3).reshape(place.shape)

    # A tile does about eight multiply-adds in the time of one with a vector.
    panel_columns, work_of_row = min(width, _PANEL_COLUMNS), terms * max(1, width // 8)
    panel_rows = max(_PANEL_COLUMNS, WORTH_THREADS // work_of_row)
    by_rows = _cut(len(left), down, min(panel_rows, _PANEL_ENTRIES // panel_columns) // down)
    panels = list(product(by_rows, _cut(width, across, panel_columns // across)))
    share_out(multiply_panel, panels, threads_for(len(left) * work_of_row))


def _cut(length: int, size: int, at_a_time: int) -> Iterator[_Tiles]:
    """Whole tiles, at least one at a time, and then a smaller one."""
    whole, step = length - length % size, size * max(1, at_a_time)
    for start in range(0, whole, step):
        stop = min(start + step, whole)
        yield _Tiles(slice(start, stop), (stop - start) // size, size)
    if whole < length:
        yield _Tiles(slice(whole, length), 1, length - whole)
