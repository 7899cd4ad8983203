"""A resident matrix as SciPy's and CuPy's solvers expect it."""

import operator
import reprlib
from concurrent.futures import Future
from functools import cached_property
from typing import Any, Self

import numpy as np

from gpucode.arrays import dtypes, labels, operands
from gpucode.compute.arrays import Matrix, is_sparse
from gpucode.master import scanning
from gpucode.master.alone import conjugate
from gpucode.master.batching import Batcher
from gpucode.master.resident import ResidentMatrix
from gpucode.master.views import ColumnGram, RowGram, Transposed, View
from gpucode.operator_algebra import BaseOperator
from gpucode.sources.scans import Diagonal, SquaredNorms


class _OnWorkers(BaseOperator):
    """A view of a resident matrix, or its conjugate. All views share the matrix's life."""

    def __init__(
        self,
        matrix: ResidentMatrix,
        view: View,
        batcher: Batcher,
        axes: labels.Axes,
        *,
        conjugated: bool,
    ) -> None:
        super().__init__(matrix.dtype, view.shape, axes)
        self._matrix, self._view, self._batcher = matrix, view, batcher
        self._conjugates = conjugated and self.dtype.kind == "c"

    @property
    def nbytes(self) -> int:
        """What the workers hold together, with whatever transposed products have added."""
        return self._matrix.nbytes

    def close(self) -> None:
        """Finish what was submitted, and free the matrix on every worker."""
        self._batcher.finish()
        self._matrix.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def submit(self, x: Any) -> Future:
        """A future of `self @ x`, for a vector or a block of columns. `x` is copied at once.

        Vectors that wait for the same operator go to the workers as one block.
        """
        right = operands.accept(x, "x")
        shape = operands.product_shape(self.shape, right.shape)
        dtype = self._result_dtype(right)
        deliver = operands.Destination(shape, dtype, (x,), (right,)).deliver
        self._check_labels(x, -2)
        columns = self._conjugate(right if right.ndim == 2 else operands.as_column(right, "x"))
        return self._batcher.submit(self._view, columns, lambda y: deliver(self._conjugate(y)))

    def _result_dtype(self, operand: Matrix) -> np.dtype:
        return dtypes.result_dtype(self._matrix, operand)

    def _apply(self, columns: Matrix) -> Matrix:
        if not self._conjugates:
            return self._batcher.multiply(self._view, columns)
        return self._conjugate(self._batcher.multiply(self._view, self._conjugate(columns)))

    def _conjugate(self, matrix: Matrix) -> Matrix:
        return conjugate(matrix) if self._conjugates else matrix


class Operator(_OnWorkers):
    """Made by `Cluster.operator`. Each product is one round on the workers, for any columns.

    `op.T`, `op.H`, `op.gram()` and `copy.copy(op)` share the operator's life: closing one closes
    all.
    """

    def __init__(
        self,
        matrix: ResidentMatrix,
        batcher: Batcher,
        axes: labels.Axes,
        *,
        transposed: bool = False,
        conjugated: bool = False,
    ) -> None:
        self._transposed, self._conjugated = transposed, conjugated and matrix.dtype.kind == "c"
        if matrix.is_hermitian:
            transposed, conjugated = False, conjugated != transposed
        view = Transposed(matrix) if transposed else matrix
        super().__init__(matrix, view, batcher, axes, conjugated=conjugated)

    __iter__ = None  # Or `__getitem__` would make it a sequence of rows to NumPy and pandas.

    def __getitem__(self, rows: int | slice) -> Any:
        """These rows, as a NumPy or CSR array. The workers read those of a source."""
        wanted, matrix = _rows_among(rows, self.shape[0]), self._matrix
        transposed = self._view is not matrix
        taken = self._conjugate(
            scanning.take(
                matrix.multiplier.master, matrix.snapshot(), wanted, transposed=transposed
            )
        )
        taken = taken.tocsr() if is_sparse(taken) else taken
        return taken if isinstance(rows, slice) else taken[0]

    def diagonal(self, k: int = 0) -> np.ndarray:
        """The entries (i, i + k), as a NumPy array."""
        offset, matrix = operator.index(k), self._matrix
        diagonal = Diagonal(-offset if self._transposed else offset)
        rows = diagonal.rows_of(matrix.shape)
        values = scanning.scan(matrix.multiplier.master, matrix.snapshot(), diagonal, rows)
        return values.conj() if self._conjugated else values

    def gram(self) -> "Gram":
        """The operator AᴴA. Only vectors as long as a row of A travel, in one round."""
        return Gram(self)

    def dot(self, x: Any, out: Any = None) -> Any:
        """`self * x`. The product with an array goes into `out`, if that is given."""
        if isinstance(x, Operator) and out is None and self._is_adjoint_of(x):
            return x.gram()
        return super().dot(x, out)

    def _is_adjoint_of(self, other: "Operator") -> bool:
        is_transpose = self._matrix is other._matrix and self._transposed != other._transposed
        return is_transpose and (self.dtype.kind != "c" or self._conjugated != other._conjugated)

    def _transpose(self) -> "Operator":
        return self._turned(transposed=True, conjugated=False)

    def _adjoint(self) -> "Operator":
        return self._turned(transposed=True, conjugated=True)

    def _turned(self, *, transposed: bool, conjugated: bool) -> "Operator":
        return Operator(
            self._matrix,
            self._batcher,
            self._axes[::-1] if transposed else self._axes,
            transposed=self._transposed != transposed,
            conjugated=self._conjugated != conjugated,
        )

    T = cached_property(_transpose)
    H = cached_property(_adjoint)


class Gram(_OnWorkers):
    """Made by `Operator.gram`. It is its own adjoint."""

    def __init__(self, factor: Operator) -> None:
        matrix, axes = factor._matrix, factor._axes
        super().__init__(
            matrix,
            RowGram(matrix) if factor._transposed else ColumnGram(matrix),
            factor._batcher,
            labels.of_product(axes[::-1], axes),
            conjugated=factor._conjugated != factor._transposed,
        )
        self._factor, self.args = factor, (factor.H, factor)

    def diagonal(self, k: int = 0) -> np.ndarray:
        """The squared lengths of A's columns, as a NumPy array."""
        if operator.index(k):
            raise ValueError(f"a Gram operator gives only its main diagonal, not diagonal {k}")
        matrix, norms = self._matrix, SquaredNorms(of_rows=self._factor._transposed)
        squares = scanning.scan(matrix.multiplier.master, matrix.snapshot(), norms)
        with np.errstate(over="ignore"):
            return squares.astype(self.dtype)

    def _transpose(self) -> "Gram":
        if self.dtype.kind != "c":
            return self
        return Gram(self._factor._turned(transposed=False, conjugated=True))

    def _adjoint(self) -> "Gram":
        return self


def _rows_among(rows: Any, count: int) -> range:
    try:
        if isinstance(rows, bool):
            raise TypeError
        wanted = range(count)[rows]
    except TypeError:
        raise TypeError(
            f"an operator takes a row number or a slice of rows, as op[3] or op[2:10], not "
            f"{reprlib.repr(rows)}; for columns, use op.T[2:10].T"
        ) from None
    except IndexError:
        raise IndexError(f"row {rows} is out of range for an operator of {count} rows") from None
    return wanted if isinstance(wanted, range) else range(wanted, wanted + 1)
