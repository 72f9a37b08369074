"""Layers: quantized weights for inference, and FP8 products for training."""

from typing import Any

import torch
from torch import Tensor, nn

from lowbit._recipe import Recipe, resolve
from lowbit.torch import _ops
from lowbit.torch._ops import eager, ops
from lowbit.torch._tensor import QuantizedTensor, quantize

_any_autocast, _grad_enabled = torch._C._is_any_autocast_enabled, torch.is_grad_enabled
_TENSOR_CORES = (torch.float8_e4m3fn, torch.float8_e5m2)
_FP8 = ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")


def _checked_input(x: Tensor, weight: Tensor) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"x is of type {type(x).__name__}, need a tensor")
    if weight.ndim != 2:
        raise ValueError(f"weight has the shape {list(weight.shape)}, need [N, K]")
    if x.ndim == 0 or x.shape[-1] != weight.shape[1]:
        raise ValueError(f"x has the shape {list(x.shape)}, need a last dimension of {weight.shape[1]}")
    if x.device != weight.device:
        raise ValueError(f"x is on {x.device}, but the weight is on {weight.device}")
    if _any_autocast() and torch.is_autocast_enabled(x.device.type):
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def _checked_bias(bias: Tensor) -> Tensor:
    if not isinstance(bias, Tensor):
        raise TypeError(f"bias is of type {type(bias).__name__}, need a tensor")
    return _plain(bias)


def linear(x: Tensor, weight: QuantizedTensor, bias: Tensor | None = None) -> Tensor:
    """Is torch.nn.functional.linear, which also runs on lowbit's kernels, without most of its cost in Python. The result has x's dtype.

    A quantized x in INT8 is multiplied as it is, and on a GPU so is one in FP8 by a weight in FP8.
    """
    if bias is not None and type(bias) is not nn.Parameter:
        bias = _checked_bias(bias)
    if type(weight) is QuantizedTensor and eager(x) and weight._whole and not _any_autocast():
        codes, shape, x_shape = weight._codes, weight.shape, x.shape
        usual = codes.ndim == len(shape) == 2 and x_shape and shape[1] == x_shape[-1]
        if usual and not (_grad_enabled() and (x.requires_grad or weight.requires_grad or bias is not None and bias.requires_grad)):
            return _ops.linear(x, weight._recipe, codes, weight._scales, weight._zero_points, weight._global_scale, bias, x.dtype)
    if not isinstance(weight, QuantizedTensor):
        raise TypeError(f"weight is of type {type(weight).__name__}, need a QuantizedTensor")
    x = _checked_input(x, weight)
    if _grad_enabled() and (x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)):
        y = _Frozen.apply(_plain(x), weight)
        return y if bias is None else y + bias.to(y.dtype)
    return _multiply(x, weight, bias)


def _plain(x: Tensor) -> Tensor:
    return x.dequantize() if isinstance(x, QuantizedTensor) else x


def _multiply(x: Tensor, weight: QuantizedTensor, bias: Tensor | None) -> Tensor:
    parts = weight._parts()
    if parts is None:
        return nn.functional.linear(_plain(x), weight.dequantize(x.dtype), bias)
    if isinstance(x, QuantizedTensor) and x._whole and x._codes.ndim == x.ndim and parts[2] is None and parts[3] is None:
        pair, kernels = (x._codes.dtype, parts[0].dtype), _ops if eager(x._codes) else ops
        in_fp8 = x.is_cuda and pair[0] in _TENSOR_CORES and pair[1] in _TENSOR_CORES and x._scales.dtype is parts[1].dtype is torch.float32
        if in_fp8 or pair[0] is torch.int8:
            multiply = kernels.matmul if in_fp8 else kernels.linear_quantized
            y = multiply(x._recipe, x._codes, x._scales, weight._recipe, *parts[:2], x.dtype)
            return y if bias is None else y.add_(bias)
    x = _plain(x)
    return (_ops.linear if eager(x) else ops.linear)(x, weight._recipe, *parts, bias, x.dtype)


def grouped_linear(x: Tensor, weight: QuantizedTensor, counts: Tensor, bias: Tensor | None = None) -> Tensor:
    """Multiplies rows that are sorted by expert, [M, K], by the experts' weights, [E, N, K]. The result has no gradient.

    `counts` has each expert's number of rows, as int32 on x's device. Rows of the result beyond their sum are undefined.
    """
    for name, value, kind, rank in ("x", x, Tensor, 2), ("weight", weight, QuantizedTensor, 3), ("counts", counts, Tensor, 1):
        if not isinstance(value, kind):
            raise TypeError(f"{name} is of type {type(value).__name__}, need a {kind.__name__}")
        if value.ndim != rank:
            raise ValueError(f"{name} has the shape {list(value.shape)}, need {rank} dimensions")
    if x.shape[1] != weight.shape[2]:
        raise ValueError(f"x has the shape {list(x.shape)}, need a last dimension of {weight.shape[2]}")
    x, bias = _plain(x), None if bias is None else _checked_bias(bias)
    return (_ops.grouped_linear if eager(x) else ops.grouped_linear)(x, counts, weight._recipe, *weight._own_parts(), bias)


def _as_matrix(t: Tensor) -> Tensor:
    return t.flatten(0, -2) if t.ndim > 1 else t[None]


class _Frozen(torch.autograd.Function):
    """Has the gradients of the product with the dequantized weight."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: QuantizedTensor) -> Tensor:
        context.save_for_backward(x if weight.requires_grad else None, weight)
        return _multiply(x, weight, None)

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor | None, Tensor | None]:  # type: ignore[override]
        x, weight = context.saved_tensors
        dx = dy @ weight.dequantize(dy.dtype) if context.needs_input_grad[0] else None
        return dx, _as_matrix(dy).T @ _as_matrix(x) if context.needs_input_grad[1] else None


def _product(a: Tensor, a_recipe: str, b: Tensor, b_recipe: str, dtype: torch.dtype) -> Tensor:
    """Returns a @ b.T, after quantizing both in blocks along the axis that it sums over."""
    quantize, matmul = (_ops.quantize, _ops.matmul) if eager(a) else (ops.quantize, ops.matmul)
    a_codes, a_scales = quantize(a, a_recipe)
    b_codes, b_scales = quantize(b, b_recipe)
    return matmul(a_recipe, a_codes, a_scales, b_recipe, b_codes, b_scales, dtype)


class _Training(torch.autograd.Function):
    """Is package linear's TrainingStep."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, recipe: str, gradient_recipe: str) -> Tensor:
        context.save_for_backward(x, weight)
        context.recipes = recipe, gradient_recipe
        return _product(x, recipe, weight, recipe, x.dtype)

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (x, weight), (recipe, gradient_recipe) = context.saved_tensors, context.recipes
        dx = _product(dy, gradient_recipe, weight.T, recipe, x.dtype) if context.needs_input_grad[0] else None
        dw = _product(_as_matrix(dy).T, gradient_recipe, _as_matrix(x).T, recipe, weight.dtype) if context.needs_input_grad[1] else None
        return dx, dw, None, None


def training_recipes(recipe: str | Recipe, gradient_recipe: str | Recipe | None) -> tuple[str, str]:
    forward, backward = resolve(recipe), resolve(gradient_recipe or recipe)
    for name, r in ("recipe", forward), ("gradient_recipe", backward):
        if r.element not in _FP8:
            raise ValueError(f"{name} is {r}, and training needs 8-bit floats, as in 'fp8' or 'mxfp8'")
    return forward.json, backward.json


class Linear(nn.Linear):
    """torch.nn.Linear on lowbit's kernels.

    Its weight is a frozen QuantizedTensor, unless `trainable` is set. Then it stays in full precision, and the three
    products of a training step quantize their operands to FP8: the gradient by `gradient_recipe`, the others by `recipe`.
    """

    _recipes: tuple[str, str]

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: str | Recipe = "fp8",
        trainable: bool = False,
        gradient_recipe: str | Recipe | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self._adopt(self.weight, recipe, trainable, gradient_recipe)

    @classmethod
    def from_dense(
        cls, dense: nn.Linear, recipe: str | Recipe = "fp8", *, trainable: bool = False, gradient_recipe: str | Recipe | None = None
    ) -> "Linear":
        """Returns a layer that shares the bias of `dense`, and if trainable its weight too."""
        layer = cls.__new__(cls)
        nn.Linear.__init__(layer, dense.in_features, dense.out_features, bias=False, device="meta")
        layer.bias = dense.bias
        layer._adopt(dense.weight, recipe, trainable, gradient_recipe)
        return layer.train(dense.training)

    def _adopt(self, weight: Tensor, recipe: str | Recipe, trainable: bool, gradient_recipe: str | Recipe | None) -> None:
        if trainable:
            self._recipes, self.weight = training_recipes(recipe, gradient_recipe), weight
        elif gradient_recipe is not None:
            raise ValueError("gradient_recipe needs trainable=True")
        else:
            self.weight = nn.Parameter(quantize(weight.detach(), recipe), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        own: Any = self._parameters  # Module.__getattr__ takes as long as a small product
        weight, bias = (own["weight"], own["bias"]) if "weight" in own and "bias" in own else (self.weight, self.bias)
        if isinstance(weight, QuantizedTensor):
            return linear(x, weight, bias)
        if not hasattr(self, "_recipes"):  # a dense weight was assigned, as by load_state_dict(assign=True)
            return nn.functional.linear(x, weight, bias)
        y = _Training.apply(_plain(_checked_input(x, weight)), weight, *self._recipes)
        return y if bias is None else y + bias.to(y.dtype)

    def extra_repr(self) -> str:
        if isinstance(self.weight, QuantizedTensor):
            return f"{super().extra_repr()}, recipe={self.weight.recipe}"
        return super().extra_repr() + (f", recipe={resolve(self._recipes[0])}, trainable=True" if hasattr(self, "_recipes") else "")
