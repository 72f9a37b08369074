"""What PyTorch's operators do with a QuantizedTensor."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from lowbit.torch import _ops, _packed
from lowbit.torch._ops import DENSE, eager, ops

if TYPE_CHECKING:
    from lowbit.torch._tensor import QuantizedTensor

aten = torch.ops.aten


def is_quantized(value: object) -> bool:
    return isinstance(value, Tensor) and hasattr(value, "_recipe")


def dispatch(quantized: "type[QuantizedTensor]", operator: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    special = _SPECIAL.get(operator)
    result = special(*arguments, **keywords) if special else NotImplemented
    if result is NotImplemented and operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        result = operator.decompose(*arguments, **keywords)  # autograd has done so already, except in inference mode
    if result is not NotImplemented:
        return result
    if torch.Tag.inplace_view in operator.tags and is_quantized(arguments[0]):
        return _move_window(operator, arguments, keywords)
    if operator.is_view and operator is not aten.view.dtype and is_quantized(arguments[0]):
        return _view(operator, arguments, keywords)
    return _on_values(quantized, operator, arguments, keywords)


def _view(operator: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    q, *rest = arguments
    rows, cols = q._stored_shape()
    stand_in = torch.empty(rows * cols, dtype=q.dtype, device="meta").as_strided(q.shape, q.stride(), q.storage_offset())
    layouts = operator(stand_in, *rest, **keywords)
    # A view shares its base's version counter, which an inference tensor cannot hold.
    with torch.inference_mode(False) if torch.is_inference_mode_enabled() and not q.is_inference() else nullcontext():
        views = tree_map_only(Tensor, lambda t: q._window(t.shape, t.stride(), t.storage_offset()), layouts)
    return return_and_correct_aliasing(operator, arguments, keywords, views)


def _move_window(operator: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    if operator.overloadpacket in (aten.resize_, aten.resize_as_, aten.set_):
        raise TypeError(f"a QuantizedTensor does not support {operator.overloadpacket.__name__}; assign to its .data")
    q = return_and_correct_aliasing(operator, arguments, keywords, arguments[0])
    q._note_window()
    return q


def _on_values(quantized: "type[QuantizedTensor]", operator: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Runs an operator on the dequantized values, and stores those that it wrote."""
    values: dict[int, Tensor] = {}

    def decode(q: "QuantizedTensor") -> Tensor:
        if id(q) not in values:
            values[id(q)] = q._decoded(q.dtype)
        return values[id(q)]

    dense_arguments, dense_keywords = tree_map_only(quantized, decode, (arguments, keywords))
    result = operator(*dense_arguments, **dense_keywords)
    if not operator._schema.is_mutable:
        return result
    written = {}
    for position, parameter in enumerate(operator._schema.arguments):
        if parameter.alias_info is not None and parameter.alias_info.is_write:
            for q in tree_leaves(arguments[position] if position < len(arguments) else keywords.get(parameter.name)):
                if isinstance(q, quantized):
                    if values[id(q)].shape != q.shape:
                        raise ValueError(f"{parameter.name} has the shape {list(q.shape)}, need {list(values[id(q)].shape)}")
                    q._write(values[id(q)])
                    written[id(values[id(q)])] = q
    return tree_map_only(Tensor, lambda t: written.get(id(t), t), result)


def _clone(q: "QuantizedTensor", memory_format: torch.memory_format | None = None) -> Any:
    if memory_format not in (None, torch.preserve_format, torch.contiguous_format):
        return NotImplemented
    if q._whole:
        return q._transformed(torch.clone, q.dtype)
    parts = q._parts()
    if parts is None:
        return NotImplemented
    copies: Any = [None if part is None else part.clone(memory_format=torch.contiguous_format) for part in parts]
    return q._over(q.shape, copies)


def _to_copy(
    q: "QuantizedTensor", dtype: torch.dtype | None = None, device: torch.device | None = None, non_blocking: bool = False, **rest: Any
) -> Any:
    if (dtype or q.dtype) not in DENSE or rest.get("memory_format") not in (None, torch.preserve_format) or rest.get("pin_memory"):
        return NotImplemented
    return q._transformed(lambda plane: plane.to(device or q.device, non_blocking=non_blocking, copy=True), dtype or q.dtype)


def _empty_like(q: "QuantizedTensor", dtype: torch.dtype | None = None, device: torch.device | None = None, **rest: Any) -> Any:
    """Keeps a weight quantized when Module.to_empty takes it off the meta device."""
    if not q.is_meta or dtype is not None or device is None or device.type == "meta":
        return NotImplemented
    return q._transformed(lambda plane: torch.empty_like(plane, device=device), q.dtype)


def _copy_(dst: Any, src: Any, non_blocking: bool = False) -> Any:
    """Moves codes and scales as they are if it can, since quantizing twice need not give the same ones."""
    if type(dst) is not type(src) or dst._recipe != src._recipe or dst._padding != src._padding:
        return NotImplemented
    names = dst.__tensor_flatten__()[0]
    rows, cols = dst._stored_shape()
    alike = (dst.shape, dst.stride(), dst.storage_offset()) == (src.shape, src.stride(), src.storage_offset()) or (
        dst._whole and src._whole
    )
    if not alike or dst.shape != src.shape or dst.numel() != rows * cols or src._stored_shape() != (rows, cols):
        return NotImplemented
    if names != src.__tensor_flatten__()[0] or dst._scales.dtype != src._scales.dtype:
        return NotImplemented
    for name in names:
        plane = getattr(dst, name)
        plane.copy_(getattr(src, name).view(plane.dtype).view(plane.shape), non_blocking)
    if eager(dst._codes):
        _packed.forget(dst._codes)
    return dst


def _linear(x: Any, weight: Any, bias: Any = None) -> Any:
    parts = weight._parts() if is_quantized(weight) and weight.ndim == 2 else None
    if parts is None or x.dtype not in DENSE or x.ndim == 0 or x.shape[-1] != weight.shape[1]:
        return NotImplemented
    x, bias = (t._decoded(t.dtype) if is_quantized(t) else t for t in (x, bias))
    multiply: Any = _ops.linear if eager(x) and eager(parts[0]) else ops.linear
    # A bias is packed with the weight, unless it is being trained.
    if bias is None or (bias.shape == weight.shape[:1] and not (bias.requires_grad and torch.is_grad_enabled())):
        return multiply(x, weight._recipe, *parts, bias, x.dtype)
    return multiply(x, weight._recipe, *parts, None, x.dtype).add_(bias)


def _addmm(bias: Tensor | None, x: Tensor, other: Any, beta: float = 1, alpha: float = 1) -> Any:
    if not is_quantized(other) or other.ndim != 2 or x.ndim != 2 or beta != 1 or alpha != 1:
        return NotImplemented
    return _linear(x, other._window(other.shape[::-1], other.stride()[::-1], other.storage_offset()), bias)


_SPECIAL: dict[Any, Callable[..., Any]] = {
    aten.clone.default: _clone,
    aten._to_copy.default: _to_copy,
    aten.empty_like.default: _empty_like,
    aten.copy_.default: _copy_,
    aten.dequantize.self: lambda q: q._decoded(q.dtype).contiguous(),
    aten._unsafe_view.default: lambda q, shape: _view(aten.view.default, (q, shape), {}),
    aten.linear.default: _linear,
    aten.addmm.default: _addmm,
    aten.mm.default: lambda x, other: _addmm(None, x, other),
}
