"""The tokens whose logits a unit raises and lowers directly, as if no later layer read it."""

from typing import Any

import pandas as pd
import torch
from torch import Tensor

from mechkit.data.spelling import Speller
from mechkit.hooks import HookedModel, linear
from mechkit.hooks.request import Activation, Request
from mechkit.inspection.readers import TokenReader
from mechkit.inspection.tallies import BEFORE, Examples

WRITERS = ("resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out", *linear.OUTPUT)
UNITS_AT_ONCE = 256


def promoted_tokens(
    model: HookedModel, reader: TokenReader, top: Examples, count: int, spell: Speller
) -> pd.DataFrame:
    """`unit`, `way`, `rank` and `token`. Empty for what writes nothing, as a probe or a key."""
    rows: list[tuple[Any, ...]] = []
    predicts = model.causal and model.network.get_output_embeddings() is not None
    predicts &= "final_norm" not in model.sites or model.site_width("final_norm") == model.width
    local = model.describe()["remote"] is not True
    if count and predicts and local and reader.site in WRITERS and reader.what != "probe":
        for some in torch.arange(len(reader.units), device="cpu").split(UNITS_AT_ONCE):
            vectors = _written(model, reader, some, top)
            with model.weights() as architecture:
                if reader.site in linear.OUTPUT:
                    vectors = linear.Projection(architecture, reader.site, reader.layer).push(
                        vectors
                    )
            found = promoted_by(model, vectors, count, spell)
            rows += [(reader.units[some[index]], *rest) for index, *rest in found]
    return pd.DataFrame(rows, columns=["unit", "way", "rank", "token"])


def promoted_by(
    model: HookedModel, vectors: Tensor, count: int, spell: Speller
) -> list[tuple[int, str, int, str]]:
    """Of vectors that are added to the residual: each one's index, a way, a rank and a token."""
    with model.weights() as architecture:
        logits = linear.promoted(architecture, vectors)[:, : len(model.tokenizer)]
    count = min(count, logits.shape[1])
    return [
        (index, way, rank, spell([token])[0])
        for way in ("raises", "lowers")
        for index, tokens in enumerate(logits.topk(count, largest=way == "raises").indices.tolist())
        for rank, token in enumerate(tokens, start=1)
    ]


def _written(model: HookedModel, reader: TokenReader, some: Tensor, top: Examples) -> Tensor:
    """What each of `some` units is, as a vector at its site."""
    if reader.direction:
        return torch.tensor(reader.direction.unit, device="cpu")[None]
    units, width = (
        torch.tensor(reader.units, device="cpu")[some],
        model.site_width(reader.site, reader.layer),
    )
    if reader.dictionary:
        return reader.dictionary.coder.decoder[units]
    if reader.what != "head":
        return torch.nn.functional.one_hot(units, width).float()
    # A head has no one vector. Take what it writes on its top example, after the context shown.
    vectors = torch.zeros(len(some), width, device="cpu")
    starts = [tuple(ids[ids >= 0].tolist()) for ids in top.ids[0, some, : BEFORE + 1]]
    reads = (Activation("head", (reader.layer,), (len(tokens) - 1,)) for tokens in starts)
    answered = model.run(
        Request(start, reads=(read,)) for start, read in zip(starts, reads, strict=True)
    )
    for vector, head, (values,) in zip(vectors, units, answered, strict=True):
        columns = list(model.head_columns("head", reader.layer)[head])
        vector[columns] = values[0, 0, columns]
    return vectors
