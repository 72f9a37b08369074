"""Calibrating by hooks."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import lowbit
from lowbit.torch import calibrate

MODELS = Path(__file__).parents[3] / "testdata" / "models"
pytestmark = pytest.mark.filterwarnings("ignore:.*(cannot load this model|names no model_type|has no config.json)")


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def windows(count):
    """Of few tokens, so that inputs are far from white."""
    return torch.randint(97, 109, (count, 64))


@torch.no_grad()
def divergence(model, quantized, ids):
    lowbit.convert(quantized, dense := f"{quantized}-dense", "f32", force=True)
    p, q = (m(ids).logits.log_softmax(-1) for m in (model, load(dense)))
    return (p.exp() * (p - q)).sum(-1).mean().item()


def test_it_does_as_well_as_the_command_and_saves_the_same_files(tmp_path):
    model, ids, source = transformers.AutoModelForCausalLM.from_pretrained(MODELS / "qwen2"), windows(40), tmp_path / "model"
    model.save_pretrained(source)
    tokenizer = {"model": {"type": "BPE", "vocab": {chr(i): i for i in range(128)}, "merges": []}}
    (source / "tokenizer.json").write_text(json.dumps(tokenizer))
    (tmp_path / "text").write_bytes(bytes(ids.flatten().tolist()))
    flags = ["--scheme", "int4", "--calibrate", tmp_path / "text", "--samples", "32", "--context", "64"]
    subprocess.run([sys.executable, "-m", "lowbit", "quantize", source, tmp_path / "command", *flags], check=True)

    model = transformers.AutoModelForCausalLM.from_pretrained(source).train()
    before = copy.deepcopy(model.state_dict())
    calibrate(model, ids[:32].split(8), "int4").save(tmp_path / "hooks")
    assert model.training and model.config.use_cache
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    def files(folder):
        tensors = {name: (x.dtype, x.shape) for name, x in load_file(folder / "model.safetensors").items()}
        return sorted(file.name for file in folder.iterdir()), tensors, (folder / "config.json").read_text()

    assert files(tmp_path / "hooks") == files(tmp_path / "command")
    by_hooks, by_command = (divergence(load(source), tmp_path / name, ids[32:]) for name in ("hooks", "command"))
    assert by_hooks == pytest.approx(by_command, rel=0.25)


def unknown_to_the_command():
    config = transformers.GPTNeoXConfig(
        vocab_size=128, hidden_size=32, intermediate_size=64, num_hidden_layers=3, num_attention_heads=4, initializer_range=0.2
    )
    return transformers.GPTNeoXForCausalLM(config).eval()


@pytest.mark.parametrize("build", [unknown_to_the_command, lambda: load(MODELS / "mixtral")])
def test_other_architectures_and_stacked_experts(tmp_path, device, build):
    model, ids = build(), windows(40)
    model.save_pretrained(tmp_path / "model")
    lowbit.convert(tmp_path / "model", tmp_path / "nearest", "int4")
    report = calibrate(model.to(device), [{"input_ids": part} for part in ids[:32].split(16)]).save(tmp_path / "hooks")
    assert not [warning for warning in report["warnings"] if "few tokens" in warning]
    assert divergence(model.cpu(), tmp_path / "hooks", ids[32:]) < 0.4 * divergence(model, tmp_path / "nearest", ids[32:])


def test_padding_does_not_count_and_static_scales_are_stored(tmp_path):
    model, ids, mask = load(MODELS / "llama"), windows(4), (torch.arange(64) < 40).expand(4, 64).long()
    for name, filler in (("zeros", 0), ("ones", 1)):
        calibrate(model, [{"input_ids": ids.masked_fill(mask == 0, filler), "attention_mask": mask}], "fp8-static").save(tmp_path / name)
    zeros, ones = (load_file(tmp_path / name / "model.safetensors") for name in ("zeros", "ones"))
    torch.testing.assert_close(zeros, ones, rtol=0, atol=0)
    peak = model.model.layers[0].input_layernorm(model.model.embed_tokens(ids[:, :40])).abs().max().item()
    assert zeros["model.layers.0.self_attn.k_proj.input_scale"].item() == pytest.approx(peak / 448, rel=1e-4)


class Gathering(nn.Module):
    """Uses every block's output, so that none can be skipped."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(4))
        self.unused = nn.Linear(64, 64)

    def forward(self, x):
        return torch.cat([x := layer(x) for layer in self.layers], -1)


@torch.no_grad()
def test_a_plain_module(tmp_path):
    model, x = Gathering(), torch.randn(2000, 8) @ torch.randn(8, 64)
    with pytest.warns(UserWarning, match="unused.weight is reached by few tokens or none"):
        calibrate(model, x.split(500), group_size=32).save(tmp_path / "hooks.safetensors")
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    lowbit.convert(tmp_path / "model.safetensors", tmp_path / "nearest.safetensors", "int4", group_size=32)
    errors = []
    for name in ("hooks", "nearest"):
        lowbit.convert(tmp_path / f"{name}.safetensors", tmp_path / "dense.safetensors", "f32", force=True)
        (quantized := Gathering()).load_state_dict(load_file(tmp_path / "dense.safetensors"))
        errors.append((quantized(x) - model(x)).square().mean())
    assert errors[0] < 0.25 * errors[1]


def test_what_is_wrong_is_named():
    model, x = Gathering(), torch.randn(64, 64)
    for error, message, call in [
        (TypeError, "model is of type str", lambda: calibrate("model", [x])),
        (TypeError, "batches is of type Tensor", lambda: calibrate(model, x)),
        (ValueError, "batches is empty", lambda: calibrate(model, [])),
        (ValueError, "int5", lambda: calibrate(model, [x], "int5")),
        (TypeError, "^group_size", lambda: calibrate(model, [x], group_size="many")),
        (ValueError, "^group_size is 0", lambda: calibrate(model, [x], group_size=0)),
        (ValueError, "weight is quantized already", lambda: calibrate(lowbit.torch.quantize_(Gathering()), [x])),
        (ValueError, "reaches no layer", lambda: calibrate(model, [x], only="unused")),
        (ValueError, "layers.0.0.weight: its inputs hold NaN", lambda: calibrate(model, [x, x / 0])),
    ]:
        with pytest.raises(error, match=message):
            call()
