"""Quantizing within the step before it, for inference. The results have no gradient."""

from torch import Tensor

from lowbit._recipe import Recipe, resolve
from lowbit.torch import _ops
from lowbit.torch._ops import eager, ops
from lowbit.torch._tensor import QuantizedTensor, from_results


def _text(recipe: str | Recipe, **tensors: object) -> str:
    for name, value in tensors.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} is of type {type(value).__name__}, need a tensor")
    return recipe if isinstance(recipe, str) else resolve(recipe).json


def rms_norm_quantize(
    x: Tensor, weight: Tensor, recipe: str | Recipe = "fp8", *, epsilon: float = 1e-6, residual: Tensor | None = None
) -> QuantizedTensor:
    """Quantizes Llama's RMSNorm of x. If there is a residual, x is added to it in place, and that sum is normalized."""
    text = _text(recipe, x=x, weight=weight)
    parts = (_ops.rms_norm_quantize if eager(x) else ops.rms_norm_quantize)(x, weight, residual, epsilon, text)
    return from_results(QuantizedTensor, text, x.shape, x.dtype, parts if parts[2].ndim != 1 else parts[:2])


def swiglu_quantize(gate: Tensor, up: Tensor | None = None, recipe: str | Recipe = "fp8") -> QuantizedTensor:
    """Quantizes silu(gate) * up. Without `up`, it is the second half of gate's last dimension."""
    text = _text(recipe, gate=gate, up=gate if up is None else up)
    parts = (_ops.swiglu_quantize if eager(gate) else ops.swiglu_quantize)(gate, up, text)
    return from_results(QuantizedTensor, text, _ops.gated_shape(gate, up), gate.dtype, parts)
