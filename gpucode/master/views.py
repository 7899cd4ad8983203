"""Aᵀ, AᴴA and AAᴴ of a resident matrix A, and the products that each takes on the workers."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from gpucode.arrays import dtypes
from gpucode.compute.arrays import Matrix
from gpucode.master.alone import conjugate
from gpucode.master.request import Request
from gpucode.master.resident import ResidentMatrix
from gpucode.protocol.messages import Form


class View(Protocol):
    """A resident matrix, or one of the classes here. Equal ones may share a block of vectors."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def is_exact(self) -> bool: ...

    def multiply(self, right: Matrix, *, in_background: bool = False) -> Matrix: ...


@dataclass(frozen=True)
class _Derived:
    matrix: ResidentMatrix

    @property
    def is_exact(self) -> bool:
        return self.matrix.is_exact


class Transposed(_Derived):
    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix.shape[::-1]

    def place(self) -> None:
        if "transposed" in self.matrix.summed_forms:
            self.matrix.place(both_ways=True)
        else:
            self.matrix.transpose().place()

    def multiply(self, right: Matrix, *, in_background: bool = False) -> Matrix:
        matrix = self.matrix
        left = (
            _Sum(matrix, "transposed")
            if "transposed" in matrix.summed_forms
            else matrix.transpose()
        )
        return matrix.multiplier.multiply(left, right, in_background=in_background)


class ColumnGram(_Derived):
    """AᴴA, in one product where that pays."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.matrix.shape[1],) * 2

    def multiply(self, right: Matrix, *, in_background: bool = False) -> Matrix:
        matrix, left = self.matrix, _Sum(self.matrix, "gram")
        # The values between two products are often far below their bound.
        is_integer = dtypes.result_dtype(matrix, right).kind not in "fc"
        if "gram" in matrix.summed_forms and not (is_integer and _may_overflow(left, right)):
            return matrix.multiplier.multiply(left, right, in_background=in_background)
        inner = matrix.multiply(right, in_background=in_background)
        return _adjoint_product(matrix, inner, in_background=in_background)


class RowGram(_Derived):
    """AAᴴ."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.matrix.shape[0],) * 2

    def multiply(self, right: Matrix, *, in_background: bool = False) -> Matrix:
        inner = _adjoint_product(self.matrix, right, in_background=in_background)
        return self.matrix.multiply(inner, in_background=in_background)


def _may_overflow(left: "_Sum", right: Matrix) -> bool:
    return 0 not in left.shape and not dtypes.sums_are_exact(left.peak, right)


def _adjoint_product(matrix: ResidentMatrix, right: Matrix, *, in_background: bool) -> Matrix:
    if matrix.is_hermitian:
        return matrix.multiply(right, in_background=in_background)
    if matrix.dtype.kind != "c":
        return Transposed(matrix).multiply(right, in_background=in_background)
    return conjugate(Transposed(matrix).multiply(conjugate(right), in_background=in_background))


class _Sum:
    """The left side of a product that is a sum over the matrix's row blocks."""

    def __init__(self, matrix: ResidentMatrix, form: Form) -> None:
        self._matrix, self._form = matrix, form
        rows, columns = matrix.shape
        self.shape: tuple[int, ...] = (columns, columns if form == "gram" else rows)
        self.dtype: np.dtype = matrix.dtype
        self.is_sparse = matrix.is_sparse

    @property
    def peak(self) -> int:
        peak = self._matrix.peak
        return peak * peak * self._matrix.shape[0] if self._form == "gram" else peak

    def multiply_on_workers(self, right: Matrix, request: Request) -> Matrix:
        if not self._matrix.shape[0]:
            request.report.recomputed = 1
            return self.multiply_alone(right)
        return self._matrix.multiply_on_workers(right, request, self._form)

    def multiply_alone(self, right: Matrix) -> Matrix:
        return self._matrix.multiply_alone(right, self._form)
