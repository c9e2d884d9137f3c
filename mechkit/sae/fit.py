"""Whether a dictionary fits a model and its text.

A text's first token is left out throughout, and so are special tokens, which often act as one.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from mechkit.data import Prompter
from mechkit.data.corpus import stream_texts, windows
from mechkit.data.outliers import outsized
from mechkit.hooks.model import HookedModel
from mechkit.hooks.request import Activation, Change, Function, LogProbs, Put, Request, Write
from mechkit.messages import MechkitError
from mechkit.results import Axis, Bars, Chart, Result, Series, new_manifest
from mechkit.sae.coder import Coder
from mechkit.sae.framing import as_trained
from mechkit.sae.placed import PlacedCoder
from mechkit.sae.training import WRITTEN, Conversion

POOR, CLEARLY_BETTER = 0.5, 0.05  # of the variance
CLEARLY_LESS = 0.9  # of the error that there was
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
    """`table` has the variance explained at the dictionary's own place, and at others near it.

    Places are compared by `without_outliers`, which leaves out tokens of an outsized norm.
    """

    kind: ClassVar[str] = "dictionary_fit"
    variance_explained: float
    features_per_token: float
    loss_recovered: float  # (ablated - spliced) / (ablated - clean), under mean ablation
    losses: dict[str, float]  # clean, spliced and ablated, in nats a token
    faults: list[str]

    @property
    def warnings(self) -> list[str]:
        return self.faults

    def _summary(self) -> str:
        made, sae = self.manifest, self.manifest["dictionary"]
        centred = ", centred" if sae.get("centered") else ""
        sentences = [
            f"{sae['name']} explains {self.variance_explained:.1%} of the variance at "
            f"{sae['site']}, layer {sae['layer']} of {made['model']['name']}{centred}, with "
            f"{self.features_per_token:,.1f} of {sae['n_features']:,} features a token."
        ]
        losses = ", ".join(f"{name} {value:.3f}" for name, value in self.losses.items())
        if losses and math.isnan(self.loss_recovered):
            sentences += [f"Mean ablation costs no loss, so there is none to recover ({losses})."]
        elif losses:
            sentences += [
                f"Spliced in, it recovers {self.loss_recovered:.1%} of the loss that mean ablation "
                f"costs ({losses})."
            ]
        special = f" and {count:,} special ones" if (count := made.get("special_tokens")) else ""
        sentences += [
            f"That is on {made['tokens']:,} tokens, with each text's first{special} left out."
        ]
        return " ".join(sentences)

    def chart(self) -> Chart:
        table = self.table
        names = table["layer"].astype(str) + np.where(table["centered"], " centred", "")
        bars = Series(y=table["variance_explained"].clip(lower=-1))
        panel = Bars([bars], x=Axis("layer", ticks=list(names)), y=Axis("variance explained"))
        return Chart(
            [panel],
            "A dictionary's fit",
            " ".join([self._summary(), *self.faults, "Bars stop at -1."]),
        )


class Score(NamedTuple):
    """How one coder does on the activations of one layer."""

    layer: int
    centered: bool
    variance_explained: float
    without_outliers: float
    error: float  # without the outliers, and but for each token's mean, which centring gets free
    features_per_token: float


def tokenized(
    model: HookedModel,
    dictionary: PlacedCoder,
    texts: Any,
    text: str | None,
    limit: int,
    framing: Mapping[str, Any],
) -> list[Tokens]:
    stream, _ = stream_texts(list(SAMPLE) if texts is None else texts, text)
    first = list(islice(stream, 1))
    framed = as_trained(framing, model.tokenizer, [c for _, c in first], dictionary=dictionary)
    size, found, count = min(WINDOW, model.context or WINDOW), [], 0
    for window in windows(chain(first, stream), Prompter(model.tokenizer, **framed), size):
        found.append(window.tokens)
        if (count := count + len(window.tokens)) >= limit:
            break
    return found


def brief(
    model: HookedModel, dictionary: PlacedCoder, prompts: Iterable[Sequence[int]]
) -> list[Tokens]:
    """A few of the user's prompts, and where those are short, built-in sentences."""
    found = [tuple(tokens[:BRIEF]) for tokens in islice(prompts, 4)]
    lacking = BRIEF - sum(map(len, _counted(model, found)))
    # The user's own prompts answer for a BOS that the tokenizer lacks.
    framing = {"bos": False} if model.tokenizer.bos_token_id is None else {}
    return found + (
        tokenized(model, dictionary, None, None, lacking, framing) if lacking > 0 else []
    )


def measure(
    model: HookedModel,
    dictionary: PlacedCoder,
    conversion: Conversion,
    texts: list[Tokens],
    *,
    loss: bool,
) -> tuple[DictionaryFit, Conversion]:
    """The fit, and `conversion` with the centring that fits, unless the user chose one.

    Where the fit is poor, every layer is tried; otherwise only those beside its own.
    """
    site, home = dictionary.site, dictionary.layer
    counted = [(t, at) for t, at in zip(texts, _counted(model, texts), strict=True) if at]
    if (count := sum(len(at) for _, at in counted)) < 8:
        raise MechkitError("A dictionary is checked on at least 8 tokens. Give more text.")

    def read(layer: int) -> Tensor:
        requests = (Request(t, reads=(Activation(site, (layer,), at),)) for t, at in counted)
        x = torch.cat([x[0] for (x,) in model.run(requests)]).to(model.device)
        if not x.isfinite().all():
            raise MechkitError(f"{model.name} gives NaN or infinity. Use float32 or bfloat16.")
        return x

    x, turned = read(home), replace(conversion, center=not conversion.center)
    used, other = (_score(way.of(dictionary.stored), x, home) for way in (conversion, turned))
    if "center" not in dictionary.given and site in WRITTEN and _centring_helps(used, other):
        conversion, used, other = turned, other, used
    coder, scores = conversion.of(dictionary.stored), [used, other]
    for layer in model.layers_of(site) if site != "final_norm" else ():
        alike = model.site_width(site, layer) == x.shape[1]
        if layer != home and alike and (abs(layer - home) == 1 or not _fits(used)):
            scores.append(_score(coder, read(layer), layer))
    losses, recovered = {}, np.nan
    if loss and model.causal and any(at[0] < len(tokens) - 1 for tokens, at in counted):
        spliced = Function(lambda x: coder.rebuild(x, coder.encode(x)))
        changes = {"clean": None, "spliced": spliced, "ablated": Put(x.mean(0).cpu())}
        losses = {name: _loss(model, dictionary, counted, how) for name, how in changes.items()}
        if (cost := losses["ablated"] - losses["clean"]) > 0:
            recovered = (losses["ablated"] - losses["spliced"]) / cost
    table = pd.DataFrame(scores).drop(columns=["error", "features_per_token"])
    found = DictionaryFit(
        table=table.sort_values(["layer", "centered"], ignore_index=True),
        manifest=new_manifest(
            "check_sae",
            model=model.describe(),
            dictionary=dictionary.described_as(coder),
            tokens=count,
            special_tokens=sum(len(tokens) - 1 for tokens in texts) - count,
        ),
        variance_explained=used.variance_explained,
        features_per_token=used.features_per_token,
        loss_recovered=recovered,
        losses=losses,
        faults=[fault] if (fault := _fault(model, dictionary, scores)) else [],
    )
    return found, conversion


def _counted(model: HookedModel, texts: list[Tokens]) -> list[tuple[int, ...]]:
    """The positions of each text that the fit is measured on."""
    added = model.tokenizer.added_tokens_decoder
    special = {*model.tokenizer.all_special_ids, *(n for n in added if added[n].special)}
    return [tuple(at for at in range(1, len(t)) if t[at] not in special) for t in texts]


def _score(coder: Coder, x: Tensor, layer: int) -> Score:
    errors, centred_errors, active = [], [], 0
    for some in x.split(256):
        features = coder.encode(some)
        missed = some - coder.rebuild(some, features)
        errors.append(missed.square().sum(1))
        centred_errors.append(missed.var(1))
        active += int(features.count_nonzero())

    def explained(tokens: Tensor | slice) -> float:
        spread = x[tokens] - x[tokens].mean(0)
        if coder.center:
            spread = spread - spread.mean(1, keepdim=True)
        return 1 - float(torch.cat(errors)[tokens].sum()) / (float(spread.square().sum()) or np.nan)

    usual = torch.from_numpy(~outsized(x.norm(dim=1).cpu().numpy())).to(x.device)
    error = float(torch.cat(centred_errors)[usual].mean())
    return Score(
        layer, coder.center, explained(slice(None)), explained(usual), error, active / len(x)
    )


def _fits(score: Score) -> bool:
    return max(score.variance_explained, score.without_outliers) >= POOR


def _beats(score: Score, used: Score) -> bool:
    return score.without_outliers >= max(used.without_outliers + CLEARLY_BETTER, POOR)


def _centring_helps(used: Score, turned: Score) -> bool:
    """A token's mean is little of the variance, so a good fit shows the gain only in its error."""
    return _beats(turned, used) or (_fits(turned) and turned.error < CLEARLY_LESS * used.error)


def _loss(
    model: HookedModel,
    dictionary: PlacedCoder,
    counted: list[tuple[Tokens, tuple[int, ...]]],
    change: Change | None,
) -> float:
    requests = []
    for tokens, positions in counted:
        if at := tuple(p for p in positions if p < len(tokens) - 1):
            writes = (Write(dictionary.site, dictionary.layer, at, change),) if change else ()
            following = LogProbs(at, tuple(tokens[p + 1] for p in at))
            requests.append(Request(tokens[:-1], writes, (following,)))
    return -float(torch.cat([log_probs for (log_probs,) in model.run(requests)]).mean())


def _fault(model: HookedModel, dictionary: PlacedCoder, scores: list[Score]) -> str | None:
    """What is wrong with the first of `scores`, which is that of the dictionary as it is used."""
    used, turned, *elsewhere = scores
    start = (
        f"The dictionary {dictionary.name} explains {max(used.without_outliers, 0):.0%} of the "
        f"variance at {dictionary.site}, layer {dictionary.layer} of {model.name}"
    )
    if better := [score for score in (turned, *elsewhere) if _beats(score, used)]:
        best = max(better, key=lambda score: score.without_outliers)
        start = f"{start}, and {best.without_outliers:.0%}"
        if best is not turned:
            return (
                f"{start} at layer {best.layer}. If it belongs there, "
                f"give load_sae layer={best.layer}."
            )
        how = "centred" if best.centered else "not centred"
        return f"{start} if each activation is {how}. Give load_sae center={best.centered}."
    if _fits(used):
        return None
    made = f" Its file names the model {dictionary.trained_on}." if dictionary.trained_on else ""
    return (
        f"{start}, so its features do not describe these activations.{made} Check the model, "
        "the site, and any scaling that its file leaves out."
    )
