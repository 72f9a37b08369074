"""The tensor subclass: what it stores, and how it is read and written.

Its codes and scales store one matrix. Like any tensor, it is a window on that storage, given by its sizes, strides and
offset, so every view shares the codes and scales whatever the recipe's blocks are.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from lowbit._arrays import Shape, dense_format
from lowbit._library import native, renamed
from lowbit._pytorch import pytorch
from lowbit._quantized import plan
from lowbit._recipe import Recipe, as_matrix, named, resolve
from lowbit.torch import _dispatch, _ops
from lowbit.torch._ops import DENSE, eager, ops
from lowbit.torch._window import Parts, covering_rows, parts_of

Self = TypeVar("Self", bound="QuantizedTensor")

_make_wrapper = Tensor._make_wrapper_subclass


class QuantizedTensor(Tensor):
    """A tensor of float32, float16 or bfloat16 values that are stored as codes and scales.

    Views and copies stay quantized. Other operations act on the values and give plain tensors, and those that write in
    place quantize their result again. Gradients pass straight through the rounding. The constructor's arguments are those
    of lowbit.Quantized, and it shares their memory.
    """

    _PLANES: tuple[str, ...] = ("_codes", "_scales", "_zero_points", "_global_scale")

    _codes: Tensor
    _scales: Tensor
    _zero_points: Tensor | None = None
    _global_scale: Tensor | None = None
    _recipe: str  # as JSON, which torch.load takes with weights_only
    _padding: int = 0  # unused codes at the end of each stored row
    _whole: bool = True  # the window is the stored matrix

    _plan: Any = staticmethod(plan)

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: type[Self],
        recipe: str | Recipe,
        shape: Sequence[int],
        codes: Tensor,
        scales: Tensor,
        zero_points: Tensor | None = None,
        global_scale: Tensor | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> Self:
        recipe = resolve(recipe)
        dense_format(dtype, "dtype")
        for name, part in ("codes", codes), ("scales", scales):
            if not isinstance(part, Tensor):
                raise TypeError(f"{name} is of type {type(part).__name__}, need a tensor")
        recipe._check_codes(codes.shape, shape)
        return _assemble(cls, recipe, shape, dtype, codes.contiguous(), scales.contiguous(), zero_points, global_scale)

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass

    @property
    def recipe(self) -> Recipe:
        return named(self._recipe)

    @property
    def codes(self) -> Tensor:
        """As lowbit.Quantized has them. A view that cuts through blocks has no codes and scales of its own, and raises ValueError."""
        return self._own_parts()[0]

    @property
    def scales(self) -> Tensor:
        return self._own_parts()[1]

    @property
    def zero_points(self) -> Tensor | None:
        return self._own_parts()[2]

    @property
    def global_scale(self) -> Tensor | None:
        return self._global_scale

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """Returns the values as a plain tensor, of this tensor's dtype unless another is given."""
        if dtype is not None and dtype not in DENSE:
            raise TypeError(f"dtype is {dtype}, need float32, float16 or bfloat16")
        if self.requires_grad and torch.is_grad_enabled():
            return _Dequantize.apply(self, dtype or self.dtype)
        return self._decoded(dtype or self.dtype).contiguous()

    def quantize_(self: Self, tensor: Tensor, *, noop_flag: Tensor | None = None) -> Self:
        """Stores new values, unless noop_flag is not zero. That is one float32 or int32, and is read on the device."""
        if not isinstance(tensor, Tensor):
            raise TypeError(f"tensor is of type {type(tensor).__name__}, need a tensor")
        if tensor.shape != self.shape:
            raise ValueError(f"tensor has the shape {list(tensor.shape)}, need {list(self.shape)}")
        if isinstance(tensor, QuantizedTensor):
            tensor = tensor._decoded(tensor.dtype)
        try:
            self._write(tensor.detach(), noop_flag)
        except (TypeError, ValueError) as error:
            raise renamed(error, x="tensor", noop="noop_flag") from None
        torch.autograd.graph.increment_version(self)
        return self

    def _get_data(self) -> Tensor:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined]

    def _set_data(self, tensor: Tensor) -> None:
        """Takes the shape and dtype of a tensor. A plain one is quantized; a quantized one shares its codes and scales."""
        if not isinstance(tensor, QuantizedTensor):
            tensor = self._quantize_alike(tensor.detach())
        elif type(tensor) is not type(self):
            tensor = self._quantize_alike(tensor.detach().dequantize())
        Tensor.data.__set__(self, tensor.detach())  # type: ignore[attr-defined]
        self.__dict__ = tensor._state() | {name: value for name, value in self.__dict__.items() if name == "_is_param"}

    data = property(_get_data, _set_data)  # type: ignore[assignment]

    def numpy(self, *, force: bool = False) -> Any:
        return self.dequantize().numpy(force=force)

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if self.ndim == 0 and not self.is_meta else super().__format__(format_spec)

    # PyTorch's own forms of the next three use the wrapper's storage, which has no memory.

    def __dlpack__(self, **options: Any) -> Any:  # type: ignore[override]
        """Exports a copy of the values."""
        if options.get("copy") is False:
            raise BufferError("a QuantizedTensor has no values in memory to share; export its codes and scales")
        return self.dequantize().__dlpack__(**options)

    def share_memory_(self: Self) -> Self:
        for name in self.__tensor_flatten__()[0]:
            getattr(self, name).share_memory_()
        return self

    def is_shared(self) -> bool:
        return all(getattr(self, name).is_shared() for name in self.__tensor_flatten__()[0])

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({dense_format(self.dtype, 'dtype')}{list(self.shape)} as {self.recipe}, device={self.device})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        state = self._state() | ({"_is_param": True} if isinstance(self, torch.nn.Parameter) else {})
        return _restore, (type(self), tuple(self.shape), self.stride(), self.storage_offset(), self.dtype, self.requires_grad, state)

    def __deepcopy__(self: Self, memo: dict[int, Any]) -> Self:
        duplicate = self._window(self.shape, self.stride(), self.storage_offset())
        duplicate.__dict__ = copy.deepcopy(self.__dict__, memo)
        duplicate.requires_grad_(self.requires_grad)
        duplicate.grad = copy.deepcopy(self.grad, memo) if self.is_leaf else None
        return duplicate

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        planes = [name for name in self._PLANES if getattr(self, name) is not None]
        return planes, (type(self), self._recipe, self._padding, self._whole, self.dtype, 0 if self._whole else self.storage_offset())

    def _stable_hash_for_caching(self) -> str:
        """Tells torch.compile's cache which tensors can share a graph."""
        names, details = self.__tensor_flatten__()
        tensors = self, *(getattr(self, name) for name in names)
        return repr([names, details, self.requires_grad, *((t.shape, t.stride(), t.dtype, t.device) for t in tensors)])

    @staticmethod
    def __tensor_unflatten__(planes: dict[str, Tensor], details: Any, shape: Sequence[int], strides: Sequence[int]) -> "QuantizedTensor":
        cls, recipe, padding, whole, dtype, offset = details
        q = _make_wrapper(cls, shape, strides, offset, dtype=dtype, device=planes["_codes"].device)
        q.__dict__.update(planes, _recipe=recipe, _padding=padding, _whole=whole)
        return q

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:  # type: ignore[override]
        return _dispatch.dispatch(QuantizedTensor, operator, arguments, keywords or {})

    def _state(self) -> dict[str, Any]:
        """Returns what views share: not what PyTorch and others note on a parameter."""
        shared = *self._PLANES, "_recipe", "_padding", "_whole", "_quantizer"
        return {name: value for name, value in self.__dict__.items() if name in shared}

    def _stored_shape(self) -> tuple[int, int]:
        rows, row_bytes = as_matrix(self._codes.shape)
        return rows, row_bytes * self.recipe._per_byte - self._padding

    def _note_window(self) -> None:
        self._whole = bool(self.is_contiguous() and self.storage_offset() == 0 and as_matrix(self.shape) == self._stored_shape())

    def _window(self: Self, shape: Sequence[int], strides: Sequence[int], offset: Any) -> Self:
        q = _make_wrapper(type(self), shape, strides, offset, dtype=self.dtype, device=self.device)
        q.__dict__.update(self._state())
        q._note_window()
        return q

    def _transformed(self: Self, change: Callable[[Tensor], Tensor], dtype: torch.dtype) -> Self:
        """Returns the same window on changed copies of the codes and scales."""
        planes = {name: change(getattr(self, name)) for name in self.__tensor_flatten__()[0]}
        q = _make_wrapper(type(self), self.shape, self.stride(), self.storage_offset(), dtype=dtype, device=planes["_codes"].device)
        q.__dict__.update(self._state(), **planes)
        return q

    def _over(self: Self, shape: Sequence[int], parts: Parts) -> Self:
        q = _assemble(type(self), self.recipe, shape, self.dtype, *parts)
        if "_quantizer" in self.__dict__:
            q.__dict__["_quantizer"] = self.__dict__["_quantizer"]
        return q

    def _own_parts(self) -> Parts:
        parts = self._parts()
        if parts is None:
            raise ValueError(f"this view cuts through the blocks of {self.recipe}; dequantize it, or take the codes of its base")
        return parts

    def _parts(self) -> Parts | None:
        """Returns the codes and scales of just the window, unless it cuts through blocks."""
        if not self._whole:
            return parts_of(self)
        codes = self._codes
        if not (codes.ndim == 2 == self.ndim or codes.shape[:-1] == self.shape[:-1]):
            codes = codes.view(self.recipe._shapes(self.shape)[0])
        return codes, self._scales, self._zero_points, self._global_scale

    def _rows_stand_alone(self) -> bool:
        """Reports whether quantizing some rows again leaves the others valid."""
        return self.recipe.block[0] > 0 and self._global_scale is None

    def _decoded(self, dtype: torch.dtype) -> Tensor:
        """Returns the values with the window's strides, and no gradient."""
        if not self._whole:
            rows, offset = covering_rows(self)
            return rows._decoded(dtype).as_strided(self.shape, self.stride(), offset)
        codes, shape = self._codes, self.shape
        dequantize = _ops.dequantize if eager(codes) else ops.dequantize
        values = dequantize(self._recipe, shape[-1] if shape else 1, codes, self._scales, self._zero_points, self._global_scale, dtype)
        return values if values.shape == shape else values.view(shape)

    def _write(self, values: Tensor, noop: Tensor | None = None) -> None:
        if self.numel() == 0:
            return
        if self._whole:
            return self._store(values.to(self.device), noop)
        rows, offset = covering_rows(self, to_write=True)
        merged = rows._decoded(self.dtype)
        merged.as_strided(self.shape, self.stride(), offset).copy_(values)
        rows._store(merged, noop)

    def _store(self, values: Tensor, noop: Tensor | None, given: Tensor | None = None, amax: Tensor | None = None) -> None:
        """Quantizes values into the whole stored matrix."""
        if self.recipe.scale_format is None:
            values = values.to(self._scales.dtype)
        quantize_into = _ops.quantize_into if eager(self._codes) else ops.quantize_into
        quantize_into(values, self._recipe, self._codes, self._scales, self._zero_points, self._global_scale, given, amax, noop)

    def _quantize_alike(self, tensor: Tensor) -> "QuantizedTensor":
        return quantize_as(type(self), tensor, self._recipe)


def _restore(
    cls: type[Self], shape: Shape, strides: Shape, offset: int, dtype: torch.dtype, requires_grad: bool, state: dict[str, Any]
) -> Self:
    """Saved files hold this function's name and arguments, and the keys of the state."""
    q = _make_wrapper(cls, shape, strides, offset, dtype=dtype, device=state["_codes"].device, requires_grad=requires_grad)
    q.__dict__.update(state)
    return q


def savable(module: str, *things: Any) -> None:
    """Lets torch.load take classes and functions with weights_only, under the name of a public module."""
    for thing in things:
        thing.__module__ = module
    torch.serialization.add_safe_globals(list(things))


savable("lowbit.torch", QuantizedTensor, _restore)


def _assemble(
    cls: type[Self],
    recipe: Recipe,
    shape: Sequence[int],
    dtype: torch.dtype,
    codes: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    global_scale: Tensor | None,
) -> Self:
    q = _make_wrapper(cls, shape, dtype=dtype, device=codes.device)
    q._codes, q._scales, q._recipe = codes, scales, recipe.json
    if recipe._per_byte > 1:
        q._padding = int(-(shape[-1] if shape else 1) % recipe._per_byte)
    if zero_points is not None:
        q._zero_points = zero_points.contiguous()
    if global_scale is not None:
        q._global_scale = global_scale
    return q


def quantize(x: Tensor, recipe: str | Recipe = "fp8") -> QuantizedTensor:
    """Quantizes x, which is float32, float16 or bfloat16, on its device. Its gradient is that of the result."""
    text = recipe if isinstance(recipe, str) else resolve(recipe).json
    if type(x) is not Tensor:
        if not isinstance(x, Tensor):
            raise TypeError(f"x is of type {type(x).__name__}, need a tensor")
        x = x.dequantize() if isinstance(x, QuantizedTensor) else x
    if x.requires_grad and torch.is_grad_enabled():
        return _Quantize.apply(x, text)
    try:
        return quantize_as(QuantizedTensor, x, text)
    except RuntimeError:
        pytorch.take(x, "x")  # which names a sparse or nested tensor
        raise


def from_results(cls: type[Self], recipe: str, shape: Sequence[int], dtype: torch.dtype, parts: Sequence[Tensor]) -> Self:
    """Takes the list that an operator returned."""
    codes, scales, *extra = parts
    zero_points = extra.pop() if extra and extra[0].dtype is torch.uint8 else None
    arguments = codes, scales, zero_points, extra[0] if extra else None
    if cls is QuantizedTensor and torch.compiler.is_dynamo_compiling():  # which can record only this way to make one
        return QuantizedTensor(recipe, shape, *arguments, dtype)  # type: ignore[return-value]
    return _assemble(cls, named(recipe), shape, dtype, *arguments)


def quantize_as(cls: type[Self], x: Tensor, recipe: str, given: Tensor | None = None, amax: Tensor | None = None) -> Self:
    """Ignores gradients. `given` and `amax` are those of lowbit_state."""
    if not eager(x):
        parts = ops.quantize(x, recipe, given)
        if amax is not None:  # which only this operator writes
            ops.quantize_into(x, recipe, *parts, None, None, given, amax, None)
        return from_results(cls, recipe, x.shape, x.dtype, parts)
    shape, dtype, device = x.shape, x.dtype, x.device
    r, _, _, new_codes, new_scales, new_zero_points, new_global_scale = cls._plan(pytorch, recipe, shape, dtype, device)
    q = _make_wrapper(cls, shape, dtype=dtype, device=device)
    q._recipe, q._codes, q._scales = r.json, (codes := new_codes()), (scales := new_scales())
    zero_points = global_scale = None
    if r._per_byte > 1:  # as all with zero points or a global scale are
        q._padding = -(shape[-1] if shape else 1) % r._per_byte
        q._zero_points, q._global_scale = zero_points, global_scale = (
            new_zero_points and new_zero_points(),
            new_global_scale and new_global_scale(),
        )
    native.quantize(pytorch.threads(), pytorch.team, x.contiguous(), r._handle, codes, scales, zero_points, global_scale, given, amax, None)
    return q


class _Quantize(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, recipe: str) -> QuantizedTensor:
        return quantize_as(QuantizedTensor, x, recipe)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return gradient, None


class _Dequantize(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, q: QuantizedTensor, dtype: torch.dtype) -> Tensor:
        values = q._decoded(dtype)
        return values if q._whole and values._base is None else values.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return gradient, None
