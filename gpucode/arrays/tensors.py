"""PyTorch tensors as operands and as results. Import this only once the caller has shown one."""

from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from gpucode.compute.arrays import Array, Matrix, gpu_index
from gpucode.compute.devices import backend_holding


def check_is_array(tensor: torch.Tensor, name: str) -> None:
    dtype = tensor.dtype
    if isinstance(tensor, torch.masked.MaskedTensor):
        cause, remedy = "has a mask, which would be lost", "to_tensor(0)"
    elif tensor.is_nested:
        cause, remedy = "is a nested tensor", "to_padded_tensor(0)"
    elif tensor.layout != torch.strided:
        cause = f"has the layout {tensor.layout}"
        remedy = "to_dense(), or a SciPy or CuPy sparse matrix of its entries"
    elif tensor.is_quantized:
        cause, remedy = "is quantized", "dequantize()"
    elif dtype.is_floating_point and dtype.itemsize < 2:
        cause, remedy = f"is {dtype}, which NumPy lacks", "float()"
    elif dtype == torch.complex32:
        cause, remedy = f"is {dtype}, which NumPy lacks", "cfloat()"
    else:
        return
    raise TypeError(f"{name} {cause}: pass {name}.{remedy}")


def is_differentiated(tensor: torch.Tensor) -> bool:
    """Whether PyTorch's own product would carry a derivative, backward or forward."""
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    return forward_ad.unpack_dual(tensor).tangent is not None


def as_constant(tensor: torch.Tensor, name: str) -> torch.Tensor:
    """Its values, for a use that has no derivative."""
    check_is_array(tensor, name)
    if is_differentiated(tensor):
        raise ValueError(
            f"{name} requires gradients, which would be lost: pass {name}.detach(), or write "
            f"op @ x, which is differentiable in x"
        )
    return exportable(widened(tensor), name)


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor


def exportable(tensor: torch.Tensor, name: str) -> torch.Tensor:
    """With its values in its memory, which is all that DLPack passes on."""
    if not torch._C._has_storage(tensor):
        raise TypeError(
            f"{name} is wrapped by a transform: only op @ x can be transformed, and not by "
            f"vectorize=True or is_grads_batched=True, but by torch.func, such as its jacrev"
        )
    if tensor.requires_grad:
        tensor = tensor.detach()
    # Autograd also has zeros that take no memory at all.
    is_lazy = tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor()
    return tensor.clone() if is_lazy else tensor


def narrow_dtype(
    given: list[torch.Tensor], wide: torch.dtype, *, has_other_floats: bool = False
) -> torch.dtype | None:
    """What a product that is computed as `wide` is then rounded to; None if it is not."""
    if not (given and wide.is_floating_point):
        return None
    device = "cuda" if any(tensor.is_cuda for tensor in given) else "cpu"
    if wide != torch.float64 and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    floats = {tensor.dtype for tensor in given if tensor.is_floating_point()}
    return torch.bfloat16 if floats == {torch.bfloat16} and not has_other_floats else None


def from_array(array: Array, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Contiguous, as PyTorch's own products are, so that `view` takes it."""
    if isinstance(array, np.ndarray):
        tensor = torch.from_numpy(np.asarray(array, order="C"))
        return tensor.to(dtype) if dtype else tensor
    # Not a view: CuPy would reuse the memory without waiting for PyTorch's streams to read it.
    dtype = dtype or _torch_dtype(array.dtype)
    return _write(torch.empty(array.shape, dtype=dtype, device=f"cuda:{gpu_index(array)}"), array)


def _write(tensor: torch.Tensor, array: Array) -> torch.Tensor:
    if isinstance(array, np.ndarray):
        return tensor.copy_(torch.from_numpy(array))
    if array.size:
        with backend_holding(array).active():
            tensor.copy_(torch.from_dlpack(array))
        torch.cuda.current_stream(gpu_index(array)).synchronize()  # `array` is about to be freed.
    return tensor


def _torch_dtype(dtype: np.dtype) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


class TensorDestination:
    """Made on the caller's thread, as autocast and the current stream are that thread's."""

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: np.dtype,
        given: tuple[Any, ...],
        accepted: tuple[Matrix, ...],
        out: torch.Tensor | None,
    ) -> None:
        has_other_floats = any(
            array.dtype.kind == "f" and not isinstance(operand, torch.Tensor)
            for operand, array in zip(given, accepted, strict=True)
        )
        tensors = [operand for operand in given if isinstance(operand, torch.Tensor)]
        wide = _torch_dtype(dtype)
        self._narrow = narrow_dtype(tensors, wide, has_other_floats=has_other_floats)
        self._out, self._stream = out, None
        if out is not None:
            self._check_out(out, shape, wide)
        elif gpus := [index for index in map(gpu_index, accepted) if index is not None]:
            self._stream = torch.cuda.current_stream(gpus[0])

    def _check_out(self, out: torch.Tensor, shape: tuple[int, ...], wide: torch.dtype) -> None:
        check_is_array(out, "out")
        if is_differentiated(out):
            raise ValueError("out requires gradients, which out= cannot record: omit out")
        if out.shape != shape or out.dtype not in (wide, self._narrow):
            raise ValueError(
                f"out is {out.dtype} of shape {tuple(out.shape)}, "
                f"but the product is {self._narrow or wide} of shape {shape}"
            )
        if out.numel() and any(n > 1 and not out.stride(i) for i, n in enumerate(shape)):
            raise ValueError("out is broadcast, so its entries share memory: pass a copy of it")

    def deliver(self, product: Array) -> torch.Tensor:
        if self._out is not None:
            return _write(self._out, product)
        if self._stream is None:
            return from_array(product, self._narrow)
        with backend_holding(product).active(), torch.cuda.stream(self._stream):
            return from_array(product, self._narrow)
