"""Strided blocks of dense matrices, described as the table that both mixing kernels read."""

import struct
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpucode.compute.arrays import Array, address, real_parts

Span: TypeAlias = tuple[int, int]

# The table's columns, as in `Tile` of kernels/mix.cu. Sizes count real values.
FIELDS = 6
DATA, STRIDE, ROWS, COLUMNS, ROW_SCALE, COLUMN_SCALE = range(FIELDS)


class Tiles(NamedTuple):
    """Rectangles of one matrix whose rows are contiguous.

    The scales are real vectors on the matrix's device, with a value for each of its rows, and
    for each real column (two to a complex one). Without `columns`, tiles span the whole width.
    """

    matrix: Array
    rows: Sequence[Span]
    columns: Sequence[Span] | None = None
    row_scale: Array | None = None
    column_scale: Array | None = None


def describe(groups: Sequence[Tiles]) -> NDArray[np.int64]:
    """One table row for each tile, in order."""
    table: list[int] = []
    for matrix, rows, columns, row_scale, column_scale in groups:
        parts = real_parts(matrix.dtype)
        entry_bytes = matrix.itemsize
        real_bytes = entry_bytes // parts
        data, row_bytes = address(matrix), matrix.strides[0]
        row_scales = 0 if row_scale is None else address(row_scale)
        column_scales = 0 if column_scale is None else address(column_scale)
        columns = columns or [(0, matrix.shape[1])] * len(rows)
        stride = row_bytes // real_bytes
        for (top, bottom), (left, right) in zip(rows, columns, strict=True):
            table += (
                data + top * row_bytes + left * entry_bytes,
                stride,
                bottom - top,
                (right - left) * parts,
                row_scales and row_scales + top * real_bytes,
                column_scales and column_scales + left * entry_bytes,
            )
    # Quicker than NumPy's conversion of a list.
    return np.frombuffer(struct.pack(f"{len(table)}q", *table), np.int64).reshape(-1, FIELDS)
