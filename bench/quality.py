"""Quantize a real language model with each scheme, and measure what it costs.

Each checkpoint is loaded by transformers, beside llm-compressor's for the same
scheme, and its predictions are compared with the original's.
"""

import argparse
import contextlib
import io
import json
import math
import os
import platform
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from pydoc_data.topics import topics

import torch
from common import keep_freed_memory
from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme
from huggingface_hub import snapshot_download
from llmcompressor import model_free_ptq
from loguru import logger
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging as transformers_logging

WINDOW = 512
FP8_KL_LIMIT = 0.05  # about twice what the default model shows, with either tool
PEER_KL_MARGIN = 1.02


@dataclass(frozen=True)
class Scheme:
    name: str
    peer: str | None  # llm-compressor's preset
    grouped: bool = False
    layout: str = "compressed-tensors"


SCHEMES = [
    Scheme("fp8", "FP8_DYNAMIC"),
    Scheme("fp8-tensor", "FP8"),
    Scheme("fp8-block", "FP8_BLOCK"),
    Scheme("fp8-block", None, layout="fp8"),
    Scheme("int8", "W8A8"),
    Scheme("mxfp8", "MXFP8"),
    Scheme("int4", "W4A16", grouped=True),
    Scheme("int4-asym", "W4A16_ASYM", grouped=True),
    Scheme("nvfp4", "NVFP4A16"),
    Scheme("mxfp4", "MXFP4"),
]


@dataclass(frozen=True)
class Quality:
    perplexity: float
    divergence: float  # KL from the original, in nats a token
    logits_error: float  # the L2 norm of the change over that of the logits
    same_top: float  # the share of tokens whose likeliest successor is unchanged

    def __str__(self) -> str:
        return f"{self.perplexity:.2f} | {self.divergence:.4f} | {self.logits_error:.3f} | {self.same_top:.1%}"


class UnusableError(Exception):
    """A tool could not write or load a checkpoint."""

    def __init__(self, what: str, cause: object) -> None:
        super().__init__(f"{what}: {str(cause).strip().splitlines()[0][:160]}")


def text_windows(model: Path, count: int) -> torch.Tensor:
    """Cut windows, evenly spaced, from the language reference that ships with Python."""
    text = "\n".join(" ".join(topics[name].split()) for name in sorted(topics))
    tokens = torch.tensor(AutoTokenizer.from_pretrained(model)(text)["input_ids"])
    stride = len(tokens) // count
    if stride < WINDOW:
        sys.exit(f"the text has {len(tokens) // WINDOW} windows, not {count}")
    return torch.stack([tokens[i * stride : i * stride + WINDOW] for i in range(count)])


@torch.no_grad()
def predict(folder: Path, windows: torch.Tensor, weights_only: bool = False) -> list[torch.Tensor]:
    """Load a checkpoint as a user would, and return the logits of each window."""
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # progress bars
            model, loading = AutoModelForCausalLM.from_pretrained(folder, dtype="auto", output_loading_info=True)
            for module in model.modules():
                if weights_only and hasattr(module, "quantization_scheme"):
                    module.quantization_scheme.input_activations = None
            model(windows[:1, :1])  # the first call unpacks the weights, in the model's own dtype
            torch.nn.Module.float(model)  # float32 sums keep the noise of bf16 out of the figures
            logits = list(model(windows, use_cache=False).logits[:, :-1])
    except Exception as error:
        raise UnusableError("transformers fails", error) from error
    if any(loading.values()):
        raise UnusableError("transformers loads it in part", loading)
    return logits


def measure(logits: list[torch.Tensor], original: list[torch.Tensor], windows: torch.Tensor) -> Quality:
    sums = torch.zeros(5, dtype=torch.float64)
    for got, want, window in zip(logits, original, windows, strict=True):
        log_got, log_want = got.log_softmax(-1), want.log_softmax(-1)
        sums += torch.stack(
            [
                -log_got.gather(1, window[1:, None]).sum(),
                (log_want.exp() * (log_want - log_got)).sum(),
                (got - want).square().sum(),
                want.square().sum(),
                (got.argmax(-1) == want.argmax(-1)).sum(),
            ]
        )
    loss, divergence, noise, signal, same = (sums / windows[:, 1:].numel()).tolist()
    return Quality(math.exp(loss), divergence, math.sqrt(noise / signal), same)


def run_lowbit(*args: object) -> str:
    done = subprocess.run([os.environ["LOWBIT"], *map(str, args)], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise UnusableError("lowbit refuses", done.stderr.partition("lowbit: ")[2] or done.returncode)
    return done.stdout


def peer_scheme(scheme: Scheme, group_size: int) -> QuantizationScheme:
    preset = preset_name_to_scheme(scheme.peer, ["Linear"])
    if scheme.grouped:
        preset.weights.group_size = group_size
    if scheme.peer == "FP8":  # static input scales would need calibration data
        preset.input_activations = preset.input_activations.model_copy(update={"dynamic": True, "observer": None})
    return preset


def run_peer(model: Path, folder: Path, preset: QuantizationScheme) -> None:
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            model_free_ptq(model, folder, scheme=preset, ignore=["lm_head", "re:.*embed_tokens"], device="cpu")
    except Exception as error:
        raise UnusableError("llm-compressor fails", error) from error


def stored_bytes(folder: Path) -> dict[str, int]:
    """Hash the bytes of each stored tensor."""
    return {
        name: hash(tensor.flatten().view(torch.uint8).numpy().tobytes())
        for shard in folder.glob("*.safetensors")
        for name, tensor in load_file(shard).items()
    }


class Trial:
    """One model and one text, against which checkpoints are measured."""

    def __init__(self, source: str, window_count: int) -> None:
        self.source = source
        run_lowbit("inspect", source)  # a Hub id is downloaded by lowbit, and found in its cache by Python
        repo, _, revision = source.partition("@")
        wanted = ["*.safetensors", "*.json"]
        self.model = Path(source if Path(source).exists() else snapshot_download(repo, revision=revision or None, allow_patterns=wanted))
        self.group_size = math.gcd(128, json.loads((self.model / "config.json").read_text())["hidden_size"])
        self.windows = text_windows(self.model, window_count)
        self.original = predict(self.model, self.windows)

    def row(self, scheme: Scheme, writer: str, folder: Path) -> Quality | None:
        """Write one checkpoint, measure it, and print a row of the table."""
        label = scheme.name + (f", groups of {self.group_size}" if scheme.grouped else "")
        label += "" if scheme.layout == "compressed-tensors" else f", {scheme.layout} layout"
        # transformers cannot round activations in groups of 128 unless those divide the width.
        weights_only = scheme.peer == "FP8_BLOCK" and self.group_size < 128
        label += ", weights only" if weights_only else ""
        try:
            if writer == "llm-compressor":
                run_peer(self.model, folder, peer_scheme(scheme, self.group_size))
            else:
                flags = ["--group-size", str(self.group_size)] if scheme.grouped else []
                run_lowbit("quantize", self.source, folder, "--scheme", scheme.name, "--layout", scheme.layout, "--scales", writer, *flags)
            quality = measure(predict(folder, self.windows, weights_only), self.original, self.windows)
        except UnusableError as error:
            print(f"| {label} | {writer} | {error} |", flush=True)
            return None
        print(f"| {label} | {writer} | {size_of(folder)} | {quality} |", flush=True)
        return quality

    def problems(self, scheme: Scheme, scratch: Path) -> list[str]:
        """Print a scheme's rows, and return what is wrong with lowbit's."""
        if not scheme.peer:
            self.row(scheme, "minmax", scratch / "minmax")
            return []
        peer, plain, search = (self.row(scheme, name, scratch / name) for name in ("llm-compressor", "minmax", "search"))
        found = []
        if peer and not (plain and plain.divergence <= peer.divergence * PEER_KL_MARGIN):
            found.append("is worse than llm-compressor's")
        if peer and plain and stored_bytes(scratch / "minmax") != stored_bytes(scratch / "llm-compressor"):
            found.append("has other bytes than llm-compressor's")
        if plain and not search and (scratch / "search").exists():
            found.append("does not load after a search")
        if scheme.name == "fp8" and not (plain and plain.divergence <= FP8_KL_LIMIT):
            found.append(f"is not within a divergence of {FP8_KL_LIMIT} of the original")
        return [f"{scheme.name} {problem}" for problem in found]


def size_of(folder: Path) -> str:
    return f"{sum(shard.stat().st_size for shard in folder.glob('*.safetensors')) / 1e6:.0f}"


def main() -> None:
    names = sorted({scheme.name for scheme in SCHEMES})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub id or a folder")
    parser.add_argument("--schemes", nargs="+", choices=names, default=names)
    parser.add_argument("--windows", type=int, default=4, help=f"of {WINDOW} tokens each")
    args = parser.parse_args()
    keep_freed_memory()
    logger.remove()
    transformers_logging.set_verbosity_error()

    print(run_lowbit("version").strip())
    packages = ("torch", "transformers", "compressed-tensors", "llmcompressor")
    print(f"Python {platform.python_version()},", ", ".join(f"{name} {version(name)}" for name in packages))
    trial = Trial(args.model, args.windows)
    print("\n| Scheme | Scales by | MB | Perplexity | KL | Logits error | Same top token |\n|---|---|--:|--:|--:|--:|--:|")
    print(f"| original | | {size_of(trial.model)} | {measure(trial.original, trial.original, trial.windows)} |", flush=True)
    problems = []
    for scheme in SCHEMES:
        if scheme.name in args.schemes:
            with tempfile.TemporaryDirectory() as scratch:
                problems += trial.problems(scheme, Path(scratch))
    if problems:
        sys.exit("\n".join(problems))
    print("\nWherever both tools' checkpoints loaded, minmax stored the same bytes as llm-compressor.")


if __name__ == "__main__":
    main()
