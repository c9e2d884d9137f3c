"""Edits to export, and the predictions that an export must give."""

import numpy as np
import torch

import mechkit as mk

TEXT = "The cat sat on the mat and the dog ran"
EVERYWHERE = {"at": "all", "on": "both"}


def direction(layer=1, site="resid_post", seed=0, width=32):
    vector = np.random.default_rng(seed).normal(size=width).astype("f") / 2
    return mk.Direction.of(vector, layer=layer, site=site)


def plain_log_probs(network, tokenizer, text=TEXT):
    with torch.no_grad():
        tokens = torch.tensor([tokenizer(text).input_ids])
        return network(tokens, use_cache=False).logits[0, -1].log_softmax(-1)


def hooked_log_probs(model, edits, text=TEXT):
    given = []

    def keep(log_probs, row):
        given.append(log_probs.detach().cpu())
        return 0.0

    mk.score(model, [text], edits=edits, metric=keep)
    return given[-1]
