"""What kind of matrix this is, answered without importing CuPy."""

import sys
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar

import numpy as np
import scipy.sparse
from numpy.typing import DTypeLike

if TYPE_CHECKING:
    from typing_extensions import TypeIs

Array: TypeAlias = np.ndarray
"""A NumPy or CuPy array. CuPy's is checked as NumPy's, whose interface it shares.

Code that needs what only CuPy's has calls it a `cupy.ndarray`, which mypy does not check.
"""


class Sparse(Protocol):
    """What we use of a SciPy or CuPy sparse matrix. Once accepted, it is CSR or CSC."""

    data: Array
    indices: Array
    indptr: Array
    format: str
    shape: tuple[int, int]
    ndim: int
    dtype: np.dtype
    nnz: int
    size: int
    has_canonical_format: bool
    T: "Sparse"
    real: "Sparse"
    imag: "Sparse"

    def __init__(self, parts: tuple[Array, Array, Array], *, shape: tuple[int, int]) -> None: ...
    def __abs__(self) -> "Sparse": ...
    def __getitem__(self, key: object) -> "Sparse": ...
    def __add__(self, other: Any) -> Any: ...
    def __matmul__(self, other: "Kind") -> "Kind": ...
    def __rmatmul__(self, other: Array) -> Array: ...
    def astype(self, dtype: DTypeLike) -> "Sparse": ...
    def conj(self) -> "Sparse": ...
    def copy(self) -> "Sparse": ...
    def power(self, exponent: int) -> "Sparse": ...
    def sorted_indices(self) -> "Sparse": ...
    def sum(self, axis: int) -> Array: ...
    def sum_duplicates(self) -> None: ...
    def toarray(self) -> Array: ...
    def tocoo(self) -> Any: ...
    def tocsr(self, copy: bool = False) -> "Sparse": ...


Matrix: TypeAlias = Array | Sparse
"""Dense or sparse, in the host's memory or a GPU's."""
Kind = TypeVar("Kind", Array, Sparse, Matrix)
"""For a function whose result is dense if its argument is, and sparse if it is."""


def is_plain(value: object) -> bool:
    """Whether it is NumPy's or CuPy's own array, with nothing added by a subclass."""
    kind = type(value)
    return kind is np.ndarray or (kind.__name__ == "ndarray" and kind.__module__.startswith("cupy"))


def is_sparse(matrix: object) -> "TypeIs[Sparse]":
    return type(matrix).__name__ != "ndarray" and (
        scipy.sparse.issparse(matrix) or _is_gpu_sparse(matrix)
    )


def gpu_index(matrix: Matrix) -> int | None:
    """The GPU that holds `matrix`, or None for the host."""
    cupy = sys.modules.get("cupy")
    if cupy is None or isinstance(matrix, np.ndarray):
        return None
    if isinstance(matrix, cupy.ndarray):
        return matrix.device.id
    if not _is_gpu_sparse(matrix):
        return None
    values: Any = matrix.data
    return values.device.id


def device_name(matrix: Matrix) -> str:
    index = gpu_index(matrix)
    return "cpu" if index is None else f"gpu:{index}"


def _is_gpu_sparse(matrix: object) -> bool:
    gpu_sparse = sys.modules.get("cupyx.scipy.sparse")
    return gpu_sparse is not None and gpu_sparse.issparse(matrix)


def address(array: Array) -> int:
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr


def read_only(array: np.ndarray) -> np.ndarray:
    """So that Numba compiles one version for writable arrays too."""
    view = array.view()
    view.flags.writeable = False
    return view


def size_in_bytes(matrix: Matrix) -> int:
    if is_sparse(matrix):
        return matrix.data.nbytes + matrix.indices.nbytes + matrix.indptr.nbytes
    return matrix.nbytes


def real_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(dtype.char.lower()) if dtype.kind == "c" else dtype


def real_parts(dtype: np.dtype) -> int:
    """Real values in one entry."""
    return 2 if dtype.kind == "c" else 1


def is_borrowed(matrix: Matrix) -> bool:
    """Whether its owner can unmap its memory, though we hold on to it: a map, say, or a tensor."""
    if is_sparse(matrix):
        return any(map(is_borrowed, (matrix.data, matrix.indices, matrix.indptr)))
    if not isinstance(matrix, np.ndarray):
        return type(matrix.data.mem).__name__ in ("UnownedMemory", "DLPackMemory")
    while isinstance(matrix.base, np.ndarray):
        matrix = matrix.base
    return not matrix.flags.owndata
