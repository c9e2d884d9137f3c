"""`mk.explain_head`: why one head attends where it does, and what it then writes."""

from dataclasses import dataclass
from typing import Any, ClassVar, Unpack

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from mechkit.data import Prompter
from mechkit.data.spelling import Speller
from mechkit.explaining.transcript import read_prompt
from mechkit.figures.text import visible_token
from mechkit.hooks import HookedModel, load
from mechkit.hooks.request import Activation, Request
from mechkit.hooks.scores import ScoreForm, score_form
from mechkit.hooks.sites import parse_layers
from mechkit.hooks.stream import stream_of
from mechkit.inspection.promotion import promoted_by
from mechkit.messages import MechkitError
from mechkit.options import TranscriptOptions
from mechkit.results import Axis, Chart, Heatmap, Result, new_manifest, text_table
from mechkit.results.models import model_name
from mechkit.results.verbs import verb

WRITERS_DRAWN = 10
PROMOTED = 10


@dataclass(frozen=True, kw_only=True, eq=False)
class HeadExplanation(Result):
    """`table` has each writer's share of the score, through the `query` and through the `key`.

    Each column sums to `score`. A writer is the embedding, a head such as 9.6, an MLP such as m3,
    or the biases. `promoted` has the tokens that the head's output raises and lowers directly.
    """

    kind: ClassVar[str] = "head_explanation"
    pairs: np.ndarray  # [query's writer, key's writer], each in the table's order
    promoted: pd.DataFrame
    tokens: list[str]
    head: tuple[int, int]
    query: int
    key: int
    versus: int | str | None
    score: float
    attention: float  # from the query to the key

    def _largest(self, side: str) -> pd.DataFrame:
        return self.table.sort_values(side, key=abs, ascending=False, kind="stable").head(
            WRITERS_DRAWN
        )

    def _summary(self) -> str:
        sides = (
            self._largest(side)[["writer", side]]
            .reset_index(drop=True)
            .set_axis([f"{side}'s writer", "share"], axis=1)
            for side in ("query", "key")
        )
        return f"{self._title()}. {self._caption()}\n{text_table(pd.concat(sides, axis=1).head(6))}"

    def chart(self) -> Chart:
        down, across = self._largest("query"), self._largest("key")
        shares = self.pairs[np.ix_(down.index, across.index)]
        totals = np.r_[across["key"], np.nan]
        panel = Heatmap(
            np.vstack([np.column_stack([shares, down["query"]]), totals]),
            x=Axis("writer of the key", ticks=[*across["writer"], "all"]),
            y=Axis("writer of the query", ticks=[*down["writer"], "all"]),
            label="share of the score",
        )
        return Chart([panel], self._title(), self._caption())

    def _token(self, position: int) -> str:
        return f"{visible_token(self.tokens[position])} ({position})"

    def _title(self) -> str:
        return (
            "Head {}.{}".format(*self.head)
            + f", from {self._token(self.query)} to {self._token(self.key)}"
        )

    def _caption(self) -> str:
        less = ""
        if self.versus is not None:
            other = (
                self._token(self.versus) if isinstance(self.versus, int) else "the other keys' mean"
            )
            less = f", less that of {other},"
        raised = self.promoted[self.promoted["way"] == "raises"]["token"].head(5)
        return (
            f"{model_name(self.manifest['model'])}. The attention is {self.attention:.2f}, and its "
            f"score{less} is {self.score:.2f}. A share is direct, with the norms' divisors held, "
            "and is no causal effect. The head's output promotes "
            f"{' '.join(map(visible_token, raised))}."
        )


@verb("One transcript")
def explain_head(
    model: HookedModel | str,
    prompt: Any,
    *,
    head: str | tuple[int, int],
    query: int | str = -1,
    key: int | str | None = None,
    versus: int | str | None = "others",
    **options: Unpack[TranscriptOptions],
) -> HeadExplanation:
    """Split one attention score by what wrote its query and its key, and say what the head writes.

    Args:
        prompt: As for `mk.explain`; or token ids, or a task of one row.
        head: Its layer and number, as "9.6" or (9, 6).
        query: The token that attends: an index, or a piece of the prompt for its last token.
        key: The token attended to. By default the one that gets most, the first token aside.
        versus: A key whose score is taken away, since what raises all keys alike changes nothing.
            "others" is the mean of the rest but the first token, and "none" takes nothing away.

    Notes:
        The norms' divisors are held at their values in the run, so shares are direct, and no causal
        effect. A model with ALiBi, or a LayerNorm of its queries, is refused.

    Example:
        >>> prompt = "When Mary and John went to the shop, John gave a drink to"
        >>> mover = mk.explain_head(model, prompt, head="9.9")
        >>> mover.tokens[mover.key], mover.promoted["token"][0]
        (' Mary', ' Mary')
    """
    content, framing = read_prompt(prompt, dict(options))
    parts = head.split(".") if isinstance(head, str) else head
    if not isinstance(parts, list | tuple) or len(parts) != 2:
        raise MechkitError(f'Cannot read {head!r} as a head. Write its layer and number, as "9.6".')
    model = load(model)
    ((_, layer),) = model.cells("pattern", [parts[0]])  # type: ignore[list-item]
    (number,) = parse_layers([parts[1]], len(model.head_columns("head", layer)), "head")  # type: ignore[list-item]
    prompter = Prompter(model.tokenizer, **framing)
    tokens = prompter.encode(content).tokens

    def position(given: int | str) -> int:
        at = str(given) if str(given).removeprefix("-").isdecimal() else "span:token"
        return prompter.encode(content, at=[at], row={"token": given}).positions(at)[0]

    at = position(query)
    stream = stream_of(model, tokens)
    with model.weights() as architecture:
        form = score_form(architecture, tokens[: at + 1], layer, number, at)
    to = min(at, 1) + int(form.weights[min(at, 1) :].argmax()) if key is None else position(key)
    other = versus if versus == "others" else None if versus in (None, "none") else position(versus)
    contrast = _contrast(form, to, other)

    layers, every = tuple(range(layer + 1)), tuple(range(at + 1))
    sites = ("resid_pre", "head", "mlp_out", "q", "k")
    reads = tuple(Activation(site, layers, every) for site in sites)
    ((residuals, heads, mlps, q, k),) = model.run([Request(tokens, reads=reads)])
    size, residual = len(form.query), residuals[layer]
    names, queries, keys = list[str](), list[Tensor](), list[Tensor]()

    def add(some: list[str], written: Tensor) -> None:
        names.extend(some)
        queries.append(stream.carried("q", layer, number, residual[at:], written[:, at:])[:, 0])
        keys.append(stream.carried("k", layer, form.key_head, residual, written))

    with model.weights():
        add(["embedding"], residuals[:1])
        for below in range(layer):
            written = stream.written(below, heads[below])
            add([f"{below}.{n}" for n in range(len(written))], written)
            add([f"m{below}"], mlps[below][None])
        output = stream.written(layer, heads[layer][at:], [number])[0]
    by_query = _with_rest(torch.cat(queries), q[layer, at].view(-1, size)[number]) @ form.query.T
    own_keys = k[layer].unflatten(1, (-1, size))[:, form.key_head]
    by_key = torch.einsum(
        "t,tos,wts->wo", contrast, form.keys, _with_rest(torch.cat(keys), own_keys)
    )
    pairs, spell = (by_query @ by_key.T).numpy(), Speller(model.tokenizer)
    promoted = [row[1:] for row in promoted_by(model, output, PROMOTED, spell)]
    return HeadExplanation(
        table=pd.DataFrame(
            {"writer": [*names, "biases"], "query": pairs.sum(1), "key": pairs.sum(0)}
        ),
        manifest=new_manifest("explain_head", model=model.describe(), framing=prompter.describe()),
        pairs=pairs,
        promoted=pd.DataFrame(promoted, columns=["way", "rank", "token"]),
        tokens=spell(tokens),
        head=(layer, number),
        query=at,
        key=to,
        versus=other,
        score=float(contrast @ form.scores),
        attention=float(form.weights[to]),
    )


def _contrast(form: ScoreForm, key: int, versus: int | str | None) -> Tensor:
    """What each key's score is multiplied by."""
    seen = (form.weights > 0).nonzero()[:, 0].tolist()
    others: list[Any] = [n for n in seen if n not in (0, key)] if versus == "others" else [versus]
    if key not in seen or (versus is not None and not (others and set(others) <= {*seen} - {key})):
        raise MechkitError(
            f"The query sees the tokens {seen[0]} to {seen[-1]}. Name one of those as the key and "
            'another as versus, or give versus="none".'
        )
    contrast = torch.zeros_like(form.scores)
    contrast[key] = 1
    if versus is not None:
        contrast[others] = -1 / len(others)
    return contrast


def _with_rest(parts: Tensor, whole: Tensor) -> Tensor:
    """What no writer accounts for is the biases of the norm and of the projections."""
    return torch.cat([parts, (whole - parts.sum(0))[None]])
