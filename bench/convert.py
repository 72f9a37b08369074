"""Times whole conversions in a RAM disk, against cp -r and llm-compressor, and measures their memory.

bench/run convert [copy] [peer] [memory] [plan] [--only REGEXP] [--dir FOLDER]
"""

import argparse
import hashlib
import json
import math
import os
import re
import shutil
import statistics
import struct
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from common import Ratio, Run, measure, save

THREADS = 2
SCHEMES = ["fp8", "fp8-block", "fp8-tensor", "int8", "int4", "int4-asym", "mxfp8", "mxfp4", "nvfp4", "ternary"]
SEARCHED = ["int4", "int4-asym", "mxfp4", "nvfp4"]
PEER_NAMES = {"fp8": "FP8_DYNAMIC", "fp8-block": "FP8_BLOCK", "nvfp4": "NVFP4A16"}

# Prints the seconds of the call alone. The peer gets as many threads as lowbit, one for each worker.
PEER = f"""
import sys, time, torch
from llmcompressor import model_free_ptq
torch.set_num_threads(1)
start = time.perf_counter()
model_free_ptq(sys.argv[1], sys.argv[2], scheme=sys.argv[3], ignore=["lm_head", "model.embed_tokens"],
               max_workers={THREADS}, device="cpu")
print(time.perf_counter() - start)
"""

Shapes = dict[str, tuple[int, ...]]
Command = Sequence[str | Path]


def run(command: Command, makes: Path) -> Run:
    shutil.rmtree(makes, ignore_errors=True)
    return measure(command)


def lowbit(*arguments: str | Path) -> Command:
    return [os.environ["LOWBIT"], *arguments, "--threads", str(THREADS), "--quiet"]


def write_model(folder: Path, config: dict[str, object], shapes: Shapes, shards: int, sparse: bool = False) -> Path:
    """Writes Gaussian bf16 weights that repeat with a prime period, or holes if only the headers matter."""
    folder.mkdir()
    values = np.random.default_rng(0).standard_normal(4_000_037, dtype=np.float32) * np.float32(0.02)
    period = memoryview(((values.view(np.uint32) + 0x8000) >> 16).astype("<u2").tobytes())
    names, weight_map = list(shapes), {}
    for i in range(shards):
        file_name, header, size = f"model-{i + 1:05}-of-{shards:05}.safetensors", {}, 0
        for name in names[i * len(names) // shards : (i + 1) * len(names) // shards]:
            end = size + 2 * math.prod(shapes[name])
            header[name] = {"dtype": "BF16", "shape": shapes[name], "data_offsets": [size, end]}
            size, weight_map[name] = end, file_name
        text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
        text += b" " * (-len(text) % 8)
        with (folder / file_name).open("wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            file.truncate(file.tell() + size)
            while size > 0 and not sparse:
                size -= file.write(period[:size])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps({"dtype": "bfloat16", **config}))
    return folder


def llama(folder: Path) -> Path:
    """A model of 1.06 GB, of which 94% is in linear layers."""
    hidden, inner, shared, vocabulary, layers = 2048, 5632, 512, 8192, 11
    shapes: Shapes = {"model.embed_tokens.weight": (vocabulary, hidden)}
    for layer in range(layers):
        block: Shapes = {
            "input_layernorm": (hidden,),
            "self_attn.q_proj": (hidden, hidden),
            "self_attn.k_proj": (shared, hidden),
            "self_attn.v_proj": (shared, hidden),
            "self_attn.o_proj": (hidden, hidden),
            "post_attention_layernorm": (hidden,),
            "mlp.gate_proj": (inner, hidden),
            "mlp.up_proj": (inner, hidden),
            "mlp.down_proj": (hidden, inner),
        }
        shapes |= {f"model.layers.{layer}.{name}.weight": shape for name, shape in block.items()}
    shapes |= {"model.norm.weight": (hidden,), "lm_head.weight": (vocabulary, hidden)}
    config = {"model_type": "llama", "vocab_size": vocabulary, "hidden_size": hidden, "num_hidden_layers": layers}
    return write_model(folder, config, shapes, shards=4)


def gpt_oss(folder: Path) -> Path:
    """1.0 GB of experts of gpt-oss's sizes, which are transposed on the way."""
    shapes: Shapes = {}
    for layer in range(2):
        shapes[f"model.layers.{layer}.mlp.experts.gate_up_proj"] = (10, 2880, 5760)
        shapes[f"model.layers.{layer}.mlp.experts.down_proj"] = (10, 2880, 2880)
    return write_model(folder, {"model_type": "gpt_oss"}, shapes, shards=2)


def against_copy(work: Path, wanted: re.Pattern[str], rounds: int) -> None:
    dense, experts, quantized, out = llama(work / "dense"), gpt_oss(work / "experts"), work / "quantized", work / "out"
    ways = {scheme: (dense, ["--scheme", scheme]) for scheme in SCHEMES}
    ways |= {f"{layout} layout": (dense, ["--layout", layout]) for layout in ["fp8", "fbgemm", "comfyui"]}
    ways |= {"gpt-oss layout": (experts, [])}
    ways |= {f"{scheme} search": (dense, ["--scheme", scheme, "--scales", "search"]) for scheme in SEARCHED}
    print(f"{'work':28}{'seconds':>8}{'cp -r':>8}{'ratio':>7}{'MiB':>6}")
    ratios = []

    def measure(name: str, source: Path, command: Command) -> None:
        # Pages that a virtual machine has not touched lately cost more than the copy, so an untimed one goes first.
        cp: Command = ["cp", "-r", source, out]
        turns = [(run(cp, out), run(cp, out), run(command, out)) for _ in range(rounds)]
        copy, own = (min(turn[side].seconds for turn in turns) for side in (1, 2))
        peak = max(turn[2].mebibytes for turn in turns)
        print(f"{name:28}{own:8.3f}{copy:8.3f}{own / copy:7.2f}{peak:6.0f}", flush=True)
        ratios.append(Ratio(f"{name}, 1 GB model", "cp -r", copy / own))

    for name, (source, flags) in ways.items():
        forward, back = wanted.search(f"quantize {name}"), wanted.search(f"dequantize {name}") and "search" not in name
        if forward:
            measure(f"quantize {name}", source, lowbit("quantize", source, out, *flags))
        if forward or back:
            run(lowbit("quantize", source, quantized, *flags), quantized)
            run(lowbit("compare", source, quantized, "--max-error", "0.6" if name == "ternary" else "0.13"), out)
        if back:
            measure(f"dequantize {name}", source, lowbit("dequantize", quantized, out))
            run(lowbit("compare", quantized, out, "--max-error", "0"), work / "nothing")
    save("convert", ratios)


def digests(folder: Path) -> dict[str, str]:
    found = {}
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            header = json.loads(file.read(length))
            header.pop("__metadata__", None)
            for name, entry in header.items():
                begin, end = entry["data_offsets"]
                file.seek(8 + length + begin)
                found[name] = f"{entry['dtype']}{entry['shape']}{hashlib.sha256(file.read(end - begin)).hexdigest()}"
    return found


def against_peer(work: Path, wanted: re.Pattern[str], rounds: int) -> None:
    source, ours, theirs = llama(work / "dense"), work / "ours", work / "theirs"
    print(f"{'work':20}{'seconds':>8}{'MiB':>6}{'peer':>8}{'MiB':>6}{'ratio':>7}{'no imports':>12}{'ratio':>7}")
    for scheme, peer_name in PEER_NAMES.items():
        if not wanted.search(f"quantize {scheme}"):
            continue
        own_runs, peer_runs = [], []
        for _ in range(rounds):
            peer_runs.append(run([sys.executable, "-c", PEER, source, theirs, peer_name], theirs))
            own_runs += [run(lowbit("quantize", source, ours, "--scheme", scheme), ours) for _ in range(3)]
        if differing := sorted(dict(digests(ours).items() ^ digests(theirs).items())):
            raise SystemExit(f"{scheme}: {len(differing)} tensors differ from llm-compressor's, such as {differing[0]}")
        own, peer = (statistics.median(r.seconds for r in runs) for runs in (own_runs, peer_runs))
        call = statistics.median(float(r.output.split()[-1]) for r in peer_runs)
        print(
            f"{'quantize ' + scheme:20}{own:8.3f}{own_runs[0].mebibytes:6.0f}"
            f"{peer:8.2f}{peer_runs[0].mebibytes:6.0f}{peer / own:7.1f}{call:12.2f}{call / own:7.1f}",
            flush=True,
        )
        save("convert", [Ratio(f"quantize {scheme}, 1 GB model", "llm-compressor", peer / own)])


def memory(work: Path, wanted: re.Pattern[str], _rounds: int) -> None:
    """10 GB in one shard, with a tensor of 8.6 GB and one whose rows take 134 MB each."""
    shapes: Shapes = {"a.up_proj.weight": (65536, 65536), "b.up_proj.weight": (12, 1 << 26)}
    source, out = write_model(work / "dense", {}, shapes, shards=1), work / "out"
    print(f"{'10 GB':28}{'seconds':>8}{'MiB':>6}")
    for scheme in ["fp8", "fp8-block", "nvfp4", "ternary"]:
        if wanted.search(f"quantize {scheme}"):
            for name, result in [
                (f"quantize {scheme}", run(lowbit("quantize", source, out, "--scheme", scheme), out)),
                (f"compare {scheme}", run(lowbit("compare", source, out, "--max-error", "0.6"), work / "nothing")),
            ]:
                print(f"{name:28}{result.seconds:8.2f}{result.mebibytes:6.0f}", flush=True)
    if out.exists():
        shutil.rmtree(source)
        result = run(lowbit("dequantize", out, source), source)
        print(f"{'dequantize':28}{result.seconds:8.2f}{result.mebibytes:6.0f}")


def plan(work: Path, wanted: re.Pattern[str], rounds: int) -> None:
    shapes: Shapes = {
        f"model.layers.{layer}.mlp.experts.{expert}.{name}_proj.weight": (128, 128)
        for layer in range(66)
        for expert in range(1024)
        for name in ["gate", "up", "down"]
    }
    print(f"{f'{len(shapes)} tensors':28}{'seconds':>8}{'MiB':>6}")
    for shards in [64, 1]:
        source, out = write_model(work / f"dense{shards}", {}, shapes, shards, sparse=True), work / "out"
        for scheme in ["fp8", "nvfp4"]:
            if wanted.search(f"quantize {scheme}"):
                command = lowbit("quantize", source, out, "--scheme", scheme, "--dry-run", "--json")
                runs = [run(command, out) for _ in range(rounds)]
                seconds, peak = statistics.median(r.seconds for r in runs), max(r.mebibytes for r in runs)
                print(f"{f'plan {scheme}, {shards} shards':28}{seconds:8.2f}{peak:6.0f}", flush=True)


PARTS: dict[str, Callable[[Path, re.Pattern[str], int], None]] = {
    "copy": against_copy,
    "peer": against_peer,
    "memory": memory,
    "plan": plan,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(PARTS), help="default: all; memory needs 16 GB")
    parser.add_argument("--only", type=re.compile, default=re.compile(""), help="the rows to run")
    parser.add_argument("--dir", type=Path, default=Path("/dev/shm"), help="a RAM disk")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"unknown part {min(unknown)}")
    for part in arguments.parts or PARTS:
        with tempfile.TemporaryDirectory(dir=arguments.dir) as work:
            PARTS[part](Path(work), arguments.only, arguments.rounds)


if __name__ == "__main__":
    main()
