"""What the comparisons share: timing in alternation, the helper programs, and the results."""

import ctypes
import importlib.util
import json
import os
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

RESULTS = Path(__file__).parent / "results"

Timer = Callable[[int], float]
"""Makes that many calls, and returns the seconds they took."""


@dataclass(frozen=True)
class Ratio:
    """The peer's time over lowbit's for one piece of work."""

    work: str
    peer: str
    ratio: float


def timer(call: Callable[[], object]) -> Timer:
    """Times a call on one thread by its CPU time, which leaves out what other programs took."""

    def run(calls: int) -> float:
        start = time.thread_time()
        for _ in range(calls):
            call()
        return time.thread_time() - start

    return run


def alternate(timers: Sequence[Timer], rounds: int = 5, span: float = 0.01) -> list[float]:
    """Returns each side's median seconds per call. They take turns, so noise hits all alike."""
    calls = [max(1, round(span / max(run(1), 1e-7))) for run in timers]
    samples = [[run(count) / count for run, count in zip(timers, calls, strict=True)] for _ in range(rounds)]
    return [statistics.median(side) for side in zip(*samples, strict=True)]


def keep_freed_memory() -> None:
    """Stops glibc from returning large blocks, so that peers pay no page faults for their outputs."""
    trim_threshold, mmap_max = -1, -4
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt"):
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, -1)


@dataclass(frozen=True)
class Run:
    """What a command cost, and printed."""

    seconds: float
    cpu_seconds: float
    mebibytes: float
    output: str


def measure(command: Sequence[object], **environment: str) -> Run:
    """Runs a command under GNU time, since a child of Python would inherit Python's peak memory."""
    if shutil.which("time") is None:
        raise SystemExit("GNU time is needed to measure memory")
    timed, start = ["time", "-f", "\n%U %S %M", *map(str, command)], time.perf_counter()
    done = subprocess.run(timed, env=os.environ | environment, capture_output=True, text=True, errors="replace", check=False)
    seconds = time.perf_counter() - start
    if done.returncode != 0:
        raise SystemExit(f"{command} failed:\n{done.stderr[-3000:]}")
    user, system, peak = map(float, done.stderr.split()[-3:])
    return Run(seconds, user + system, peak / 1024, done.stdout)


def program(name: str) -> Path:
    """Returns the Go program that bench/run built from the folder of that name."""
    return Path(os.environ["LOWBIT"]).with_name(name)


def ggml_library(name: str) -> ctypes.CDLL:
    """Loads lib<name>.so from llama-cpp-python, or from the folder that LOWBIT_GGML names."""
    folder = os.environ.get("LOWBIT_GGML")
    if folder is None:
        package = importlib.util.find_spec("llama_cpp")
        if package is None or package.origin is None:
            raise SystemExit("ggml is missing: install llama-cpp-python, or set LOWBIT_GGML")
        folder = str(Path(package.origin).parent / "lib")
    return ctypes.CDLL(str(Path(folder) / f"lib{name}.so"), mode=ctypes.RTLD_GLOBAL)


def save(name: str, ratios: Sequence[Ratio]) -> None:
    """Merges ratios into results/<name>.json, which the chart is drawn from."""
    path = RESULTS / f"{name}.json"
    earlier = [Ratio(**row) for row in json.loads(path.read_text())] if path.exists() else []
    merged = {(row.work, row.peer): Ratio(row.work, row.peer, round(row.ratio, 2)) for row in [*earlier, *ratios]}
    path.write_text("[\n" + ",\n".join(json.dumps(asdict(row)) for row in merged.values()) + "\n]\n")
