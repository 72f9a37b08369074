"""Compares package cuda with torch.compile, Triton and PyTorch's products, and --device cuda with the CPU."""

import argparse
import json
import math
import os
import shutil
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
import triton
import triton.language as tl
from common import Ratio, alternate, program, save, timer
from convert import Shapes, write_model

FP8 = torch.float8_e4m3fn
DTYPES = {"bf16": torch.bfloat16, "f32": torch.float32}
SHAPES = [(512, 1024), (2048, 4096), (16384, 8192)]
PRODUCT = 8192
LAYERS = [(m, 28672, 8192) for m in (1, 16)] + [(m, 14336, 4096) for m in (1, 16, 64, 512)] + [(1, 4096, 4096)]
# A little more than what quantizing Gaussian weights does to a product.
LAYER_ERRORS = {"int4": 0.14, "nvfp4": 0.11, "mxfp4": 0.13, "fp8": 0.03, "ternary": 0.6}
ROUNDS = 3
# These are as in internal/bench/cuda.go.
ROTATED_BYTES = 256 << 20
TURNS, BATCH = 32, 16
SAMPLE = 1 << 19

Pair = tuple[torch.Tensor, torch.Tensor]
Measure = Callable[[], float]


class Lowbit:
    """The worker process."""

    def __init__(self) -> None:
        self.process = subprocess.Popen([program("gpuworker")], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def ask(self, **request: object) -> dict[str, float]:
        assert self.process.stdin and self.process.stdout
        self.process.stdin.write(json.dumps(request).encode() + b"\n")
        self.process.stdin.flush()
        return dict(json.loads(self.process.stdout.readline()))

    def seconds(self, op: str, recipe: str, dtype: str, shape: Sequence[int]) -> float:
        return self.ask(Measure=f"{op}/{recipe}/{dtype}/{'x'.join(map(str, shape))}/t1")["seconds"]

    def compute(self, op: str, dtype: str, operands: Sequence[tuple[str, torch.Tensor]]) -> torch.Tensor:
        """Returns the bytes of the codes or of the product."""
        with tempfile.TemporaryDirectory() as folder:
            files = [Path(folder) / str(i) for i in range(len(operands) + 1)]
            described = []
            for path, (recipe, x) in zip(files, operands, strict=False):
                x.view(torch.uint8).cpu().numpy().tofile(path)
                described.append({"Path": str(path), "Recipe": recipe, "DType": dtype, "Shape": x.shape})
            self.ask(Op=op, Operands=described, Output=str(files[-1]))
            return torch.frombuffer(bytearray(files[-1].read_bytes()), dtype=torch.uint8).cuda()


def rows_in_torch(x: torch.Tensor) -> Pair:
    multiplier = 448.0 / x.abs().amax(dim=1, keepdim=True).float().clamp(min=1e-12)
    return (x.float() * multiplier).clamp(-448.0, 448.0).to(FP8), 1.0 / multiplier


@triton.autotune([triton.Config({}, num_warps=warps) for warps in (1, 2, 4, 8, 16, 32)], key=["COLS"])
@triton.jit
def rows_in_triton(x: tl.tensor, codes: tl.tensor, scales: tl.tensor, COLS: tl.constexpr) -> None:
    """A program holds its whole row in registers, so the input is read once."""
    row = tl.program_id(0).to(tl.int64)
    places = row * COLS + tl.arange(0, COLS)
    values = tl.load(x + places).to(tl.float32)
    multiplier = 448.0 / tl.maximum(tl.max(tl.abs(values)), 1e-12)
    tl.store(codes + places, (values * multiplier).to(tl.float8e4nv))
    tl.store(scales + row, 1.0 / multiplier)


def batch(count: int, call: Callable[[int], object]) -> Callable[[], None]:
    def run() -> None:
        for i in range(count):
            call(i)
        torch.cuda.synchronize()

    return run


def replayed(count: int, call: Callable[[int], object]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for i in range(count):
            call(i)
    return batch(1, lambda _: (graph.replay(), call))  # call holds the tensors that the graph reads


def per_call(count: int, *batches: Callable[[], None]) -> float:
    """Times the first of some batches that take turns."""
    return alternate([timer(run) for run in batches], rounds=7, span=0.004)[0] / count


def compare(work: str, ours: Measure, peers: dict[str, Measure]) -> list[Ratio]:
    samples = [[measure() for measure in (ours, *peers.values())] for _ in range(ROUNDS)]
    own, *others = (statistics.median(side) for side in zip(*samples, strict=True))
    theirs = dict(zip(peers, others, strict=True))
    columns = "".join(f"  {peer} {seconds * 1e6:.2f} ({seconds / own:.3f}x)" for peer, seconds in theirs.items())
    print(f"{work:<52} lowbit {own * 1e6:.2f} us{columns}", flush=True)
    return [Ratio(work, peer, seconds / own) for peer, seconds in theirs.items()]


def check_codes(peer: str, theirs: torch.Tensor, ours: torch.Tensor, share: float) -> None:
    """The peers divide approximately and skip roundings, which tips that share of codes to a neighbour."""
    steps = (theirs.view(torch.uint8).flatten().int() - ours.int()).abs()
    if steps.max() > 1 or steps.float().mean() > share:
        raise SystemExit(f"lowbit disagrees with {peer}")


def compare_rows(lowbit: Lowbit, dtype: str, shape: tuple[int, int]) -> list[Ratio]:
    sets = max(ROTATED_BYTES // (math.prod(shape) * DTYPES[dtype].itemsize), 2)
    count = TURNS * sets
    inputs = [torch.randn(shape, dtype=DTYPES[dtype], device="cuda") for _ in range(sets)]
    outputs = [rows_in_torch(x) for x in inputs]
    kept = outputs.copy()
    torch.compiler.reset()
    compiled = torch.compile(rows_in_torch, dynamic=False, options={"coordinate_descent_tuning": True})
    # Tuning once and calling the kernel itself spares Triton the autotuner's cost in each call.
    rows_in_triton[shape[:1]](inputs[0], *outputs[0], shape[1])
    launch, warps = rows_in_triton.fn[shape[:1]], rows_in_triton.best_config.num_warps

    def with_torch(i: int) -> None:
        kept[i % sets] = compiled(inputs[i % sets])

    def with_triton(i: int) -> None:
        launch(inputs[i % sets], *outputs[i % sets], shape[1], num_warps=warps)

    peers = {"torch.compile": with_torch, "Triton": with_triton}
    ours = lowbit.compute("quantize", dtype, [("fbgemm", inputs[0])])
    for (name, call), results in zip(peers.items(), (kept, outputs), strict=True):
        results[0][0].view(torch.uint8).zero_()
        call(0)
        check_codes(f"{name} on {dtype} {shape}", results[0][0], ours, 0.01)

    ratios = []
    for op, label, repeat in (("quantize", "call after call", batch), ("quantize-graph", "as a graph", replayed)):
        ratios += compare(
            f"GPU per-row FP8, {dtype} {shape[0]}x{shape[1]}, {label}",
            partial(lowbit.seconds, op, "fbgemm", dtype, shape),
            {name: partial(per_call, count, repeat(count, call)) for name, call in peers.items()},
        )
    return ratios


def finite_rows_in_torch(x: torch.Tensor) -> Pair:
    """The steps are spelled as they compile best: in float32 throughout, with no clamp and no division of the values."""
    peak = x.abs().amax(dim=1, keepdim=True).clamp(min=1e-12)
    return (x * (448.0 / peak)).to(FP8), peak / 448.0


def norm_in_torch(weight: torch.Tensor, x: torch.Tensor) -> Pair:
    return finite_rows_in_torch(x.float() * torch.rsqrt(x.float().square().mean(dim=1, keepdim=True) + 1e-5) * weight.float())


def swiglu_in_torch(gate: torch.Tensor, up: torch.Tensor) -> Pair:
    return finite_rows_in_torch(gate.float() * torch.sigmoid(gate.float()) * up.float())


def compare_step(lowbit: Lowbit, op: str, shape: tuple[int, int]) -> list[Ratio]:
    sets = max(ROTATED_BYTES // (2 * math.prod(shape)), 2)
    random = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    weight = random(1, shape[1])
    inputs = [(weight if op == "rmsnorm" else random(shape), random(shape)) for _ in range(sets)]
    ours = lowbit.compute(op, "bf16", [("fp8", x) for x in inputs[0]])

    def timed(options: dict[str, int]) -> Measure:
        torch.compiler.reset()
        step = norm_in_torch if op == "rmsnorm" else swiglu_in_torch
        compiled = torch.compile(step, dynamic=False, options={"coordinate_descent_tuning": True, **options})
        kept = [compiled(*pair) for pair in inputs]
        check_codes(f"torch.compile on {op}", kept[0][0], ours, 0.1)

        def call(i: int) -> None:
            kept[i % sets] = compiled(*inputs[i % sets])

        return partial(per_call, TURNS * sets, replayed(TURNS * sets, call))

    in_loops, in_registers = timed({}), timed({"triton.multi_kernel": 1})
    return compare(
        f"GPU {op} and per-row FP8, {shape[0]}x{shape[1]}",
        partial(lowbit.seconds, f"{op}-quantize", "fp8", "bf16", shape),
        {"torch.compile": min(in_loops, in_registers, key=lambda measure: measure())},
    )


def layers_in_torch(x: torch.Tensor, w: torch.Tensor) -> dict[str, Measure]:
    """Weights take turns. The FP8 product is given its activations already quantized, with one scale."""
    n, k = w.shape

    def timed(stored: torch.Tensor, multiply: Callable[[torch.Tensor], object]) -> Measure:
        copies = [stored.clone() for _ in range(max(-(-ROTATED_BYTES // stored.nbytes), 2))]
        multiply(stored)
        count = 8 * len(copies)
        return partial(per_call, count, replayed(count, lambda i: multiply(copies[i % len(copies)])))

    one, codes = torch.ones((), device="cuda"), x.to(FP8)
    nibbles = torch._convert_weight_to_int4pack(torch.randint(256, (n, k // 2), dtype=torch.uint8, device="cuda"), 8)
    scales = torch.rand(k // 128, n, 2, dtype=x.dtype, device="cuda")
    return {
        "torch bf16": timed(w, lambda copy: x @ copy.t()),
        "torch FP8": timed(w.to(FP8), lambda copy: torch._scaled_mm(codes, copy.t(), one, one, out_dtype=x.dtype)),
        "torch int4": timed(nibbles, lambda copy: torch._weight_int4pack_mm(x, copy, 128, scales)),
    }


def compare_layers(lowbit: Lowbit, shape: tuple[int, int, int]) -> list[Ratio]:
    m, n, k = shape
    x, w = (torch.randn(rows, k, dtype=torch.bfloat16, device="cuda") for rows in (m, n))
    peers, ratios = layers_in_torch(x, w), []
    if n == k:
        want = (x @ w.t()).float()
        for recipe, error in LAYER_ERRORS.items():
            got = lowbit.compute("linear", "bf16", [("fp8", x), (recipe, w)]).view(x.dtype).view(m, n)
            if not (got - want).norm() < error * want.norm():
                raise SystemExit(f"lowbit's {recipe} layer is far from the dense one")
    for recipe in LAYER_ERRORS:
        ours = partial(lowbit.seconds, "linear", recipe, "bf16", shape)
        ratios += compare(f"GPU layer, {recipe}, {m}x{n}x{k}", ours, peers)
    return ratios


def in_blocks(x: torch.Tensor, rows: int, cols: int) -> Pair:
    blocks = x.float().view(x.shape[0] // rows, rows, x.shape[1] // cols, cols)
    scales = blocks.abs().amax(dim=(1, 3), keepdim=True).clamp(min=1e-12) / 448.0
    return (blocks / scales).to(FP8).view(x.shape), scales.view(blocks.shape[0], blocks.shape[2])


def compare_products(lowbit: Lowbit) -> list[Ratio]:
    size = PRODUCT
    dense = torch.randn(SAMPLE, dtype=torch.bfloat16, device="cuda").repeat(size * size // SAMPLE).view(size, size)
    y = torch.empty_like(dense)

    def product(x: Pair, w: Pair, fast: bool) -> Callable[[int], object]:
        x_scales, w_scales = x[1].t().contiguous().t(), w[1].t()  # the layouts that PyTorch asks for
        return lambda _: torch._scaled_mm(x[0], w[0].t(), x_scales, w_scales, out_dtype=y.dtype, use_fast_accum=fast, out=y)

    # lowbit's products take turns with one of zeros, which lets the chip cool; so do the peer's.
    zeros = in_blocks(torch.zeros_like(dense), size, size)
    rest = batch(BATCH, product(zeros, zeros, True))
    ratios = []
    for label, x_recipe, w_recipe, x_block, w_block in (
        ("per tensor", "fp8_tensor", "fp8_tensor", (size, size), (size, size)),
        ("per row", "fp8", "fp8", (1, size), (1, size)),
        ("1x128 by 128x128", "deepep", "fp8_block", (1, 128), (128, 128)),
    ):
        x, w = in_blocks(dense, *x_block), in_blocks(dense, *w_block)
        product(x, w, False)(0)
        ours = lowbit.compute("matmul", "bf16", [(x_recipe, dense), (w_recipe, dense)]).view(y.dtype).view(y.shape)
        if not (ours.float() - y.float()).norm() < 0.01 * y.float().norm():
            raise SystemExit(f"torch._scaled_mm and lowbit disagree on scales {label}")
        for fast in (False, True) if x_block == w_block else (False,):
            ratios += compare(
                f"GPU FP8 product, {size} cubed, {label}{', fast sums' if fast else ''}",
                partial(lowbit.seconds, "matmul-fast" if fast else "matmul", w_recipe, "bf16", [size] * 3),
                {"torch._scaled_mm": partial(per_call, BATCH, batch(BATCH, product(x, w, fast)), rest)},
            )
    return ratios


def convert_on(device: str, cores: Sequence[int], arguments: Sequence[str | Path], folder: Path) -> float:
    shutil.rmtree(folder / device, ignore_errors=True)
    pinned = ["taskset", "--cpu-list", ",".join(map(str, cores))]
    command = [*pinned, *map(str, [program("lowbit"), *arguments, folder / device]), "--device", device, "--quiet"]
    return timer(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))(1)


def compare_conversions(folder: Path) -> None:
    """Times the whole command, with the start of CUDA, on a model of 4.2 GB."""
    shapes: Shapes = {f"model.layers.{i}.mlp.down_proj.weight": (4096, 14336) for i in range(36)}
    source = write_model(folder / "source", {"model_type": "llama"}, shapes, shards=4)
    every_core = sorted(os.sched_getaffinity(0))
    for name, arguments in {
        "fp8": ["quantize", "--scheme", "fp8", str(source)],
        "nvfp4": ["quantize", "--scheme", "nvfp4", str(source)],
        "nvfp4 search": ["quantize", "--scheme", "nvfp4", "--scales", "search", str(source)],
        "dequantize nvfp4": ["dequantize", str(folder / "nvfp4")],
    }.items():
        convert_on("cuda", every_core, arguments, folder)  # fills the driver's cache of kernels
        for cores in (every_core[:2], every_core):
            samples = [[convert_on(device, cores, arguments, folder) for device in ("cpu", "cuda")] for _ in range(ROUNDS)]
            cpu, gpu = (statistics.median(side) for side in zip(*samples, strict=True))
            print(f"{name:<16} {len(cores):>3} cores  cpu {cpu:.2f} s  cuda {gpu:.2f} s ({cpu / gpu:.2f}x)", flush=True)
        subprocess.run(["diff", "--recursive", "--brief", folder / "cpu", folder / "cuda"], check=True)
        if name == "nvfp4":
            (folder / "cpu").rename(folder / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["rows", "steps", "layers", "products", "conversions"])
    parser.add_argument("--dir", default="/dev/shm", help="a RAM disk with 16 GB free")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this needs an NVIDIA GPU and a PyTorch built for CUDA")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, triton {triton.__version__}")
    torch.manual_seed(0)
    lowbit = Lowbit()
    if options.only in (None, "rows"):
        save("gpu", [ratio for dtype in DTYPES for shape in SHAPES for ratio in compare_rows(lowbit, dtype, shape)])
    if options.only in (None, "steps"):
        steps = [(op, shape) for op in ("rmsnorm", "swiglu") for shape in SHAPES[1:]]
        save("gpu", [ratio for step in steps for ratio in compare_step(lowbit, *step)])
    if options.only in (None, "layers"):
        save("gpu", [ratio for shape in LAYERS for ratio in compare_layers(lowbit, shape)])
    if options.only in (None, "products"):
        save("gpu", compare_products(lowbit))
    if options.only in (None, "conversions"):
        with tempfile.TemporaryDirectory(dir=options.dir) as folder:
            compare_conversions(Path(folder))


if __name__ == "__main__":
    main()
