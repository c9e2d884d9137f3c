"""Patching by hand on a tiny Llama, with torch's own hooks and one forward pass at a time."""

import itertools

import numpy as np
import pandas as pd
import torch

CASTS = [("Mary", "John"), ("John", "Mary"), ("cat", "dog"), ("dog", "cat"), ("bag", "mat")]
PAIRS = pd.DataFrame(
    {
        "clean": f"When {a} and {b} went to the shop, {b} gave the bag to",
        "corrupt": f"When {a} and {b} went to the shop, {a} gave the bag to",
        "answer": a,
        "wrong": b,
        "place": "the shop",
    }
    for a, b in CASTS
)


def module_at(network, site, layer):
    """The module, and whether the site is its input."""
    block = network.model.layers[layer]
    return {
        "resid_pre": (block, True),
        "resid_post": (block, False),
        "attn_out": (block.self_attn.o_proj, False),
        "mlp_out": (block.mlp, False),
        "head": (block.self_attn.o_proj, True),
        "neuron": (block.mlp.down_proj, True),
        **{name: (getattr(block.self_attn, f"{name}_proj"), False) for name in "qkv"},
        "final_norm": (network.model.norm, False),
    }[site]


def forward(model, text, changes=None):
    """The logits of every position, with `changes[site, layer]` applied to that site's tensor."""
    handles = []
    for (site, layer), change in (changes or {}).items():
        module, is_input = module_at(model.network, site, layer)
        handles.append(
            module.register_forward_pre_hook(lambda _, a, f=change: (f(a[0][0].clone())[None],))
            if is_input
            else module.register_forward_hook(lambda _, __, x, f=change: f(x[0].clone())[None])
        )
    try:
        with torch.no_grad():
            tokens = torch.tensor([model.tokenizer.encode(text)], device=model.device)
            return model.network(tokens).logits[0]
    finally:
        for handle in handles:
            handle.remove()


def read(model, text, site, layer):
    seen = []
    forward(model, text, {(site, layer): lambda x: seen.append(x) or x})
    return seen[0]


def put(values, where=slice(None), columns=slice(None), source=None):
    def change(x):
        x[where, columns] = values[where if source is None else source, columns]
        return x

    return change


def token(model, word):
    (only,) = model.tokenizer.encode(f" {word}")
    return only


def logit_diff(model, row, logits):
    return float(logits[-1, token(model, row.answer)] - logits[-1, token(model, row.wrong)])


def effect(model, changes, pairs=PAIRS, mode="denoise", metric=logit_diff):
    """The normalized effect of `changes(donor_text)` on the base run."""
    base, donor = ("corrupt", "clean") if mode == "denoise" else ("clean", "corrupt")
    runs = [
        [
            metric(model, row, logits)
            for logits in (
                forward(model, getattr(row, base)),
                forward(model, getattr(row, donor)),
                forward(model, getattr(row, base), changes(getattr(row, donor))),
            )
        ]
        for row in pairs.itertuples()
    ]
    before, other, patched = np.mean(runs, axis=0)
    return (patched - before) / (other - before)


def cell_effect(model, site, layers, where=slice(None), columns=slice(None), **how):
    def changes(donor):
        return {(site, n): put(read(model, donor, site, n), where, columns) for n in layers}

    return effect(model, changes, **how)


def with_a_gap(model, count=12):
    """Pairs whose answers are the tokens that the corruption lowers and raises most."""
    words = [" John", " Mary", " cat", " dog", " bag", " mat", " good", " bad", " hot", " shop"]
    tokens = [model.tokenizer.encode(word)[0] for word in words]
    rows = []
    for row, (a, b) in enumerate(list(itertools.combinations(words, 2))[::2][:count]):
        clean, corrupt = (f"The{words[row % 10]} gave{word} to the" for word in (a, b))
        moved = (forward(model, clean) - forward(model, corrupt))[-1, tokens]
        rows.append((clean, corrupt, words[moved.argmax()][1:], words[moved.argmin()][1:]))
    return pd.DataFrame(rows, columns=["clean", "corrupt", "answer", "wrong"])
