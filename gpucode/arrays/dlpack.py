"""PyTorch tensors and other DLPack arrays, as NumPy or CuPy arrays over the same memory."""

import sys
from typing import Any

import numpy as np

from gpucode.compute.arrays import Array, address

_CUDA = 2


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def to_array(value: Any, name: str) -> Array:
    if is_tensor(value):
        from gpucode.arrays import tensors

        value = tensors.as_constant(value, name)
    return view(value, name)


def view(value: Any, name: str) -> Array:
    """CuPy's current stream waits for whatever is still writing it."""
    try:
        if is_tensor(value) and value.is_cpu:  # Asking it by DLPack takes microseconds.
            return np.from_dlpack(value)
        device, index = value.__dlpack_device__()
        if device != _CUDA:
            return np.from_dlpack(value)
        import cupy

        with cupy.cuda.Device(index):
            return cupy.from_dlpack(value)
    except (BufferError, RuntimeError) as error:
        kind = getattr(value, "dtype", type(value).__name__)
        raise TypeError(f"{name} ({kind}) cannot be read as an array: {error}") from None


def to_writable_array(out: Any) -> Array:
    """Writing to it changes `out`, unless its flags say that it is read-only."""
    array = to_array(out, "out")
    # A producer may export a copy, and only recent ones can be asked not to. Two copies differ.
    if array.size and address(to_array(out, "out")) != address(array):
        raise ValueError(
            f"out ({type(out).__name__}) exports only a copy of itself, so it cannot be written: "
            f"pass a NumPy or CuPy array"
        )
    if not isinstance(array, np.ndarray) or array.flags.writeable:
        return array
    if (cause := _why_always_read_only(out)) is None:
        return array
    # The buffer protocol and `__array__` can say what DLPack could not.
    other = np.asarray(out)
    if (address(other), other.shape, other.dtype) != (address(array), array.shape, array.dtype):
        raise ValueError(f"out cannot be written, because {cause}, or pass a NumPy array")
    return other


def _why_always_read_only(producer: Any) -> str | None:
    if np.lib.NumpyVersion(np.__version__) < "2.2.5":
        return f"NumPy {np.__version__} takes no DLPack array as writable: install 2.2.5 or later"
    try:
        if "dltensor_versioned" in repr(producer.__dlpack__(max_version=(1, 0))):
            return None
    except TypeError:
        pass
    return (
        f"{type(producer).__name__} exports DLPack older than 1.0, which cannot say that memory "
        f"is writable: upgrade its library"
    )
