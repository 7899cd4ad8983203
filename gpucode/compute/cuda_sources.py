"""The CUDA sources and the template instantiations that are in use. Needs no CuPy."""

from importlib import resources
from itertools import product

import numpy as np

THREADS = 256
OLDEST_ARCHITECTURE = 70
"""Volta, the first with `__grid_constant__`."""
COMPILER_OPTIONS = ("--std=c++17",)
MIX_OUTPUTS = (1, 2, 4, 8, 12, 16)
"""The numbers of outputs that one mixing launch can write."""
DENSE_VECTORS = 4
"""The most vectors in an ordered dense launch. With more, the registers hold too few rows."""

_HEADERS = ("common.cuh", "ordered.cuh", "terms.cuh")
_C_TYPES = {"f": "float", "d": "double"}
_C_BOOLS = ("false", "true")


def source(file: str) -> str:
    folder = resources.files("gpucode.kernels")
    return "\n".join((folder / name).read_text("utf-8") for name in (*_HEADERS, file))


def pack_width(dtype: np.dtype, alignment: int) -> int:
    """Real values to load at once, where `alignment` is the OR of all byte offsets and sizes."""
    return 1 if alignment % 16 else 16 // dtype.itemsize


def lanes_per_row(packs: int) -> int:
    """Threads that share a row: a power of two that leaves each some loads to overlap."""
    return min(THREADS, 1 << max(0, packs.bit_length() - 3))


def mix_kernel(dtype: np.dtype, outputs: int, width: int, column_scales: bool) -> tuple[str, str]:
    return "mix.cu", f"mix<{_C_TYPES[dtype.char]},{outputs},{width},{_C_BOOLS[column_scales]}>"


def row_sums_kernel(dtype: np.dtype, width: int) -> tuple[str, str]:
    return "norms.cu", f"row_sums<{_C_TYPES[dtype.char]},{width}>"


def rows_per_thread(parts: int, vectors: int) -> int:
    return 1 if vectors == 1 else 4 // parts


def dense_kernel(dtype: np.dtype, parts: int, width: int, vectors: int) -> tuple[str, str]:
    shape = f"{1 << (vectors - 1).bit_length()},{rows_per_thread(parts, vectors)}"
    return "ordered_dense.cu", f"ordered_dense<{_C_TYPES[dtype.char]},{parts},{width},{shape}>"


def csr_kernel(dtype: np.dtype, parts: int, vectors: int) -> tuple[str, str]:
    return "ordered_csr.cu", f"ordered_csr<{_C_TYPES[dtype.char]},{parts},{_C_BOOLS[vectors > 1]}>"


def gather_kernel(dtype: np.dtype, parts: int, sparse_blocks: bool) -> tuple[str, str]:
    arguments = f"{_C_TYPES[dtype.char]},{parts},{_C_BOOLS[sparse_blocks]}"
    return "ordered_gather.cu", f"ordered_gather<{arguments}>"


def tiles_kernel(dtype: np.dtype, parts: int) -> tuple[str, str]:
    return "ordered_tiles.cu", f"ordered_tiles<{_C_TYPES[dtype.char]},{parts}>"


def term_row_bytes(vectors: int) -> list[int]:
    """How much of a row one thread may take, ascending. Its sums must fit in the registers."""
    return sorted({64, 256 >> (vectors - 1).bit_length()})


def dense_terms_kernel(
    dtype: np.dtype, parts: int, width: int, vectors: int, row_bytes: int
) -> tuple[str, str]:
    shape = f"{1 << (vectors - 1).bit_length()},{row_bytes}"
    return "terms_dense.cu", f"terms_dense<{_C_TYPES[dtype.char]},{parts},{width},{shape}>"


def csr_terms_kernel(dtype: np.dtype, parts: int) -> tuple[str, str]:
    return "terms_csr.cu", f"terms_csr<{_C_TYPES[dtype.char]},{parts}>"


def all_kernels() -> set[tuple[str, str]]:
    """Every (file, instantiation) that the functions above can name."""
    kernels = set()
    for dtype in map(np.dtype, _C_TYPES):
        for width in {pack_width(dtype, alignment) for alignment in range(16)}:
            kernels.add(row_sums_kernel(dtype, width))
            for outputs, column_scales in product(MIX_OUTPUTS, (False, True)):
                kernels.add(mix_kernel(dtype, outputs, width, column_scales))
            for parts, vectors in product((1, 2), range(1, DENSE_VECTORS + 1)):
                kernels.add(dense_kernel(dtype, parts, max(parts, width), vectors))
                kernels.add(csr_kernel(dtype, parts, vectors))
                for size in term_row_bytes(vectors):
                    kernels.add(dense_terms_kernel(dtype, parts, max(parts, width), vectors, size))
        for parts, sparse_blocks in product((1, 2), (False, True)):
            kernels.add(gather_kernel(dtype, parts, sparse_blocks))
            kernels.add(tiles_kernel(dtype, parts))
            kernels.add(csr_terms_kernel(dtype, parts))
    return kernels
