"""Times the Python package: a call on a tiny array, and lowbit.compat against the Go call and torch.compile.

On a GPU the Go call's place is taken by the bare call into the extension module, which is about 1 µs more.
"""

import argparse
import functools
import json
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import common
import torch
from safetensors.torch import save_file
from torch import Tensor

import lowbit
import lowbit.torch
from lowbit._library import native
from lowbit.compat import aiter, bitnet, deepep, fbgemm, te

FP8 = torch.float8_e4m3fn
Pair = tuple[Tensor, Tensor]


class Worker:
    """A Go program of bench/, which times the same call."""

    def __init__(self, name: str) -> None:
        self.process = subprocess.Popen([common.program(name)], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def ask(self, **request: object) -> float:
        assert self.process.stdin and self.process.stdout
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return float(self.process.stdout.readline())

    def send(self, field: str, key: str, value: Tensor, **request: object) -> None:
        with tempfile.TemporaryDirectory() as folder:
            save_file({key: value}, path := Path(folder) / "tensor.safetensors")
            self.ask(**{field: str(path)}, **request)


def go_quantize(x: Tensor, preset: str, dequantize: bool = False) -> Callable[[], common.Timer]:
    def start() -> common.Timer:
        worker = Worker("worker")
        worker.send("Path", "x", x, Preset=preset, Element=lowbit.Recipe(preset).element)
        return lambda calls: worker.ask(Dequantize=dequantize, Threads=torch.get_num_threads(), Calls=calls)

    return start


def go_multiply(x: Tensor, w: Tensor) -> Callable[[], common.Timer]:
    def start() -> common.Timer:
        worker = Worker("linearworker")
        worker.send("Weights", "in", w.bfloat16(), Recipe="ternary", Threads=torch.get_num_threads())
        worker.send("Activations", "in", x)
        return lambda calls: worker.ask(Calls=calls)

    return start


def to_fp8(x: Tensor, block: int, least: float = 1e-12) -> Pair:
    """Is every upstream's reference for a float scale, up to the order of its roundings. A block of 0 is the tensor."""
    groups = x.float().view(-1, block or x.numel())
    amax = groups.abs().amax(dim=1, keepdim=True).clamp(min=least)
    return (groups * (448.0 / amax)).clamp(-448, 448).to(FP8).view_as(x), amax / 448.0


def from_fp8(codes: Tensor, scales: Tensor) -> Tensor:
    return (codes.float().view(*scales.shape, -1) * scales[..., None]).bfloat16().view_as(codes)


def to_mxfp8(x: Tensor) -> Pair:
    groups = x.float().view(-1, 32)
    exponents = ((groups.abs().amax(dim=1, keepdim=True) / 448).view(torch.int32) + 0x7FFFFF) >> 23
    return (groups * ((254 - exponents) << 23).view(torch.float32)).to(FP8).view_as(x), exponents.to(torch.uint8)


def to_int8(x: Tensor) -> Pair:
    multiplier = 127 / x.float().abs().amax(dim=1).clamp(min=1e-5)
    return (x * multiplier[:, None]).round().to(torch.int8), (1 / multiplier).bfloat16()


def ternary_product(codes: Tensor, packed: Tensor, scales: Tensor, weight_scales: Tensor) -> Tensor:
    w = (packed[..., None] >> torch.arange(0, 8, 2, dtype=torch.uint8, device=packed.device) & 3).flatten(1).float() - 2
    return (codes.float() @ w.T * scales[:, None] * weight_scales).bfloat16()


def fused_product(x: Tensor, packed: Tensor, weight_scales: Tensor) -> Tensor:
    codes, scales = to_int8(x)
    return ternary_product(codes, packed, scales, weight_scales)


@dataclass(frozen=True)
class Case:
    name: str
    ours: Callable[..., Any]
    arguments: tuple[Any, ...]
    reference: Callable[..., Any]
    go: Callable[[], common.Timer]


def cases(device: str) -> Iterator[Case]:
    reference: Callable[..., Any]

    def gaussian(rows: int, cols: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(rows, cols, dtype=dtype, device=device)

    for rows, cols in (512, 1024), (2048, 4096):
        x = gaussian(rows, cols, torch.float32)
        yield Case(
            f"fbgemm {rows}x{cols}", fbgemm.quantize_fp8_per_row, (x,), lambda x: to_fp8(x, x.shape[1]), go_quantize(x, "fbgemm_torch")
        )
    for rows, cols in (16, 256), (2048, 4096):
        x, out, scales = gaussian(rows, cols), torch.empty(rows, cols, dtype=FP8, device=device), torch.ones(rows, 1, device=device)
        for name, function, scale, reference, preset in (
            (
                "static",
                aiter.static_per_tensor_quant,
                scales[0].clone(),
                lambda _, x, s: (x * (1 / s)).clamp(-448, 448).to(FP8),
                "aiter_static",
            ),
            ("per tensor", aiter.dynamic_per_tensor_quant, scales[0].clone(), lambda _, x, s: to_fp8(x, 0), "te_current"),
            ("per token", aiter.dynamic_per_token_scaled_quant, scales, lambda _, x, s: to_fp8(x, x.shape[1]), "aiter"),
        ):
            yield Case(f"aiter {name} {rows}x{cols}", function, (out, x, scale), reference, go_quantize(x, preset))
    for rows in 64, 4096:
        x = gaussian(rows, 7168)
        yield Case(f"deepep cast {rows}x7168", deepep.per_token_cast_to_fp8, (x,), lambda x: to_fp8(x, 128, 1e-4), go_quantize(x, "deepep"))
        yield Case(
            f"deepep back {rows}x7168",
            deepep.per_token_cast_back,
            deepep.per_token_cast_to_fp8(x),
            from_fp8,
            go_quantize(x, "deepep", True),
        )
    x = gaussian(8, 1024)
    yield Case("bitnet activation 8x1024", bitnet.quantize_activation, (x,), to_int8, go_quantize(x, "bitnet_act"))
    for outputs, inputs, sizes in (512, 2560, (1, 4, 16, 128)), (1024, 4096, (1, 4, 15)):
        w = torch.randint(-1, 2, (outputs, inputs), dtype=torch.int8, device=device)
        packed, scale = bitnet.pack_weights(w), torch.ones(outputs, dtype=torch.bfloat16, device=device)
        for rows in sizes:
            codes, scales = bitnet.quantize_activation(x := gaussian(rows, inputs))
            if outputs == 512:
                yield Case(
                    f"bitnet gemm {rows}x512x2560", bitnet.bitnet_gemm, (codes, packed, scales, scale), ternary_product, go_multiply(x, w)
                )
            else:
                yield Case(f"bitnet fused {rows}x1024x4096", bitnet.bitnet_gemv_fused, (x, packed, scale), fused_product, go_multiply(x, w))
    for rows, cols in (128, 128), (1024, 2048):
        x = gaussian(rows, cols)
        for name, quantizer, reference, preset in (
            ("current", te.Float8CurrentScalingQuantizer(FP8), lambda x: to_fp8(x, 0), "te_current"),
            ("MXFP8", te.MXFP8Quantizer(FP8, columnwise=False), to_mxfp8, "te_mxfp8"),
        ):
            yield Case(f"te {name} {rows}x{cols}", quantizer, (x,), reference, go_quantize(x, preset))


def codes_of(result: Any) -> Tensor:
    first = result[0] if isinstance(result, tuple) else result
    return (first.codes if isinstance(first, lowbit.torch.QuantizedTensor) else first).float()


def timer(call: Callable[[], object], device: str) -> common.Timer:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None

    def run(calls: int) -> float:
        time.sleep(0.002)  # until the last side's threads have stopped polling
        call()
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        wait()
        return time.perf_counter() - start

    return run


def bare(call: Callable[[], object]) -> common.Timer:
    """Times the last call that `call` makes to the extension module, with its outputs already there."""
    recorded, functions = [], dict(vars(native))
    for name, function in functions.items():
        setattr(native, name, lambda *arguments, function=function: recorded.append(functools.partial(function, *arguments)))
    call()
    vars(native).update(functions)
    return timer(recorded[-1], "cuda")


def least(timers: list[common.Timer], rounds: int = 15, span: float = 0.003) -> list[float]:
    """Is common.alternate with minima, in microseconds."""
    counts = [min(max(2, round(span / max(min(run(2), run(2)) / 2, 1e-7))), 500) for run in timers]
    samples = [[1e6 * run(count) / count for run, count in zip(timers, counts, strict=True)] for _ in range(rounds)]
    return [min(side) for side in zip(*samples, strict=True)]


def time_tiny(kind: str, x: Any, device: str) -> None:
    q, layer = lowbit.quantize(x, "mxfp8"), lowbit.Linear(x, "int8")
    calls = {"quantize": lambda: lowbit.quantize(x, "mxfp8"), "dequantize": q.dequantize, "Linear": lambda: layer(x)}
    if isinstance(x, Tensor):
        dense = torch.nn.Linear(x.shape[1], 4, bias=False, device=device, dtype=x.dtype)
        subclass, module = lowbit.torch.quantize(x, "mxfp8"), lowbit.torch.Linear.from_dense(dense, "int8")
        calls |= {
            "torch.quantize": lambda: lowbit.torch.quantize(x, "mxfp8"),
            "QuantizedTensor.dequantize": subclass.dequantize,
            "torch.Linear": lambda: module(x),
            "(torch.add)": lambda: x + x,
            "(torch.nn.Linear)": lambda: dense(x),
        }
    for name, cost in zip(calls, least([timer(call, device) for call in calls.values()], rounds=40), strict=True):
        print(f"{kind:16}{name:28}{cost:6.1f} µs", flush=True)


def time_case(case: Case, device: str, compile_peer: bool) -> None:
    torch.compiler.reset()
    peer = torch.compile(case.reference, dynamic=False, fullgraph=True) if compile_peer else case.reference
    result, want = case.ours(*case.arguments), codes_of(peer(*case.arguments))
    if not (codes_of(case.arguments if result is None else result) - want).norm() < 0.02 * want.norm():
        raise SystemExit(f"{case.name}: lowbit and the reference disagree")
    ours, theirs = (lambda: case.ours(*case.arguments)), (lambda: peer(*case.arguments))
    cost, floor, other = least([timer(ours, device), case.go() if device == "cpu" else bare(ours), timer(theirs, device)])
    print(f"{case.name:30}{cost:9.1f}{floor:9.1f}{cost - floor:+8.1f}{other / cost:8.1f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", default="", help='regular expression for "tiny" and cases such as "bitnet gemm 1x512x2560"')
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--eager", action="store_true", help="do not compile the references, which is quicker")
    options = parser.parse_args()
    common.keep_freed_memory()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    print(f"torch {torch.__version__} with {torch.backends.cpu.get_cpu_capability()} and {options.threads} threads, on {options.device}")
    if re.search(options.run, "tiny"):
        x = torch.randn(4, 32, device=options.device)
        if x.is_cpu:
            time_tiny("NumPy", x.numpy(), "cpu")
        time_tiny(f"torch on {options.device}", x, options.device)
        if x.is_cuda:  # where a product takes a second launch for float32, or if 64 does not divide the columns
            time_tiny("the same, bf16", torch.randn(4, 64, device=x.device, dtype=torch.bfloat16), options.device)
    print(f"{'µs':30}{'Python':>9}{'Go' if options.device == 'cpu' else 'C':>9}{'':8} the reference over Python")
    for case in cases(options.device):
        if re.search(options.run, case.name):
            time_case(case, options.device, not options.eager)


if __name__ == "__main__":
    main()
