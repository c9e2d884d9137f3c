from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import mechkit as mk
from mechkit.hooks.engine import in_place, routes
from mechkit.hooks.request import Activation, LogProbs, Request, Shift, Write
from tests.hooks.mixes import assert_agree, plain_twin
from tests.tiny import FAMILIES, ODD_FAMILIES, tiny_model, tiny_tokenizer

START = tuple(range(20, 80))


def requests(count):
    """Ragged ends after a long start, every other one edited."""
    for n in range(count):
        tokens, shift = (*START, *range(100 + n % 5, 103 + n % 7 + n % 5)), Shift(torch.ones(32))
        end = len(tokens) - 1
        reads = Activation("resid_post", (2,), (end,)), LogProbs((end,), (7,))
        yield Request(tokens, (Write("resid_post", n % 3, (end - 1,), shift),) * (n % 2), reads)


@pytest.mark.parametrize("family", FAMILIES | ODD_FAMILIES)
def test_a_long_shared_start_gives_the_plain_answers(family, caplog):
    model = mk.load(tiny_model(family), tokenizer=tiny_tokenizer())
    expected = list(plain_twin(model).run(requests(12)))
    with mock.patch.object(in_place, "rearrange", wraps=in_place.rearrange) as taken:
        for _ in range(2):  # the second time, the start is remembered
            assert_agree(model.run(requests(12)), expected)
    assert "in place" not in caplog.text
    assert taken.called or family not in ("gpt2", "llama", "qwen3", "gpt_neox")


class Count(TorchDispatchMode):
    """Operations, and those for which a GPU would make the host wait."""

    operations = waits = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.operations += 1
        self.waits += func.__name__.partition(".")[0] in ("_local_scalar_dense", "nonzero", "equal")
        return func(*args, **kwargs or {})


def test_a_batch_never_waits_for_the_host_and_its_operations_do_not_grow_with_its_requests(model):
    forward, counts = routes._forward, []

    def counted(*arguments):
        with Count() as count:
            forward(*arguments)
        counts.append(count)

    list(model.run(requests(6)))
    with mock.patch.object(routes, "_forward", counted):
        for size in (12, 120):
            list(model.run(requests(size)))
    few, many = counts
    assert few.waits == many.waits == 0 and many.operations < 1.2 * few.operations


def test_a_long_shared_start_under_autocast_gives_the_plain_answers():
    with torch.autocast("cpu"):
        model = mk.load(tiny_model(), tokenizer=tiny_tokenizer())
        found, expected = (list(own.run(requests(6))) for own in (model, plain_twin(model)))
    torch.testing.assert_close(found, expected, rtol=0.05, atol=0.2)
