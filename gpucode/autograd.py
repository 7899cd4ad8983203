"""Products of operators with PyTorch tensors, and their derivatives. It imports PyTorch."""

from typing import TYPE_CHECKING, Any

import torch

from gpucode.arrays import dlpack, operands, tensors
from gpucode.compute.arrays import Array
from gpucode.compute.devices import backend_holding

if TYPE_CHECKING:
    from gpucode.operator_algebra import BaseOperator


def multiply(operator: "BaseOperator", method: str, x: torch.Tensor, out: Any) -> Any:
    """What SciPy's `method` means. For "rdot", `operator` is already the transpose."""
    if torch.compiler.is_compiling():  # It would trace the master's NumPy calls as its own.
        return torch.compiler.disable(multiply)(operator, method, x, out)
    tensors.check_is_array(x, "x")
    axis = _summed_axis(operator, method, tuple(x.shape))
    if out is not None:
        return _multiply_into(out, operator, x, axis)
    product = _product(operator, tensors.widened(x), axis)
    narrow = tensors.narrow_dtype([x], product.dtype)
    return product.to(narrow) if narrow else product


def _summed_axis(operator: "BaseOperator", method: str, shape: tuple[int, ...]) -> int:
    """It counts from the end, so that leading axes can be added."""
    length = operator.shape[1]
    if method == "matvec" or (method == "matmat" and len(shape) < 2):
        operator._rules.result_shape(method, shape)
        return -1 if shape[-1] == length else -2
    axis = -1 if method == "rdot" or len(shape) < 2 else -2
    if not shape or shape[axis] != length:
        block = f"(..., k, {length})" if method == "rdot" else f"(..., {length}, k)"
        raise ValueError(
            f"the shapes do not match: x is {shape}, but this product takes ({length},) or {block}"
        )
    return axis


def _multiply_into(out: Any, operator: "BaseOperator", x: torch.Tensor, axis: int) -> Any:
    if tensors.is_differentiated(x):
        raise ValueError(
            "x requires gradients, which out= cannot record: omit out, or pass x.detach()"
        )
    array, shape = dlpack.to_array(x, "x"), list(x.shape)
    shape[axis] = operator.shape[0]
    dtype = operator._result_dtype(array)
    destination = operands.Destination(tuple(shape), dtype, (x,), (array,), out)
    return destination.deliver(_apply(operator, array, axis))


def _apply(operator: "BaseOperator", array: Array, axis: int) -> Array:
    if array.ndim + axis == 0:  # A vector or columns, which have the quickest way.
        return operator @ array
    return backend_holding(array).adopt(operator._apply_along(array, axis))


def _product(operator: "BaseOperator", x: torch.Tensor, axis: int) -> torch.Tensor:
    # `apply` takes as long as a short product, even when it has nothing to record.
    if torch._C._are_functorch_transforms_active() or tensors.is_differentiated(x):
        return _Product.apply(operator, x, axis)
    return _Product.forward(operator, x, axis)


class _Product(torch.autograd.Function):
    """It is linear, so each derivative is another such product, and no tensor is saved.

    PyTorch runs the backward pass of CUDA tensors on a thread of its own. Nothing here depends on
    the thread: DLPack orders CuPy's stream after PyTorch's, and the result is complete on return.
    """

    @staticmethod
    def forward(operator: "BaseOperator", x: torch.Tensor, axis: int) -> torch.Tensor:
        array = dlpack.view(tensors.exportable(x, "x"), "x")
        return tensors.from_array(_apply(operator, array, axis))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        ctx.operator, x, ctx.axis = inputs
        ctx.is_complex = x.is_complex()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, torch.Tensor, None]:
        pulled = _product(ctx.operator.H, gradient, ctx.axis)
        return None, pulled if ctx.is_complex else pulled.real, None

    @staticmethod
    def jvp(ctx: Any, _operator: None, tangent: torch.Tensor, _axis: None) -> torch.Tensor:
        return _product(ctx.operator, tangent, ctx.axis)

    @staticmethod
    def vmap(
        _info: Any, mapped: tuple[Any, ...], operator: "BaseOperator", x: torch.Tensor, axis: int
    ) -> tuple[torch.Tensor, int]:
        return _product(operator, x.movedim(mapped[1], 0), axis), 0
