"""The operators under PyTorch's own checks, torch.compile and CUDA graphs."""

import pytest
import torch
from tensors import assert_near, assert_same_bits
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import lowbit
from lowbit.compat import aiter, bitnet, deepep, fbgemm, te
from lowbit.torch import Linear, QuantizedTensor, grouped_linear, quantize, quantize_, rms_norm_quantize, swiglu_quantize


def every_wrapper(x, packed, scale, ids, experts):
    out, scales = torch.empty_like(x, dtype=torch.float8_e4m3fn), x.new_empty(x.shape[0], 1)
    aiter.dynamic_per_token_scaled_quant(out, x, scales)
    static = torch.empty_like(x, dtype=torch.int8)
    aiter.static_per_tensor_quant(static, x, scales[:1] * 8)
    unique = ids.clone()
    deepep.inplace_unique(unique, 4)
    residual, counts = x + 1, torch.full((2,), x.shape[0] // 2, dtype=torch.int32, device=x.device)
    codes, row_scales = bitnet.quantize_activation(x)
    return (
        *(out, scales, static, unique, *fbgemm.quantize_fp8_per_row(x, scales[0] * 100)),
        deepep.per_token_cast_back(*deepep.per_token_cast_to_fp8(x)),
        deepep.create_grouped_scores(x, ids, 4),
        bitnet.bitnet_gemm(codes, packed, row_scales, scale),
        bitnet.bitnet_gemv_fused(x, packed, scale),
        quantize(x, "nvfp4").chunk(2, 1)[1].dequantize(),
        quantize(x, "te_current").mul_(2) + 1,
        *(rms_norm_quantize(x, x[0], "nvfp4", residual=residual).dequantize(), residual, swiglu_quantize(x).dequantize()),
        grouped_linear(x, experts, counts),
    )


def wrapper_arguments(device, rows):
    packed = bitnet.pack_weights(torch.randint(-1, 2, (32, 256), dtype=torch.int8, device=device))
    ids, experts = torch.randint(0, 4, (rows, 2), device=device), quantize(torch.randn(2, 8, 256, device=device), "int4")
    return torch.randn(rows, 256, device=device), packed, torch.rand(32, device=device), ids, experts


def assert_all_same(got, want):
    for i, pair in enumerate(zip(got, want, strict=True)):
        assert_same_bits(*pair, f"result {i}")


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "lowbit":
            self.calls.append((operator, tree_map_only(torch.Tensor, torch.clone, arguments)))
        return operator(*arguments, **keywords or {})


def test_every_operator_passes_opcheck(device):
    x, *rest = wrapper_arguments(device, 16)
    frozen, trained = Linear(256, 16, device=device, recipe="ct_int4_asym"), Linear(256, 16, device=device, trainable=True)
    with Recorder() as recorder, torch.no_grad():
        every_wrapper(x, *rest), frozen(x), trained(x), bitnet.pack_weights(x.sign())
    assert {call.name() for call, _ in recorder.calls} == {
        name for name in torch._C._dispatch_get_all_op_names() if name.startswith("lowbit::")
    }
    for operator, arguments in recorder.calls:
        torch.library.opcheck(operator, arguments)
    torch.library.opcheck(torch.ops.lowbit.quantize, (x.requires_grad_(), "mxfp8"))


@pytest.mark.parametrize(("backend", "sizes"), [("inductor", [4]), ("aot_eager", [4, 6, 10])])
def test_the_wrappers_compile_whole(device, backend, sizes):
    torch.compiler.reset()
    compiled = torch.compile(every_wrapper, fullgraph=True, backend=backend)
    for rows in sizes:  # the second call makes the size symbolic
        arguments = wrapper_arguments(device, rows)
        assert_all_same(compiled(*arguments), every_wrapper(*arguments))


def test_quantized_tensors_enter_and_leave_a_graph(device):
    recipe, quantizer = lowbit.Recipe("int4", block=(1, 32)), te.MXFP8Quantizer(torch.float8_e4m3fn)

    def step(q, theirs, x):
        q += x
        return quantize(q * theirs + q[1], recipe)

    x = torch.randn(4, 64, device=device)
    got, want = (
        [q := quantize(x, "mxfp4"), f(q, quantizer(x), x)] for f in (torch.compile(step, fullgraph=True, backend="aot_eager"), step)
    )
    assert type(got[1]) is QuantizedTensor and torch.equal(got[0], want[0]) and torch.equal(got[1], want[1])


@pytest.mark.parametrize("grad", [False, True])
def test_a_model_compiles_whole(device, grad):
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), Linear(32, 16, trainable=True), nn.Linear(16, 16)).to(device)
    quantize_(model, "int4", skip="2")
    x, results = torch.randn(16, 64, device=device), []
    for f in model, torch.compile(model, fullgraph=True, backend="aot_eager"):
        with torch.set_grad_enabled(grad):
            y = f(x)
        results.append([y, *(torch.autograd.grad(y.square().sum(), [model[0].bias, model[2].weight]) if grad else ())])
    for pair in zip(*results, strict=True):
        assert_near(*pair, 1e-6)


def test_a_gradient_passes_through_a_compiled_rounding():
    x = torch.randn(4, 64, requires_grad=True)
    torch.compile(lambda x: quantize(x, "int4").dequantize().square().sum(), fullgraph=True, backend="aot_eager")(x).backward()
    assert torch.equal(x.grad, 2 * quantize(x.detach(), "int4").dequantize())


def test_a_cuda_graph_records_every_wrapper(gpu):
    layers = [Linear(256, 32, device=gpu, recipe="int4"), Linear(256, 32, device=gpu, dtype=torch.bfloat16, trainable=True)]

    @torch.no_grad()
    def work(x, *rest):
        return *every_wrapper(x, *rest), layers[0](x), layers[1](x.bfloat16()), lowbit.quantize(x, "ternary").codes

    arguments, graph = wrapper_arguments(gpu, 16), torch.cuda.CUDAGraph()
    work(*arguments)
    with torch.cuda.graph(graph):  # on a stream that lowbit has not met
        results = work(*arguments)
    arguments[0].normal_()
    graph.replay()
    assert_all_same(results, work(*arguments))


def test_work_is_queued_on_the_current_stream(gpu):
    x, side = torch.zeros(64, 256, device=gpu), torch.cuda.Stream()
    quantize(x, "int8").dequantize()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        values = quantize(x.fill_(127), "int8").dequantize()
        assert not side.query()
    side.synchronize()
    assert values.eq(127).all()
    with pytest.raises(ValueError, match="^scale is on cpu, but input is on cuda:0"):
        aiter.dynamic_per_tensor_quant(x.char(), x, torch.ones(1))
