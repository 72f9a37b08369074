import copy
import io

import pytest
import torch
from support import MODEL, TESTDATA, run_examples
from tensors import RECIPES, assert_near
from torch import nn

import lowbit
from lowbit.torch import Linear, QuantizedTensor, linear, quantize, quantize_


@pytest.mark.parametrize("recipe", [*RECIPES, "int8", "mxfp6", lowbit.Recipe("fp8", block=(1, 24))], ids=str)
def test_inference(device, recipe):
    dense, x = nn.Linear(160, 70, device=device, dtype=torch.bfloat16), torch.randn(2, 3, 160, device=device, dtype=torch.bfloat16)
    layer = Linear.from_dense(dense, recipe)
    with torch.no_grad():
        y = layer(x)
        assert type(y) is torch.Tensor and y.dtype is torch.bfloat16
        assert_near(y, nn.functional.linear(x, layer.weight.dequantize(), dense.bias), 0.015)
        assert torch.equal(nn.functional.linear(x, layer.weight, dense.bias), y)
        assert torch.equal(x @ layer.weight.T, linear(x, layer.weight))
    with torch.inference_mode():
        assert torch.equal(nn.functional.linear(x, layer.weight, dense.bias), y)


def test_a_slice_of_stacked_weights(device):
    stack, x = quantize(torch.randn(3, 7, 64, device=device), "int8"), torch.randn(5, 64, device=device)
    for weight in stack[1], stack[2, 1:], stack.view(21, 64)[::2], stack.view(42, 32).view(21, 64):
        assert_near(linear(x, weight), x @ weight.dequantize().T, 0.015)
    torch.testing.assert_close(linear(x[:, :7], stack[0].T), x[:, :7] @ stack[0].dequantize())


def test_frozen_weights_pass_gradients_on(device):
    layer, x = Linear(64, 32, device=device, recipe="int4"), torch.randn(5, 64, device=device, requires_grad=True)
    dy = torch.randn(5, 32, device=device)
    layer(x).add_(1).backward(dy)
    assert layer.weight.grad is None
    torch.testing.assert_close((x.grad, layer.bias.grad), (dy @ layer.weight.dequantize(), dy.sum(0)))
    layer.weight.requires_grad_()
    layer(x).backward(dy)
    torch.testing.assert_close(layer.weight.grad, dy.T @ x.detach())


@pytest.mark.parametrize("inference", [False, True])
def test_a_layer_follows_its_weights(device, inference):
    with torch.inference_mode(inference), torch.no_grad():
        layer, other = (Linear(64, 32, device=device, recipe="nvfp4") for _ in range(2))
        x = torch.randn(5, 64, device=device)
        first = layer(x)
        layer.load_state_dict(other.state_dict())
        assert torch.equal(layer(x), other(x)) and not torch.equal(first, other(x))
        layer.weight[3] = 0
        layer.bias.data.zero_()
        assert not layer(x)[:, 3].any()


def test_a_layer_is_saved_copied_and_moved(device):
    layer, x, file = Linear(64, 32, recipe="ct_int4_asym"), torch.randn(5, 64), io.BytesIO()
    want = layer(x)
    torch.save(layer.state_dict(), file)
    loaded = Linear(64, 32, device="meta", recipe="ct_int4_asym")
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True), assign=True)
    assert torch.equal(loaded(x), want) and torch.equal(copy.deepcopy(layer)(x), want)
    layer.to(device, torch.bfloat16)
    assert isinstance(layer.weight, QuantizedTensor) and "ct_int4_asym" in repr(layer)
    assert_near(layer(x.to(device, torch.bfloat16)).cpu(), want, 0.02)
    with torch.autocast(device.type, torch.float16):
        assert layer(x.to(device)).dtype is torch.float16


@pytest.mark.parametrize("recipe", ["fp8", "fp8_tensor", "mxfp8", "te_block"])
@pytest.mark.parametrize("tokens", [7, 128])
def test_a_training_step_quantizes_along_each_sum(device, recipe, tokens):
    wide = lowbit.Recipe(recipe, element="e5m2")
    layer = Linear(256, 128, device=device, dtype=torch.bfloat16, recipe=recipe, trainable=True, gradient_recipe=wide)
    x, dy = (torch.randn(2, tokens, size, device=device, dtype=torch.bfloat16) for size in (256, 128))
    y = layer(x.requires_grad_())
    y.backward(dy)

    def product(a, a_recipe, b):
        return quantize(a.detach(), a_recipe).dequantize(torch.float32) @ quantize(b.detach(), recipe).dequantize(torch.float32).T

    assert_near(y, product(x, recipe, layer.weight) + layer.bias, 0.006)
    assert_near(x.grad, product(dy, wide, layer.weight.T), 0.006)
    assert_near(layer.weight.grad, product(dy.flatten(0, 1).T, wide, x.flatten(0, 1).T), 0.006)


def test_training_ends_near_full_precision(device):
    dense = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 16)).to(device)
    x = torch.randn(128, 32, device=device)
    target, losses = (x @ torch.randn(32, 16, device=device) / 6).sin(), []
    for model in quantize_(copy.deepcopy(dense), "mxfp8", trainable=True), dense:
        optimizer = torch.optim.Adam(model.parameters(), 0.003)
        for _ in range(60):
            optimizer.zero_grad()
            (loss := nn.functional.mse_loss(model(x), target)).backward()
            optimizer.step()
        losses.append(loss.item())
    assert losses[0] < 1.2 * losses[1] < 0.25 * target.square().mean() and losses[0] != losses[1]


def quantized_layers(model):
    return {name for name, module in model.named_modules() if isinstance(getattr(module, "weight", None), QuantizedTensor)}


def test_which_layers_are_quantized():
    def model():
        layers = nn.ModuleList(nn.ModuleDict({name: nn.Linear(8, 8) for name in ("up", "gate")}) for _ in range(2))
        return nn.ModuleDict({"layers": layers, "lm_head": nn.Linear(8, 8)})

    whole, chosen = quantize_(model(), "int4"), quantize_(model(), "int4", only=["*.1.*", "lm_head"])
    assert quantized_layers(whole) == {"layers.0.up", "layers.1.up", "lm_head"} and quantized_layers(chosen) == {"layers.1.up", "lm_head"}
    assert (whole.lm_head.weight.recipe.element, chosen.lm_head.weight.recipe.element) == ("int8", "int4")
    assert quantized_layers(quantize_(model(), skip=["layers.0", "lm_head"])) == {"layers.1.up"}
    assert type(quantize_(model(), trainable=True).lm_head) is nn.Linear
    assert type(quantize_(nn.Linear(8, 8))) is Linear

    broken = model()
    broken["layers"][1]["up"].double()
    for error, message, options in (TypeError, "layers.1.up.weight is float64", {}), (ValueError, "scheme", {"scheme": "fp9"}):
        with pytest.raises(error, match=f"^{message}"):
            quantize_(broken, **options)
    with pytest.raises(ValueError, match="no linear layer"):
        quantize_(broken, only="down")
    with pytest.raises(ValueError, match="training needs 8-bit floats"):
        quantize_(broken, "int4", trainable=True)
    assert not quantized_layers(broken)


def test_modules_that_use_a_weight_themselves(device):
    attention, x = nn.MultiheadAttention(32, 2, device=device).eval(), torch.randn(5, 1, 32, device=device)
    want = attention(x, x, x)[0]
    assert_near(quantize_(attention, "int8")(x, x, x)[0], want, 0.02)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_transformers_model_generates(device, family, monkeypatch):
    transformers = pytest.importorskip("transformers")
    if family == "llama":
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    else:
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=64, n_embd=64, n_layer=1, n_head=2))
    model, prompt = model.to(device).eval(), torch.tensor([[1, 5, 9, 2]], device=device)
    reference = copy.deepcopy(model)
    quantize_(model, "int8")
    assert "lm_head" in quantized_layers(model) and type(model.get_input_embeddings().weight) is nn.Parameter
    monkeypatch.setattr(QuantizedTensor, "_decoded", None)  # no weight is expanded
    assert_near(model(prompt).logits, reference(prompt).logits, 0.03)
    assert model.generate(prompt, max_new_tokens=4, min_new_tokens=4, do_sample=False).shape == (1, 8)


def test_the_manuals_examples(monkeypatch, capsys):
    pytest.importorskip("transformers")
    monkeypatch.chdir(TESTDATA.parent)
    run_examples(with_torch=True)
    assert capsys.readouterr().out.startswith("tensor([[")


def test_a_wrong_argument_is_named():
    layer = Linear(64, 32, recipe="int4")
    for error, message, x in [
        (ValueError, "x has the shape", torch.randn(2, 63)),
        (TypeError, "x is f64", torch.randn(2, 64).double()),
        (ValueError, "x is on meta", torch.randn(2, 64, device="meta")),
        (TypeError, "x is of type list", [1.0]),
    ]:
        with pytest.raises(error, match=f"^{message}"):
            layer(x)
    for name, value in ("skip", None), ("only", [1]):
        with pytest.raises(TypeError, match=f"^{name} is"):
            quantize_(nn.Linear(4, 4), **{name: value})
    with pytest.raises(TypeError, match=r"^up is of type str"):
        lowbit.torch.swiglu_quantize(torch.randn(2, 64), "int8")


def test_a_model_from_the_meta_device_stays_quantized():
    loaded, x = quantize_(nn.Sequential(nn.Linear(64, 8)), "int4"), torch.randn(2, 64)
    model = quantize_(nn.Sequential(nn.Linear(64, 8, device="meta")), "int4").to_empty(device="cpu")
    model.load_state_dict(loaded.state_dict())
    assert isinstance(model[0].weight, QuantizedTensor)
    assert torch.equal(model(x), loaded(x))


def test_a_bias_may_be_quantized_and_other_kinds_are_named():
    x, weight, bias = torch.randn(2, 64), quantize(torch.randn(8, 64)), quantize(torch.randn(8))
    assert torch.equal(linear(x, weight, bias), linear(x, weight, bias.dequantize()))
    with pytest.raises(TypeError, match="bias is of type list"):
        linear(x, weight, [1])
    with pytest.raises(TypeError, match="x is sparse"):
        quantize(x.to_sparse())
