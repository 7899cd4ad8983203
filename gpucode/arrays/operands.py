"""The caller's arrays: checking them on the way in, and giving the result their kind."""

from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.sparse

from gpucode.arrays import dlpack, labels, sparse, wrappers
from gpucode.arrays.dtypes import result_dtype
from gpucode.compute.arrays import Array, Matrix, Sparse, gpu_index, is_sparse
from gpucode.compute.backend import Backend
from gpucode.compute.devices import CPU, backend_holding

if TYPE_CHECKING:
    from gpucode.arrays.tensors import TensorDestination


def accept(value: Any, name: str) -> Matrix:
    """A vector or a matrix, dense or CSR, that shares the caller's memory if it can."""
    if type(value) is np.ndarray and 0 < value.ndim < 3 and value.dtype.kind in "biufc":
        return value
    array = wrappers.unwrap(value, name)
    check_shape_and_dtype(array.shape, array.dtype, name)
    return sparse.to_csr(array, name) if is_sparse(array) else array


def accept_batch(value: Any, name: str) -> Matrix:
    """As `accept`, but it may also be a stack of matrices, which is made dense."""
    array = wrappers.unwrap(value, name)
    if len(array.shape) <= 2:
        return accept(array, name)
    check_shape_and_dtype(array.shape[-2:], array.dtype, name)
    return sparse.to_dense(array, name) if is_sparse(array) else array


def as_column(vector: Matrix, name: str) -> Matrix:
    """An accepted vector as a matrix. If it is sparse, it stays so."""
    return sparse.to_csr(sparse.as_row(vector).T, name) if is_sparse(vector) else vector[:, None]


def check_shape_and_dtype(shape: tuple[int, ...], dtype: np.dtype, name: str) -> None:
    if dtype.kind not in "biufc":
        raise TypeError(f"{name} must hold numbers or booleans, but its dtype is {dtype}")
    if len(shape) not in (1, 2):
        raise ValueError(f"{name} must be a vector or a matrix, but its shape is {shape}")


def product_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    if a[-1] != b[0]:
        raise ValueError(f"shapes {a} and {b} do not match: {a[-1]} columns, but {b[0]} rows")
    return a[:-1] + b[1:]


class Destination:
    """Where and as what the caller gets the result. It checks `out` before any work is done."""

    _tensor: "TensorDestination | None" = None

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: np.dtype,
        given: tuple[Any, ...],
        accepted: tuple[Matrix, ...],
        out: Any = None,
    ) -> None:
        self._shape, self._given, self._out = shape, given, out
        self._backend: Backend = CPU
        self._is_numpy = type(given[0]) is type(given[-1]) is np.ndarray
        if out is not None and not dlpack.is_tensor(out):
            self._out_array = _writable(out, shape, dtype)
            self._backend = backend_holding(self._out_array)
        elif out is not None or not self._is_numpy:
            self._backend = next(
                (backend_holding(m) for m in accepted if gpu_index(m) is not None), CPU
            )
            if out is not None or any(map(dlpack.is_tensor, given)):
                from gpucode.arrays import tensors

                self._tensor = tensors.TensorDestination(shape, dtype, given, accepted, out)

    def deliver(self, product: Matrix) -> Any:
        if self._tensor:
            return self._tensor.deliver(self._as_array(product))
        if self._out is not None:
            return self._write(product)
        if self._is_numpy and self._shape and type(product) is np.ndarray:
            return product.reshape(self._shape)
        if is_sparse(product) and len(self._shape) < 2:
            product = _dense(product)
        if is_sparse(product):
            # CuPy has no sparse matrices of integers.
            if self._backend is not CPU and product.dtype.kind not in "iu":
                return self._backend.adopt(product)
            legacy = isinstance(self._given[0], scipy.sparse.spmatrix)
            kind = scipy.sparse.csr_matrix if legacy else scipy.sparse.csr_array
            return kind(CPU.adopt(product))
        product = self._as_array(product)
        return product[()] if not self._shape and self._backend is CPU else product

    def _as_array(self, product: Matrix) -> Array:
        array = self._backend.adopt(_dense(product) if is_sparse(product) else product)
        return array.reshape(self._shape)

    def _write(self, product: Matrix) -> Any:
        if type(product) is type(self._out_array) is np.ndarray:
            self._out_array[...] = product.reshape(self._shape)
            return self._out
        with self._backend.active():
            self._out_array[...] = self._as_array(product)
        self._backend.synchronize()
        return self._out


def _dense(product: Sparse) -> Array:
    home, (rows, columns) = backend_holding(product), product.shape
    home.require(rows * columns * product.dtype.itemsize, f"a product of shape {product.shape}")
    with home.active():
        return product.toarray()


def _writable(out: Any, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    array = out if type(out) is np.ndarray else _memory_of(out)
    if array.shape != shape or (array.dtype != dtype and array.dtype.newbyteorder("=") != dtype):
        raise ValueError(
            f"out is {array.dtype} of shape {array.shape}, "
            f"but the product is {dtype} of shape {shape}"
        )
    if isinstance(array, np.ndarray) and not array.flags.writeable:
        raise ValueError("out is read-only")
    if not array.flags.forc and any(n > 1 and not array.strides[i] for i, n in enumerate(shape)):
        raise ValueError("out is broadcast, so its entries share memory: pass a copy of it")
    return array


def _memory_of(out: Any) -> Array:
    if not hasattr(out, "__dlpack__") or isinstance(out, np.ma.MaskedArray):
        raise TypeError(f"out must be a plain dense array, not {type(out).__name__}")
    wrappers.check_has_no_unit(out, "out")
    if isinstance(out, np.ndarray):
        return np.asarray(out)
    return out if gpu_index(out) is not None else dlpack.to_writable_array(out)


def accept_product(A: Any, B: Any, out: Any) -> tuple[Matrix, Matrix, Destination]:
    """Both operands as matrices, and where their product goes."""
    if type(A) is not np.ndarray and type(B) is not np.ndarray:
        labels.check_aligned(labels.axes_of(A), labels.axes_of(B))
    a, b = accept(A, "A"), accept(B, "B")
    destination = Destination(
        product_shape(a.shape, b.shape), result_dtype(a, b), (A, B), (a, b), out
    )
    if a.ndim == 1:
        a = sparse.as_row(a) if is_sparse(a) else a[None]
    if b.ndim == 2:
        return a, b, destination
    if type(b) is np.ndarray:
        return a, b[:, None], destination
    # A sparse column has an index for each row, which can outweigh all the entries.
    if is_sparse(a) and is_sparse(b) and b.shape[0] > a.nnz + b.nnz:
        a, b = sparse.without_unmet_terms(CPU.adopt(a), b)
    return a, as_column(b, "B"), destination
