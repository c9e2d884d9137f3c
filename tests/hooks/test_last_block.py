import pytest
from torch.utils._python_dispatch import TorchDispatchMode

import mechkit as mk
from mechkit.hooks.request import Activation, Request
from tests.hooks.mixes import assert_agree, plain_twin
from tests.tiny import FAMILIES, ODD_FAMILIES, tiny_encoder, tiny_model, tiny_tokenizer

LENGTH, WIDTH = 40, 32


class Flops(TorchDispatchMode):
    """torch's own counter hooks every module, which would switch the fast path off."""

    attention = products = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.__name__.partition(".")[0]
        if name in ("mm", "addmm"):
            self.products += 2 * len(args[-2]) * args[-1].numel()
        elif "attention" in name:
            self.attention += 4 * args[0].numel() * args[1].shape[2]
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("family", "key_width"), [("gpt2", 32), ("gpt_neox", 32), ("llama", 16), ("phi3", 16)]
)
def test_an_unread_token_costs_its_key_and_its_value_and_no_more(family, key_width):
    model = mk.load(tiny_model(family), tokenizer=tiny_tokenizer())
    read = Activation("resid_post", (0,), (LENGTH - 1,))
    requests = [Request(tuple(range(n, n + LENGTH)), reads=(read,)) for n in range(3)]
    assert_agree(model.run(requests), plain_twin(model).run(requests))
    block = 2 * sum(p.numel() for p in model._architecture.blocks[0].parameters() if p.ndim == 2)
    with Flops() as flops:
        list(model.run(requests))
    assert flops.attention == 3 * 4 * WIDTH * LENGTH
    assert flops.products == 3 * (block + (LENGTH - 1) * 4 * WIDTH * key_width)


@pytest.mark.parametrize("shared", [0, 25])
@pytest.mark.parametrize("family", [*FAMILIES, *ODD_FAMILIES, "bert"])
def test_rows_that_read_none_one_or_several_tokens_get_the_plain_answers(family, shared, caplog):
    network = tiny_encoder() if family == "bert" else tiny_model(family)
    model = mk.load(network, tokenizer=tiny_tokenizer())
    for site, layer in model.cells(model.sites, 1):
        requests = [
            Request(
                (*range(shared), *range(50 + n, 80 - n)),
                reads=(Activation(site, (layer,), (shared + 20, *range(1, 1 + n))),),
            )
            for n in range(4)
        ]
        assert_agree(model.run(requests), plain_twin(model).run(requests))
    assert "Batching is off" not in caplog.text


def test_an_adapter_on_a_fused_projection_is_not_passed_by():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, target_modules=["query_key_value"], init_lora_weights=False)
    model = mk.load(get_peft_model(tiny_model("gpt_neox"), config), tokenizer=tiny_tokenizer())
    requests = [Request(tuple(range(LENGTH)), reads=(Activation("resid_post", (1,), (30,)),))]
    assert_agree(model.run(requests), plain_twin(model).run(requests))
    assert model._shortcuts.allow("padded")


@pytest.mark.parametrize("layers", [3, 4])
@pytest.mark.parametrize(
    ("family", "key_heads"), [("olmo_hybrid", 2), ("minimax", 2), ("minimax", 4)]
)
def test_a_hybrid_is_read_rightly_at_every_kind_of_block(family, key_heads, layers, caplog):
    network = tiny_model(family, num_key_value_heads=key_heads, num_hidden_layers=layers)
    model = mk.load(network, tokenizer=tiny_tokenizer())
    for layer in range(layers):
        read = Activation("resid_post", (layer,), (LENGTH - 1,))
        requests = [Request(tuple(range(2, 2 + LENGTH)), reads=(read,))]
        assert_agree(model.run(requests), plain_twin(model).run(requests))
    assert "is off" not in caplog.text
    # MiniMax's linear attention has them in other columns than its names would say.
    if family == "minimax":
        kinds = model.network.config.layer_types
        assert {kinds[layer] for layer in model.layers_of("q")} == {"full_attention"}


def test_many_read_tokens_of_a_long_prompt_get_no_mask():
    model = mk.load(tiny_model(), tokenizer=tiny_tokenizer())
    read = Activation("resid_post", (0,), tuple(range(150, 250)), mean=True)
    requests = [Request(tuple(range(250)), reads=(read,))]
    assert_agree(model.run(requests), plain_twin(model).run(requests))
    with Flops() as flops:
        list(model.run(requests))
    assert flops.attention == 4 * WIDTH * 250 * 250
