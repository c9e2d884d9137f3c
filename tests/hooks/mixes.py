"""Random mixes of requests, and the test that two runs of them agree."""

import random

import torch

import mechkit as mk
from mechkit.hooks.request import (
    Activation,
    Distribution,
    Divergence,
    Logits,
    LogProbs,
    LowRank,
    Put,
    Request,
    Shift,
    Top,
    Write,
)
from mechkit.hooks.sites import HEAD_SITES
from tests.tiny import VOCAB


def plain_twin(model):
    return mk.load(model.network, tokenizer=model.tokenizer, fast=False)


def random_write(model, rng, length):
    site, layer = rng.choice(model.cells(model.sites))
    positions = tuple(rng.sample(range(length), rng.randint(1, min(3, length))))
    columns = rng.choice(model.head_columns(site, layer)) if site in HEAD_SITES else None
    width = len(columns) if columns else model.site_width(site, layer)
    change = rng.choice(
        [
            Shift(torch.randn(width), relative=False),
            Shift(0.1 * torch.randn(len(positions), width), relative=True),
            Put(torch.randn(len(positions), width)),
            LowRank(torch.randn(width, 2) / 6, torch.randn(2), torch.randn(2, width) / 6),
        ]
    )
    return Write(site, layer, positions, change, columns)


def random_read(model, rng, length, kinds):
    positions = tuple(rng.choices(range(length // 2, length), k=rng.randint(1, 3)))
    tokens = tuple(rng.choices(range(VOCAB), k=len(positions)))
    site, layer = rng.choice(model.cells(model.sites))
    other = layer if site == "final_norm" else rng.randint(0, layer)
    layers = tuple({layer, other} & {*next(run for run in model.alike(site) if layer in run)})
    reads = [
        Activation(site, layers, (*positions, rng.randrange(length)), mean=rng.random() < 0.3),
        Logits(positions, tokens),
        LogProbs(positions, tokens),
        Top(positions, rng.randint(1, 2)),
        Distribution(positions),
        Divergence(positions, torch.randn(len(positions), VOCAB).log_softmax(-1)),
    ]
    return rng.choice(reads[:kinds])


def random_requests(model, seed):
    """Ragged prompts that share starts, some of them several times over under other edits."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    kinds = rng.choice([1, 2, 6])
    prompts = [tuple(rng.choices(range(VOCAB), k=rng.randint(1, 14)))]
    for _ in range(3):
        start = rng.choice(prompts)[: rng.randint(0, 14)]
        prompts.append(start + tuple(rng.choices(range(VOCAB), k=rng.randint(1, 6))))
    requests = []
    for tokens in prompts:
        for _ in range(rng.randint(1, 4)):
            writes = tuple(random_write(model, rng, len(tokens)) for _ in range(rng.randint(0, 2)))
            for answer in ((), (5, 6))[: rng.randint(1, 2)]:
                length = len(tokens + answer)
                reads = tuple(random_read(model, rng, length, kinds) for _ in range(2))
                requests.append(Request(tokens + answer, writes, reads))
    return requests


def assert_agree(got, expected):
    for mine, theirs in zip(got, expected, strict=True):
        for a, b in zip(mine, theirs, strict=True):
            assert a.shape == b.shape
            assert (a - b).abs().max() <= 1e-4 * max(1.0, b.abs().max())
