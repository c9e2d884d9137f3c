"""oneDNN's products are forced on here, whatever the processor and however small the weight."""

import pytest
import torch
from torch import nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

import mechkit as mk
from mechkit.runtime import kernels, widening
from tests.hooks.mixes import assert_agree, plain_twin, random_requests
from tests.tiny import FAMILIES, tiny_model, tiny_tokenizer

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def products(monkeypatch):
    """The products that went to oneDNN."""
    if not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        pytest.skip("this torch has no oneDNN")
    kernel, calls = torch.ops.mkldnn._linear_pointwise, []
    monkeypatch.setattr(kernels, "_onednn_is_quicker", lambda: True)
    monkeypatch.setattr(kernels, "SMALLEST_WEIGHT", 1)
    monkeypatch.setattr(
        torch.ops.mkldnn, "_linear_pointwise", lambda *args: calls.append(args) or kernel(*args)
    )
    return calls


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_the_fast_path_takes_them_and_equals_the_plain_path_which_does_not(family, products):
    model = mk.load(tiny_model(family), tokenizer=tiny_tokenizer())
    requests = random_requests(model, 0)
    plain = plain_twin(model)
    products.clear()  # loading makes a trial run
    expected = list(plain.run(requests))
    assert not products
    assert_agree(model.run(requests), expected)
    assert products
    assert all(model._shortcuts.passed.values())


@pytest.mark.parametrize("layer", [nn.Linear(9, 5), nn.Linear(9, 5, bias=False), Conv1D(5, 9)])
def test_a_layer_gives_its_float64_result(layer, products):
    x = torch.randn(3, 4, 18, generator=torch.Generator().manual_seed(0))[..., ::2]
    with torch.no_grad(), kernels.quick_products(CPU):
        found = layer.float()(x)
    assert len(products) == 1
    torch.testing.assert_close(found, layer.double()(x.double()).float())


@pytest.mark.parametrize("layer", [nn.Linear(9, 5), Conv1D(5, 9)])
def test_a_gradient_equals_the_usual_one(layer, products):
    x = torch.randn(3, 4, 9, generator=torch.Generator().manual_seed(0), requires_grad=True)
    with kernels.quick_products(CPU, {}):
        total = layer(x).square().sum()
    (found,), (usual,) = (torch.autograd.grad(own, x) for own in (total, layer(x).square().sum()))
    assert len(products) == 2
    torch.testing.assert_close(found, usual)


def test_a_changed_weight_is_packed_anew():
    model = mk.load(tiny_model(), tokenizer=tiny_tokenizer())
    before = mk.capture(model, ["The cat sat"], layers=1).get()
    assert model._architecture.packed
    model.network.model.layers[1].mlp.up_proj.weight.data *= 2
    after, plain = (
        mk.capture(own, ["The cat sat"], layers=1).get() for own in (model, plain_twin(model))
    )
    assert after == pytest.approx(plain, abs=1e-4) and after != pytest.approx(before, abs=1e-2)


def test_other_types_and_the_switch_keep_the_usual_kernel(products, monkeypatch):
    layer, x = nn.Linear(9, 5), torch.ones(4, 9)
    with torch.no_grad():
        with torch.autocast("cpu"), kernels.quick_products(CPU):
            assert layer(x).dtype == torch.bfloat16
        with kernels.quick_products(CPU):
            assert layer(x[:0]).shape == (0, 5)
            assert torch.addmm(torch.ones(4, 5), x, torch.ones(9, 5)).eq(10).all()
            assert layer.double()(x.double()).dtype == torch.float64
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
        with kernels.quick_products(CPU):
            layer.float()(x)
    assert not products


def test_the_quick_gelu_is_gpt2s_own_out_to_the_largest_numbers():
    x = torch.cat([torch.linspace(-12, 12, 2001), torch.tensor([-3e38, -1e20, 1e20, 3e38])])
    torch.testing.assert_close(
        kernels.quick_gelu(x), NewGELUActivation()(x.double()).float(), rtol=1e-6, atol=1e-6
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("turned", [False, True])
def test_a_widened_product_and_its_gradient_are_float64s_rounded_once(dtype, turned, monkeypatch):
    monkeypatch.setattr(widening, "FLOATS_AT_ONCE", 500)
    random = torch.Generator().manual_seed(0)
    x, weight, bias, slope = (
        torch.randn(shape, generator=random).to(dtype)
        for shape in ((20, 48), (70, 48), (70,), (20, 70))
    )
    with widening.Widened():
        x.requires_grad_()
        found = (
            torch.addmm(bias, x, weight.T.contiguous())
            if turned
            else torch.nn.functional.linear(x, weight, bias)
        )
    (gradient,) = torch.autograd.grad(found, x, slope)
    assert type(found.grad_fn).__name__.startswith("WithGradient")
    exact = x.double() @ weight.double().T + bias.double(), slope.double() @ weight.double()
    for ours, theirs in zip((found, gradient), exact, strict=True):
        torch.testing.assert_close(ours, theirs.to(dtype), rtol=torch.finfo(dtype).eps, atol=1e-5)
