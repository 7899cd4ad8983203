"""A resident matrix as SciPy's and CuPy's solvers expect it."""

from concurrent.futures import Future
from functools import cached_property
from typing import Any, Self

import numpy as np

from gpucode.arrays import dtypes, labels, operands
from gpucode.compute.arrays import Matrix
from gpucode.master.batching import Batcher
from gpucode.master.resident import ResidentMatrix
from gpucode.master.views import ColumnGram, RowGram, Transposed, View
from gpucode.operator_algebra import BaseOperator, conjugate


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
        view = Transposed(matrix) if transposed else matrix
        super().__init__(matrix, view, batcher, axes, conjugated=conjugated)
        self._transposed, self._conjugated = transposed, self._conjugates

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

    def _transpose(self) -> "Gram":
        if self.dtype.kind != "c":
            return self
        return Gram(self._factor._turned(transposed=False, conjugated=True))

    def _adjoint(self) -> "Gram":
        return self
