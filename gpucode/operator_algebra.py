"""How our operators take their operands, and the sums, products and multiples of operators."""

import math
import sys
from functools import cached_property
from typing import Any, NoReturn, Self, cast

import numpy as np
from scipy.sparse.linalg import LinearOperator

from gpucode.arrays import dlpack, dtypes, labels, operands
from gpucode.compute.arrays import Array, Matrix, gpu_index, is_plain, is_sparse
from gpucode.compute.devices import CPU, backend_holding
from gpucode.master.alone import conjugate


class BaseOperator(LinearOperator):
    """A subclass says how it applies to a block of columns, and what its adjoint is.

    Each method takes the shapes that it takes in the installed SciPy. SciPy's own methods would
    turn every argument into a NumPy array, but here masks and labels are checked, and results have
    the kind of the other operand, so CuPy vectors stay on the GPU. Products with
    PyTorch tensors also take the batches of `torch.matmul`, and are differentiable.
    """

    __pandas_priority__ = 5000  # Above a DataFrame's, so that `frame * op` is left to us.

    def __init__(self, dtype: np.dtype, shape: tuple[int, ...], axes: labels.Axes) -> None:
        super().__init__(dtype, shape)
        self._axes = axes

    def _apply(self, columns: Matrix) -> Any:
        """The product with accepted columns, on any device. It is dense if they are."""
        raise NotImplementedError

    def _result_dtype(self, operand: Matrix) -> np.dtype:
        return dtypes.result_dtype(self, operand)

    def __copy__(self) -> Self:
        copy = object.__new__(type(self))
        copy.__dict__.update(self.__dict__)
        return copy

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "an operator cannot be pickled or deep-copied, because its matrix is on this cluster's "
            "workers: pickle or copy the matrix itself, and pass that to cluster.operator()"
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        # pandas' `@` never defers, and this is the only method of ours that it calls. The refusal
        # is for it alone: SciPy's sparse `@` defers only if it gets the usual array of one object.
        if sys._getframe(1).f_code.co_qualname in ("Series.dot", "DataFrame.dot"):
            raise TypeError(
                "pandas cannot multiply by an operator on its right: "
                "write op.rdot(x) for x @ op, which also checks the labels"
            )
        holder = np.empty((), object)
        holder[()] = self
        return holder

    def __neg__(self) -> "BaseOperator":
        return _Scaled(super().__neg__())

    def __truediv__(self, divisor: Any) -> "BaseOperator":
        return _Scaled(super().__truediv__(divisor))

    def __add__(self, other: Any) -> Any:
        if is_plain(other) or is_sparse(other):
            raise TypeError(
                "an operator adds only to an operator: "
                "wrap the matrix in scipy.sparse.linalg.aslinearoperator"
            )
        return _Sum.of(super().__add__(other))

    def __pow__(self, exponent: Any) -> Any:
        return _Power.of(super().__pow__(exponent))

    def __matmul__(self, x: Any) -> Any:
        # Every SciPy agrees on these shapes, and short products cannot afford to ask it.
        if is_plain(x) and 0 < x.ndim < 3 and len(x) == self.shape[1] and x.dtype.kind in "biufc":
            if x.ndim == 1:
                return backend_holding(x).adopt(self._apply(x[:, None])).ravel()
            return backend_holding(x).adopt(self._apply(x))
        return self._multiply_tensor("dot", x) if dlpack.is_tensor(x) else super().__matmul__(x)

    def __rmatmul__(self, x: Any) -> Any:
        return self.T._multiply_tensor("rdot", x) if dlpack.is_tensor(x) else super().__rmatmul__(x)

    def dot(self, x: Any, out: Any = None) -> Any:
        """`self * x`. The product with an array goes into `out`, if that is given."""
        if isinstance(x, LinearOperator) or np.isscalar(x):
            if out is not None:
                raise TypeError("the product with a scalar or an operator is an operator: omit out")
            return _Scaled(super().dot(x)) if np.isscalar(x) else _Product.of(super().dot(x))
        return self._multiply("dot", x, out)

    def rdot(self, x: Any) -> Any:
        """`x * self`."""
        if isinstance(x, LinearOperator):
            return _Product.of(LinearOperator.dot(x, self))
        return self.dot(x) if np.isscalar(x) else self.T._multiply("rdot", x)

    __rmul__ = rdot

    def matvec(self, x: Any) -> Any:
        """The product with a vector or, from SciPy 1.18, with each row of `x`."""
        return self @ x if is_plain(x) and x.ndim == 1 else self._multiply("matvec", x)

    def matmat(self, X: Any) -> Any:
        """The product with a matrix or, from SciPy 1.18, with each of a stack of matrices."""
        return self @ X if is_plain(X) and X.ndim == 2 else self._multiply("matmat", X)

    _matmat = matmat

    def rmatvec(self, x: Any) -> Any:
        """`self.H.matvec(x)`."""
        return self.H.matvec(x)

    def rmatmat(self, X: Any) -> Any:
        """`self.H.matmat(X)`."""
        return self.H.matmat(X)

    @cached_property
    def _rules(self) -> "_ShapeRules":
        return _ShapeRules(self.shape)

    def _multiply(self, method: str, x: Any, out: Any = None) -> Any:
        """One round for all the vectors that SciPy's `method` finds in `x`."""
        if dlpack.is_tensor(x):
            return self._multiply_tensor(method, x, out)
        operand = operands.accept_batch(x, "x")
        shape = self._rules.result_shape(method, operand.shape)
        dtype = self._result_dtype(operand)
        destination = operands.Destination(shape, dtype, (x,), (operand,), out)
        in_rows = method in ("matvec", "rdot") and operand.shape[-1] == self.shape[1]
        self._check_labels(x, -1 if in_rows else -2)
        if operand.ndim == 1:
            product = self._apply(operands.as_column(operand, "x"))
        elif operand.ndim > 2:
            product = self._apply_along(cast(Array, operand), -1 if in_rows else -2)
        elif in_rows:
            product = self._apply(operands.accept(operand.T, "x")).T
        else:
            product = self._apply(operand)
        result = destination.deliver(product)
        is_legacy = isinstance(x, np.matrix) and method in ("matvec", "matmat")
        return result.view(np.matrix) if is_legacy else result

    def _multiply_tensor(self, method: str, x: Any, out: Any = None) -> Any:
        from gpucode import autograd

        return autograd.multiply(self, method, x, out)

    def _check_labels(self, x: Any, summed: int) -> None:
        if self._axes:
            axes = labels.axes_of(x)
            labels.check_aligned(self._axes, axes[summed:] + axes[:summed], ("the operator", "x"))

    def _apply_along(self, batch: Array, axis: int) -> Array:
        with backend_holding(batch).active():
            vectors = batch.swapaxes(axis, 0)
            columns = vectors.reshape(self.shape[1], math.prod(vectors.shape[1:]))
        product = self._apply(columns)
        with backend_holding(product).active():
            return product.reshape(self.shape[0], *vectors.shape[1:]).swapaxes(0, axis)


class _Composite(BaseOperator):
    """Replaces `model`, SciPy's composite, which checked the parts and chose the dtype."""

    def __init__(self, model: LinearOperator, axes: labels.Axes) -> None:
        super().__init__(model.dtype, model.shape, axes)
        self.args = model.args

    @classmethod
    def of(cls, model: Any) -> Any:
        """A stack of operators, which SciPy has from 1.18, stays SciPy's."""
        return model if model is NotImplemented or model.ndim > 2 else cast(Any, cls)(model)

    def _transpose(self) -> BaseOperator:
        return _Conjugated(self, transposed=True)

    H = cached_property(LinearOperator.adjoint)


class _Scaled(_Composite):
    def __init__(self, model: LinearOperator) -> None:
        operator, factor = model.args
        self._model: LinearOperator = (
            operator._model * factor if isinstance(operator, _Scaled) else model
        )
        super().__init__(self._model, operator._axes)

    def _apply(self, columns: Matrix) -> Matrix:
        operator, factor = self.args
        product = operator._apply(columns)
        with backend_holding(product).active():
            return product * factor

    def _adjoint(self) -> BaseOperator:
        return self._model.H  # The conjugate factor's dtype depends on SciPy's version.


class _Sum(_Composite):
    def __init__(self, model: LinearOperator) -> None:
        self._left, self._right = map(_as_ours, model.args)
        super().__init__(model, labels.of_sum(self._left._axes, self._right._axes))

    def _apply(self, columns: Matrix) -> Matrix:
        terms = [self._left._apply(columns), self._right._apply(columns)]
        home = backend_holding(terms[0]) if gpu_index(terms[0]) == gpu_index(terms[1]) else CPU
        left, right = map(home.adopt, terms)
        with home.active():
            if is_sparse(left) != is_sparse(right):
                left, right = (m.toarray() if is_sparse(m) else m for m in (left, right))
            return left + right

    def _adjoint(self) -> BaseOperator:
        return self._left.H + self._right.H


class _Product(_Composite):
    def __init__(self, model: LinearOperator) -> None:
        self._left, self._right = map(_as_ours, model.args)
        super().__init__(model, labels.of_product(self._left._axes, self._right._axes))

    def _apply(self, columns: Matrix) -> Matrix:
        return self._left._apply(self._right._apply(columns))

    def _adjoint(self) -> BaseOperator:
        return self._right.H @ self._left.H


class _Power(_Composite):
    def __init__(self, model: LinearOperator) -> None:
        operator, exponent = model.args
        axes = operator._axes
        super().__init__(model, labels.of_product(axes, axes) if exponent > 1 else axes)

    def _apply(self, columns: Matrix) -> Matrix:
        operator, exponent = self.args
        if not exponent:
            with backend_holding(columns).active():
                return columns.copy()
        for _ in range(exponent):
            columns = operator._apply(columns)
        return columns

    def _adjoint(self) -> BaseOperator:
        operator, exponent = self.args
        return operator.H**exponent


class _Conjugated(BaseOperator):
    """The conjugate of a composite, or of its adjoint. That is how SciPy transposes one."""

    def __init__(self, operator: BaseOperator, *, transposed: bool) -> None:
        self._inner = operator.H if transposed else operator
        super().__init__(operator.dtype, self._inner.shape, self._inner._axes)
        self.args, self._transposed = (operator,), transposed

    def _apply(self, columns: Matrix) -> Matrix:
        return conjugate(self._inner._apply(conjugate(columns)))

    def _transpose(self) -> BaseOperator:
        return self.args[0] if self._transposed else _Conjugated(self, transposed=True)

    def _adjoint(self) -> BaseOperator:
        return _Conjugated(self.args[0], transposed=not self._transposed)


class _Foreign(BaseOperator):
    """Another LinearOperator as part of a composite. It works in the host's memory."""

    def __init__(self, operator: LinearOperator) -> None:
        super().__init__(operator.dtype, operator.shape, ())
        self._operator = operator

    def _apply(self, columns: Matrix) -> Matrix:
        columns = CPU.adopt(columns)
        if columns.shape[1] != 1:
            product = self._operator.matmat(columns)
        else:
            # Many a `matvec` is written only for dense vectors of one dimension.
            column = columns.toarray() if is_sparse(columns) else columns
            product = self._operator.matvec(column[:, 0])[:, None]
        return operands.accept(product, "the other operator's product")

    def _adjoint(self) -> BaseOperator:
        # Unlike its own `H`, this raises NotImplementedError if it has no `rmatvec`.
        return _Foreign(LinearOperator._adjoint(self._operator))


def _as_ours(operator: LinearOperator) -> BaseOperator:
    return operator if isinstance(operator, BaseOperator) else _Foreign(operator)


class _ShapeRules(LinearOperator):
    """An operator without entries, on which the installed SciPy shows what it does with a shape."""

    def __init__(self, shape: tuple[int, int]) -> None:
        super().__init__(bool, shape)

    def result_shape(self, method: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        """With SciPy's refusals and warnings. "rdot" is that of the transpose."""
        multiply = self.T.__rmul__ if method == "rdot" else getattr(self, method)
        try:
            return multiply(np.broadcast_to(False, shape)).shape
        except ValueError as error:
            length = self.shape[1]
            accepted = {
                "dot": f"({length},) or ({length}, k)",
                "rdot": f"({length},) or (k, {length})",
                "matvec": f"({length},), and matmat takes ({length}, k)",
                "matmat": f"({length}, k), and matvec takes ({length},)",
            }
            raise ValueError(
                f"the shapes do not match: x is {shape}, but this product takes {accepted[method]}"
            ) from error

    def _matmat(self, X: np.ndarray) -> np.ndarray:
        return np.broadcast_to(False, (*X.shape[:-2], self.shape[0], X.shape[-1]))

    def _transpose(self) -> "_ShapeRules":
        return _ShapeRules(self.shape[::-1])
