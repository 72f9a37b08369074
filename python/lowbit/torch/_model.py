"""Quantizing a model's layers in place."""

from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import TypeVar

from torch import nn

from lowbit._library import renamed
from lowbit._recipe import Recipe, resolve, variant
from lowbit.torch._linear import Linear, training_recipes
from lowbit.torch._tensor import QuantizedTensor, quantize

Model = TypeVar("Model", bound=nn.Module)

_HEADS, _ROUTERS = ("lm_head", "embed_out"), ("gate", "router", "shared_expert_gate")
# A small model's head is most of what a dense step would still read. In this form it moves SmolLM2-135M's
# predictions by a KL divergence of 0.002, and as "int4" by 0.19.
_HEAD_RECIPE = variant("int8", block=(1, 64))


def quantize_(
    model: Model,
    scheme: str | Recipe = "fp8",
    *,
    skip: str | Sequence[str] = (),
    only: str | Sequence[str] = (),
    trainable: bool = False,
    gradient_recipe: str | Recipe | None = None,
) -> Model:
    """Makes the linear layers of a model run on lowbit's kernels, as Linear does, and returns it.

    A pattern matches any run of whole dot-separated parts of a layer's name, as in the command. Unless `only` spells out their
    name, routers stay as they are, and the output head gets INT8 in groups of 64, or stays if the model is to be trained.
    After an error the model is unchanged.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is of type {type(model).__name__}, need a torch.nn.Module")
    if gradient_recipe is not None and not trainable:
        raise ValueError("gradient_recipe needs trainable=True")
    try:
        recipe = resolve(scheme)
    except (TypeError, ValueError) as error:
        raise renamed(error, recipe="scheme") from None
    layers = list(_chosen(model, _patterns(skip, "skip"), _patterns(only, "only")))
    if trainable:
        layers = [(name, layer, is_head) for name, layer, is_head in layers if type(layer) in (nn.Linear, Linear) and not is_head]
    if not layers:
        raise ValueError("model has no linear layer that is left to quantize, or none that skip and only allow")
    if trainable:
        recipes = training_recipes(recipe, gradient_recipe)
        for _, layer, _ in layers:
            layer.__dict__["_recipes"] = recipes
    else:
        weights = {id(layer.weight): _quantized_weight(name, layer, _HEAD_RECIPE if is_head else recipe) for name, layer, is_head in layers}
        for layer, key in [(layer, id(layer.weight)) for _, layer, _ in layers]:
            layer.weight = weights[key]
    for _, layer, _ in layers:
        if type(layer) is nn.Linear:  # a subclass keeps its own forward, whose products find the quantized weight
            layer.__class__ = Linear
    return model


def _patterns(given: str | Sequence[str], name: str) -> list[str]:
    patterns = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"{name} is {given!r}, need a pattern or a list of them")
    return patterns


def _is_transposed(layer: nn.Module) -> bool:
    """GPT-2 and its kin hold [K, N]."""
    return type(layer).__name__ == "Conv1D" and type(layer).__module__.startswith("transformers.")


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns)


def _chosen(model: nn.Module, skip: list[str], only: list[str]) -> Iterator[tuple[str, nn.Module, bool]]:
    """Yields the layers to change, and whether each is to be treated as a head."""
    embeddings = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    head = model.get_output_embeddings() if callable(getattr(model, "get_output_embeddings", None)) else None  # type: ignore[operator]
    spelled_out = {part for pattern in only for part in pattern.split(".")}
    for name, layer in model.named_modules():
        weight, last = layer._parameters.get("weight"), name.rpartition(".")[2]
        if not (isinstance(layer, nn.Linear) or _is_transposed(layer)) or weight is None or isinstance(weight, QuantizedTensor):
            continue
        if (last in spelled_out or last not in _ROUTERS) and not _matches(name, skip) and (not only or _matches(name, only)):
            yield name, layer, last not in spelled_out and (layer is head or id(weight) in embeddings or last in _HEADS)


def _quantized_weight(name: str, layer: nn.Module, recipe: str | Recipe) -> nn.Parameter:
    weight = layer.get_parameter("weight").detach()
    try:
        quantized = quantize(weight.T, recipe).T if _is_transposed(layer) else quantize(weight, recipe)
    except (TypeError, ValueError) as error:
        raise renamed(error, x=f"{name}.weight".lstrip(".")) from None
    return nn.Parameter(quantized, requires_grad=False)
