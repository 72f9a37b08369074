import copy
import io
import random

import pytest
import torch
from tensors import RECIPES, assert_near, assert_same_bits

import lowbit
from lowbit.torch import QuantizedTensor, quantize

each_recipe = pytest.mark.parametrize("recipe", RECIPES)


def test_every_preset_has_the_packages_bits(device):
    for preset in lowbit.presets():
        for shape in (), (0, 4), (2, 3, 77):
            x = torch.randn(shape, dtype=torch.float16, device=device)
            q = quantize(x, preset)
            assert (q.shape, q.dtype, q.device, q.recipe) == (x.shape, x.dtype, device, lowbit.Recipe(preset))
            assert_same_bits(q.dequantize(), lowbit.quantize(x, preset).dequantize(), preset)


def random_view(choices, t):
    dim = choices.randrange(t.ndim)
    size = t.shape[dim]
    start = choices.choice([0, size // 2, choices.randrange(size)])
    return choices.choice(
        [
            lambda t: t.narrow(dim, start, size - start),
            lambda t: t.chunk(2, dim)[-1],
            lambda t: t.select(dim, start) if t.ndim > 1 else t[::2],
            lambda t: t.transpose(dim, -1 if size % 2 else 0),
            lambda t: t.reshape(-1, 32) if t.numel() % 32 == 0 else t.flatten(),
            lambda t: t.unsqueeze(0).expand(2, *t.shape),
            lambda t: t.clone(),
        ]
    )


@each_recipe
@pytest.mark.parametrize("inference", [False, True])
def test_views_have_exactly_their_values(device, recipe, inference):
    choices, with_codes = random.Random(1), 0
    with torch.inference_mode(inference):
        bases = [quantize(torch.randn(shape, device=device), recipe) for shape in ((2, 128, 256), (3, 5, 70))]
        for base in bases * 15:
            q, values = base, base.dequantize()
            for _ in range(3):
                view = random_view(choices, q)
                q, values = view(q), view(values)
                assert torch.equal(q, values)
                if isinstance(q, QuantizedTensor) and q._parts() is not None:
                    with_codes += 1
                    assert torch.equal(
                        lowbit.Quantized(recipe, q.shape, q.codes, q.scales, q.zero_points, q.global_scale).dequantize(), values
                    )
    assert with_codes > 5


@each_recipe
def test_chunks_and_views_stay_quantized_and_share_memory(device, recipe):
    q = quantize(torch.randn(256, 256, device=device), recipe)
    for view in *q.chunk(2), *q.chunk(3, 1), q.T, q.view(-1), q[3], q.detach(), q.data:
        assert type(view) is QuantizedTensor and view._codes is q._codes
    assert q[128:].codes.data_ptr() == q.codes[128:].data_ptr()
    with pytest.raises(ValueError, match="cuts through"):
        _ = quantize(q, "mxfp8")[:, 5:].codes


@each_recipe
def test_arithmetic_acts_on_the_values(device, recipe):
    q, p = (quantize(torch.randn(4, 64, device=device), recipe) for _ in range(2))
    for f in (
        torch.sub,
        lambda a, b: 2 * a.sin() + b,
        lambda a, b: torch.cat([a, b]).sum(0),
        lambda a, b: a @ torch.ones_like(b).T,
        lambda a, b: a.double()[b > 0],
    ):
        got = f(q, p)
        assert type(got) is torch.Tensor and torch.equal(got, f(q.dequantize(), p.dequantize()))
    assert q.tolist() == q.dequantize().tolist() and q[1, 2].item() == q.dequantize()[1, 2].item() and recipe in repr(q)


@each_recipe
def test_writes_quantize_again_and_show_in_views(device, recipe):
    q, y = quantize(torch.randn(130, 64, device=device), recipe), torch.randn(130, 64, device=device)
    view, before, same = q.T, q.clone(), q
    q += y
    assert q is same and torch.equal(view.T, quantize(before.dequantize() + y, recipe)) and not torch.equal(before, q)
    assert torch.mul(y, 2, out=q) is q and torch.equal(q, quantize(y * 2, recipe))
    assert torch.equal(q.copy_(before), before) and torch.equal(q.quantize_(y), quantize(y, recipe))

    want = q.dequantize()
    want[1, 3:40] = 0
    q[1, 3:40] = 0
    assert not q[1, 3:40].any() and torch.equal(q[1], quantize(want, recipe)[1])
    if recipe not in ("fp8_tensor", "nvfp4", "ternary"):  # whose rows share a scale
        assert torch.equal(q[128:], want[128:])


def test_the_noop_flag(device):
    q, y = quantize(torch.randn(4, 64, device=device), "nvfp4"), torch.randn(4, 64, device=device)
    before = q.dequantize()
    assert torch.equal(q.quantize_(y, noop_flag=torch.ones(1, device=device)), before)
    assert torch.equal(q.quantize_(y, noop_flag=torch.zeros(1, device=device)), quantize(y, "nvfp4"))


def test_windows_move_in_place_but_do_not_grow():
    q = quantize(torch.randn(4, 64), "mxfp4")
    values = q.dequantize()
    assert torch.equal(q.t_().unsqueeze_(0), values.T[None])
    with pytest.raises(TypeError, match="resize_"):
        q.resize_(1000)


@each_recipe
def test_gradients_pass_straight_through(device, recipe):
    x, dy = torch.randn(4, 64, device=device, requires_grad=True), torch.randn(64, 2, device=device)
    (quantize(x, recipe).clone().chunk(2)[1].T.dequantize(torch.float16) * dy).sum().backward()
    assert torch.equal(x.grad, torch.cat([torch.zeros_like(dy.T), dy.T.half().float()]))

    leaf = torch.nn.Parameter(quantize(x.detach(), recipe))
    start = leaf.dequantize().detach()
    (leaf * leaf).sum().backward()
    assert type(leaf.grad) is torch.Tensor and torch.equal(leaf.grad, 2 * start)
    torch.optim.SGD([leaf], lr=0.25).step()
    assert torch.equal(leaf, quantize(start / 2, recipe))


def test_autograd_notices_a_write():
    q, x = quantize(torch.randn(4, 32)), torch.randn(4, 32, requires_grad=True)
    y = (q * x).sum()
    q.quantize_(torch.zeros(4, 32))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


@each_recipe
def test_saving_and_copying(device, recipe):
    q, file = quantize(torch.randn(6, 70, device=device, dtype=torch.bfloat16), recipe), io.BytesIO()
    tensors = {"whole": q, "view": q[1:, 3:].T, "parameter": torch.nn.Parameter(q)}
    want = {name: t.dequantize().cpu() for name, t in tensors.items()}
    torch.save(tensors, file)
    copies = [copy.deepcopy(tensors), {name: t.to("cpu", copy=True) for name, t in tensors.items()}]
    q.zero_()
    copies += [torch.load(io.BytesIO(file.getvalue()), weights_only=True, map_location=place) for place in (None, "cpu")]
    for restored in copies:
        for name, t in restored.items():
            assert type(t) is QuantizedTensor and t.recipe == q.recipe and torch.equal(t.dequantize().cpu(), want[name])
    assert all(isinstance(restored["parameter"], torch.nn.Parameter) for restored in (copies[0], *copies[2:]))


@each_recipe
def test_another_dtype_keeps_the_codes(recipe):
    q = quantize(torch.randn(4, 64), recipe)
    half = q.half()
    assert half.dtype is torch.float16 and torch.equal(half, q.dequantize(torch.float16))
    assert_near(half.mul_(2), 2 * q, 0.5)


def test_views_in_inference_mode_of_a_tensor_from_outside():
    q, x = quantize(torch.randn(4, 64), "mxfp4"), torch.randn(2, 64)
    want = x @ q.T
    with torch.inference_mode():
        assert torch.equal(x @ q.T, want) and torch.equal(q.detach(), q)
        q.chunk(2)[1].zero_()
    assert q[:2].any() and not q[2:].any()


def test_dlpack_and_formatting_give_the_values():
    q = quantize(torch.randn(4, 64), "int4")
    assert torch.equal(torch.from_dlpack(q.T), q.dequantize().T) and f"{q[1, 2]:.3f}" == f"{q.dequantize()[1, 2]:.3f}"
    with pytest.raises(BufferError):
        q.__dlpack__(copy=False)


def test_sharing_memory():
    layer, x = lowbit.torch.Linear(64, 4, recipe="nvfp4"), torch.randn(2, 64)
    want, q = layer(x), layer.weight
    assert not q.is_shared()
    assert torch.equal(layer.share_memory()(x), want) and q.is_shared() and q.codes.is_shared() and q.global_scale.is_shared()


def test_setting_data():
    q, other = quantize(torch.randn(4, 32), "int8"), quantize(torch.randn(3, 5), "mxfp4")
    q.data = x = torch.randn(2, 7, dtype=torch.float16)
    assert q.dtype is torch.float16 and torch.equal(q, quantize(x, "int8"))
    q.data = other
    assert q.codes is other.codes and torch.equal(q, other)


def test_a_wrong_argument_is_named():
    q = quantize(torch.randn(4, 32))
    for error, message, call in [
        (TypeError, "x is float64", lambda: quantize(torch.randn(4).double())),
        (TypeError, "x is of type list", lambda: quantize([1.0])),
        (ValueError, "recipe", lambda: quantize(q, "fp9")),
        (TypeError, "dtype is torch.int8", lambda: q.dequantize(torch.int8)),
        (ValueError, "tensor has the shape", lambda: q.quantize_(torch.randn(32, 4))),
        (TypeError, "tensor is of type list", lambda: q.quantize_([1.0])),
        (TypeError, "tensor is f64", lambda: q.quantize_(torch.randn(4, 32).double())),
        (ValueError, "noop_flag has the shape", lambda: q.quantize_(q, noop_flag=torch.ones(2))),
        (ValueError, "codes has the shape", lambda: QuantizedTensor("fp8", (4, 33), q.codes, q.scales)),
        (ValueError, "scales has the shape", lambda: QuantizedTensor("fp8", (4, 32), q.codes, q.scales[1:]).dequantize()),
    ]:
        with pytest.raises(error, match=f"^{message}"):
            call()
