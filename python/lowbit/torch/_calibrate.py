"""Calibrating any model: PyTorch runs it, and the library gathers the statistics and solves."""

import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lowbit._convert import keywords_of, listed, path_bytes, rule_list
from lowbit._library import native, renamed
from lowbit._recipe import encode_options
from lowbit.torch._sites import Site, find_sites
from lowbit.torch._streams import Seen, Streams, on_cpu
from lowbit.torch._tensor import QuantizedTensor

_WEIGHT_FILES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx", ".ot", ".tflite", ".index.json")


class Calibration:
    """The codes that `calibrate` chose. Until it is dropped, a dense copy of the model lies in the folder for temporary files."""

    def __init__(self, model: nn.Module, options: dict[str, Any]) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="lowbit-")
        source = Path(self._folder.name, Path(str(getattr(model, "name_or_path", ""))).name.strip(".") or type(model).__name__)
        source = _save_dense(model, source)
        try:
            self._handle = native.calibration_open(os.fsencode(source), encode_options(options))
        except TypeError as error:
            raise renamed(error, **keywords_of(options)) from None

    def save(self, dst: str | os.PathLike[str], *, force: bool = False) -> dict[str, Any]:
        """Writes the model as `lowbit quantize` does, and returns its report.

        A model of transformers gives a folder. Any other gives one file, whose name must end in ".safetensors".
        """
        options = encode_options({"Force": force, "Threads": torch.get_num_threads()})
        report: dict[str, Any] = json.loads(native.calibration_write(self._handle, path_bytes(dst, "dst"), options, lambda *_: None))
        for message in report["warnings"]:
            warnings.warn(message, stacklevel=2)
        return report

    def _fit(self, streams: Streams, sites: Sequence[Site]) -> None:
        """Solves the layers of one round. Those of each expert share an input, as do those of no expert."""
        stages: dict[int | None, list[Site]] = {}
        for site in sites:
            stages.setdefault(site.expert, []).append(site)
        for mask, original, quantized in streams.watch([stage[0] for stage in stages.values()]):
            for stage in stages.values():
                if stage[0] in quantized:
                    self._add(stage, mask, original.get(stage[0]), quantized[stage[0]])
        for stage in stages.values():
            out = torch.empty(sum(len(site.weight) for site in stage), stage[0].weight.shape[1], dtype=torch.float32, device="cpu")
            layers = torch.tensor([layer for site in stage for layer in site.layers], dtype=torch.int32, device="cpu")
            native.calibration_solve(torch.get_num_threads(), 0, self._handle, layers, out)
            for site, values in zip(stage, out.split([len(site.weight) for site in stage]), strict=True):
                streams.replace(site, values)

    def _add(self, stage: Sequence[Site], mask: torch.Tensor | None, original: Seen | None, seen: Seen) -> None:
        shape = seen.inputs.shape[:-1]
        aims: list[torch.Tensor | None] = [None] * 4
        if original is not None and original.sums is not None and seen.addends is not None and len(stage) == len(stage[0].layers) == 1:
            aims = [None, original.sums, seen.addends, seen.bias]
        elif original is not None:
            aims = [original.inputs, None, None, None]
        mask = on_cpu(mask) if mask is not None and mask.shape == shape else None
        window = shape[1] if len(shape) == 2 else 0
        native.calibration_add(torch.get_num_threads(), 0, self._handle, stage[0].layers[0], seen.inputs, *aims, mask, window)


def calibrate(
    model: nn.Module,
    batches: Iterable[Any],
    scheme: str = "int4",
    *,
    layout: str | None = None,
    group_size: int | None = None,
    skip: str | Sequence[str] = (),
    only: str | Sequence[str] = (),
    rules: str | Sequence[str] | Mapping[str, str] = (),
    positive_scales: bool = False,
) -> Calibration:
    """Chooses a model's codes from what its linear layers see on some batches, as `lowbit quantize --calibrate` does.

    A batch is a tensor, a tuple of arguments, or a dict of them such as a tokenizer gives. The options are the command's flags.
    The model is left as it is: the result's `save` writes the quantized one.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is of type {type(model).__name__}, need a torch.nn.Module")
    if isinstance(batches, torch.Tensor | Mapping | str) or not isinstance(batches, Iterable):
        raise TypeError(f"batches is of type {type(batches).__name__}, need a list of batches")
    if not (batches := list(batches)):
        raise ValueError("batches is empty, need some input to run the model on")
    if absent := next((name for name, parameter in model.named_parameters() if parameter.is_meta), None):
        raise ValueError(f"{absent} is on the meta device, need a model that is all in memory")
    if done := next((name for name, parameter in model.named_parameters() if isinstance(parameter, QuantizedTensor)), None):
        raise ValueError(f"{done} is quantized already, need a dense model")
    if group_size == 0:
        raise ValueError("group_size is 0, need 1 or more")
    options = {"Scheme": scheme, "Layout": layout, "GroupSize": group_size, "PositiveScales": positive_scales}
    result = Calibration(model, options | {"Skip": listed(skip), "Only": listed(only), "Rules": rule_list(rules)})
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad():
            streams = Streams(model.eval(), batches, find_sites(model, json.loads(native.calibration_layers(result._handle))))
            if not (rounds := streams.rounds()):
                raise ValueError("the first batch reaches no layer that is to be quantized")
            for sites in rounds:
                result._fit(streams, sites)
    finally:
        for module, training in modes.items():
            module.training = training
    return result


def _save_dense(model: nn.Module, path: Path) -> Path:
    if not callable(save := getattr(model, "save_pretrained", None)):
        from safetensors.torch import save_model

        save_model(model, str(path := path.with_suffix(".safetensors")))
        return path
    save(path)
    for file in _files_beside(str(getattr(model, "name_or_path", ""))):  # the tokenizer, the card and the licence
        if file.is_file() and not file.name.endswith(_WEIGHT_FILES) and not (path / file.name).exists():
            shutil.copyfile(file, path / file.name)
    return path


def _files_beside(origin: str) -> list[Path]:
    """Returns the files of the folder that a model was loaded from, which may be in the Hub's cache."""
    if not origin or Path(origin).is_dir():
        return list(Path(origin).iterdir()) if origin else []
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(origin, "config.json")
    except ValueError:  # it is no Hub id
        return []
    return list(Path(config).parent.iterdir()) if isinstance(config, str) else []
