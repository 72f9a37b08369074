"""lowbit's GGUF files beside those of llama.cpp's own tools: how good they are, and how fast they are made.

    bench/run gguf_files quality MODEL WORK --calibration FILE --text FILE [--plain SCHEME...] [--calibrated SCHEME...] [--sized SCHEME...]
    bench/run gguf_files speed MODEL WORK --plain SCHEME...

llama-quantize, llama-imatrix and llama-perplexity must be on PATH, as from conda-forge's
llama.cpp. They start from WORK/theirs-BF16.gguf, which lowbit writes unless it is there.
Files in WORK are kept for the next run. Everything runs on one thread.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from common import measure

LOWBIT = os.environ["LOWBIT"]
CONTEXT, SAMPLES, WINDOWS = 512, 16, 4


def run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise SystemExit(done.stderr)
    return done.stdout if command[0] == LOWBIT else done.stdout + done.stderr


class Maker:
    """Makes each file once."""

    def __init__(self, model: Path, work: Path, calibration: Path | None) -> None:
        self.model, self.work, self.calibration = model, work, calibration
        work.mkdir(exist_ok=True)
        self.floats = self.ours("theirs-BF16", "--scheme", "BF16")

    def ours(self, name: str, *flags: object) -> Path:
        if not (file := self.work / f"{name}.gguf").exists():
            run(LOWBIT, "quantize", self.model, file, "--threads", 1, *flags)
        return file

    def calibrated(self, name: str, *flags: object) -> Path:
        return self.ours(name, "--calibrate", self.calibration, "--samples", SAMPLES, "--context", CONTEXT, *flags)

    def theirs(self, scheme: str, *, informed: bool) -> Path:
        importance = self.work / "imatrix.gguf"
        if informed and not importance.exists():
            run(
                "llama-imatrix",
                "-m",
                self.floats,
                "-f",
                self.calibration,
                "-c",
                CONTEXT,
                "--chunks",
                SAMPLES,
                "-t",
                1,
                "--no-ppl",
                "-o",
                importance,
            )
        if not (file := self.work / f"theirs-{scheme}{'-imatrix' * informed}.gguf").exists():
            run("llama-quantize", *("--imatrix", importance) * informed, self.floats, file, scheme, 1)
        return file


def their_kl(floats: Path, files: Sequence[Path], text: Path) -> list[float]:
    """llama-perplexity scores the second half of each window, with activations rounded to 8 bits."""
    base = floats.with_suffix(".logits")
    flags = ("-f", text, "-c", CONTEXT, "--chunks", WINDOWS, "-t", 1, "--kl-divergence-base", base)
    if not base.exists():
        run("llama-perplexity", "-m", floats, *flags)
    outputs = [run("llama-perplexity", "-m", file, *flags, "--kl-divergence") for file in files]
    return [float(re.findall(r"Mean +KLD: +([\d.]+)", output)[0]) for output in outputs]


def quality(make: Maker, args: argparse.Namespace) -> None:
    files = []
    for scheme in args.plain:
        files += [make.theirs(scheme, informed=False), make.ours(scheme, "--scheme", scheme)]
    for scheme in dict.fromkeys(args.informed + args.calibrated + args.sized):
        files.append(theirs := make.theirs(scheme, informed=True))
        if scheme in args.informed:
            files.append(make.ours(f"{scheme}-imatrix", "--scheme", scheme, "--imatrix", make.work / "imatrix.gguf"))
        if scheme in args.calibrated:
            files.append(make.calibrated(f"{scheme}-calibrated", "--scheme", scheme))
        if scheme in args.sized:
            files.append(make.calibrated(f"{scheme}-sized", "--target-size", theirs.stat().st_size))
    if args.their_scorer:
        kls = their_kl(make.floats, files, args.text)
    else:
        flags = ("--text", args.text, "--windows", WINDOWS, "--context", CONTEXT, "--threads", 1, "--json")
        kls = [score["kl"] for score in json.loads(run(LOWBIT, "eval", *files, "--against", make.model, *flags))[1:]]
    print(f"{'File':28}{'Bytes':>12}{'Error':>9}{'KL':>10}")
    for file, kl in zip(files, kls, strict=True):
        error = json.loads(run(LOWBIT, "compare", make.floats, file, "--threads", 1, "--json"))["quantized_relative_error"]
        print(f"{file.stem:28}{file.stat().st_size:12}{error:9.4f}{kl:10.5f}")


def cost(out: Path, *command: object) -> tuple[float, float, float]:
    """Returns the CPU seconds, the seconds until the output is on disk, and the MiB of memory."""
    run, start = measure(command), time.perf_counter()
    with out.open() as file:
        os.fsync(file)
    seconds = run.seconds + time.perf_counter() - start
    out.unlink()
    return run.cpu_seconds, seconds, run.mebibytes


def speed(make: Maker, args: argparse.Namespace) -> None:
    out = make.work / "timed.gguf"
    commands: dict[str, tuple[object, ...]] = {"cp": ("cp", "--reflink=never", make.floats, out)}
    for scheme in args.plain:
        commands[f"llama-quantize {scheme}"] = ("llama-quantize", make.floats, out, scheme, 1)
        commands[f"lowbit {scheme}"] = (LOWBIT, "quantize", make.model, out, "--scheme", scheme, "--threads", 1)
    rounds = [[cost(out, *command) for command in commands.values()] for _ in range(args.rounds)]
    print(f"{'Command':24}{'CPU s':>8}{'Wall s':>8}{'MiB':>6}")
    for name, costs in zip(commands, zip(*rounds, strict=True), strict=True):
        cpu, wall, memory = map(statistics.median, zip(*costs, strict=True))
        print(f"{name:24}{cpu:8.2f}{wall:8.2f}{memory:6.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["quality", "speed"])
    parser.add_argument("model", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--calibration", type=Path)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--plain", nargs="+", default=[], help="schemes that both make with no data")
    parser.add_argument("--informed", nargs="+", default=[], help="those that both make with llama.cpp's importance matrix")
    parser.add_argument("--calibrated", nargs="+", default=[], help="those that lowbit calibrates on the same tokens")
    parser.add_argument("--sized", nargs="+", default=[], help="those whose size lowbit takes as a target")
    parser.add_argument("--their-scorer", action="store_true", help="score with llama-perplexity")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    {"quality": quality, "speed": speed}[args.measure](Maker(args.model, args.work, args.calibration), args)


if __name__ == "__main__":
    main()
