"""Whether a dictionary fits a model and its text. A text's first token is left out throughout."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from mechkit.data import Prompter
from mechkit.data.corpus import stream_texts, windows
from mechkit.hooks.dictionaries.coder import Coder
from mechkit.hooks.model import HookedModel
from mechkit.hooks.request import Activation, Change, Function, LogProbs, Put, Request, Write
from mechkit.messages import MechkitError
from mechkit.results import Axis, Bars, Chart, Result, Series, new_manifest

if TYPE_CHECKING:
    from mechkit.hooks.dictionaries.dictionary import Dictionary

POOR, CLEARLY_BETTER = 0.5, 0.05  # of the variance
WINDOW, BRIEF = 128, 128  # tokens
SAMPLE = (
    "The ferry left an hour late, so we ate our lunch on the quay and watched the gulls.",
    "To install the program, open a terminal, change to its folder and run the setup script.",
    "Prices rose by 3% in March, the bank said on Tuesday, more than most economists had expected.",
    '"Where did you put the keys?" she asked. He shrugged, and went back to reading his letter.',
    "Plants take in water through their roots and use the energy of sunlight to make sugar.",
    "In 1848 the city council voted to build a bridge, but the work did not begin for ten years.",
)

Tokens = tuple[int, ...]


@dataclass(frozen=True, kw_only=True, eq=False)
class DictionaryFit(Result):
    """`table` has the variance explained at the dictionary's own place, and at others near it."""

    kind: ClassVar[str] = "dictionary_fit"
    variance_explained: float
    features_per_token: float
    loss_recovered: float  # (ablated - spliced) / (ablated - clean), under mean ablation
    losses: dict[str, float]  # clean, spliced and ablated, in nats a token
    warnings: list[str]

    def summary(self) -> str:
        own, made = self.manifest["dictionary"], self.manifest
        losses = ", ".join(f"{name} {value:.3f}" for name, value in self.losses.items())
        recovered = (
            f" Spliced in, it recovers {self.loss_recovered:.1%} of the loss that mean ablation "
            f"costs ({losses})."
        )
        if math.isnan(self.loss_recovered):
            recovered = f" Mean ablation costs no loss, so there is none to recover ({losses})."
        return " ".join([
            f"{own['name']} explains {self.variance_explained:.1%} of the variance at "
            f"{own['site']}, layer {own['layer']} of {made['model']['name']}, with "
            f"{self.features_per_token:,.1f} of {own['n_features']:,} features a token."
            f"{recovered * bool(losses)} That is on "
            f"{made['tokens']:,} tokens, with each text's first left out.",
            *self.warnings,
        ])  # fmt: skip

    def chart(self) -> Chart:
        table = self.table
        names = table["layer"].astype(str) + np.where(table["centered"], " centred", "")
        bars = Series(y=table["variance_explained"].clip(lower=-1))
        panel = Bars([bars], x=Axis("layer", ticks=list(names)), y=Axis("variance explained"))
        return Chart([panel], "A dictionary's fit", f"{self.summary()} Bars stop at -1.")


def tokenized(
    model: HookedModel, texts: Any, text: str | None, limit: int, framing: Mapping[str, Any]
) -> list[Tokens]:
    stream, _ = stream_texts(list(SAMPLE) if texts is None else texts, text)
    size, found, count = min(WINDOW, model.context or WINDOW), [], 0
    for window in windows(stream, Prompter(model.tokenizer, **framing), size):
        found.append(window.tokens)
        if (count := count + len(window.tokens)) >= limit:
            break
    return found


def brief(model: HookedModel, prompts: Iterable[Sequence[int]]) -> list[Tokens]:
    """A few of the user's prompts, and where those are short, built-in sentences."""
    found = [tuple(tokens[:BRIEF]) for tokens in islice(prompts, 4)]
    lacking = BRIEF - sum(map(len, found))
    return found + (tokenized(model, None, None, lacking, {}) if lacking > 0 else [])


def measure(
    model: HookedModel, dictionary: "Dictionary", texts: list[Tokens], *, loss: bool = True
) -> DictionaryFit:
    """Where the fit is poor, every layer is tried; otherwise only those beside its own."""
    texts, coder, own = [t for t in texts if len(t) > 1], dictionary.coder, dictionary.layer
    if (count := sum(len(tokens) - 1 for tokens in texts)) < 8:
        raise MechkitError("A dictionary is checked on at least 8 tokens. Give more text.")

    def read(layer: int) -> Tensor:
        reads = (Activation(dictionary.site, (layer,), tuple(range(1, len(t)))) for t in texts)
        requests = (Request(t, reads=(read,)) for t, read in zip(texts, reads, strict=True))
        return torch.cat([x[0] for (x,) in model.run(requests)]).to(model.device)

    explained, active = _explained(coder, x := read(own))
    turned = replace(coder, center=not coder.center)
    rows = [(own, coder.center, explained), (own, turned.center, _explained(turned, x)[0])]
    for layer in range(model.n_layers) if dictionary.site != "final_norm" else ():
        if layer != own and (abs(layer - own) == 1 or explained < POOR):
            rows.append((layer, coder.center, _explained(coder, read(layer))[0]))
    table = pd.DataFrame(rows, columns=["layer", "centered", "variance_explained"])
    losses, recovered = {}, np.nan
    if loss and model.causal and max(map(len, texts)) > 2:
        spliced = Function(lambda x: coder.rebuild(x, coder.encode(x)))
        changes = {"clean": None, "spliced": spliced, "ablated": Put(x.mean(0).cpu())}
        losses = {name: _loss(model, dictionary, texts, own) for name, own in changes.items()}
        if (cost := losses["ablated"] - losses["clean"]) > 0:
            recovered = (losses["ablated"] - losses["spliced"]) / cost
    return DictionaryFit(
        table=table.sort_values(["layer", "centered"], ignore_index=True),
        manifest=new_manifest(
            "check_sae", model=model.describe(), dictionary=dictionary.describe(), tokens=count
        ),
        variance_explained=explained,
        features_per_token=active,
        loss_recovered=recovered,
        losses=losses,
        warnings=_warnings(model, dictionary, table),
    )


def _explained(coder: Coder, x: Tensor) -> tuple[float, float]:
    """The share of the variance that is rebuilt, and the features that a token has."""
    missed = active = 0.0
    for some in x.split(256):
        features = coder.encode(some)
        missed += float((some - coder.rebuild(some, features)).square().sum())
        active += int(features.count_nonzero())
    spread = x - x.mean(0)
    spread = spread - coder.center * spread.mean(1, keepdim=True)
    return 1 - missed / (float(spread.square().sum()) or np.nan), active / len(x)


def _loss(
    model: HookedModel, own: "Dictionary", texts: list[Tokens], change: Change | None
) -> float:
    def request(tokens: Tokens) -> Request:
        at = tuple(range(1, len(tokens) - 1))
        writes = (Write(own.site, own.layer, at, change),) if change else ()
        return Request(tokens[:-1], writes, (LogProbs(at, tokens[2:]),))

    answered = model.run(request(tokens) for tokens in texts if len(tokens) > 2)
    return -float(torch.cat([log_probs for (log_probs,) in answered]).mean())


def _warnings(model: HookedModel, dictionary: "Dictionary", table: pd.DataFrame) -> list[str]:
    own, best = (
        table["variance_explained"].iloc[0],
        table.iloc[table["variance_explained"].fillna(-np.inf).argmax()],
    )
    start = (
        f"The dictionary {dictionary.name} explains {max(own, 0):.0%} of the variance at "
        f"{dictionary.site}, layer {dictionary.layer} of {model.name}"
    )
    if best["variance_explained"] >= max(own + CLEARLY_BETTER, POOR):
        better = f"{start}, and {best['variance_explained']:.0%}"
        if best["layer"] != dictionary.layer:
            return [
                f"{better} at layer {best['layer']}. If it belongs there, "
                f"give load_sae layer={best['layer']}."
            ]
        return [
            f"{better} if each activation is {'not ' * (not best['centered'])}centred, as "
            f"TransformerLens's processed weights leave it. "
            f"Give load_sae center={bool(best['centered'])}."
        ]
    made = f" Its file names the model {dictionary.trained_on}." * bool(dictionary.trained_on)
    poor = (
        f"{start}, so its features do not describe these activations.{made} Check the model, "
        "the site, and any scaling that its file leaves out."
    )
    return [poor] * (not own >= POOR)
