"""`mk.logit_attribution`: the direct share of each head and MLP in an answer's logit."""

from dataclasses import dataclass
from typing import ClassVar, Unpack

import numpy as np
import pandas as pd

from mechkit.behavior.items import check_columns, prepare
from mechkit.data.task import Task, TaskLike
from mechkit.hooks import Edits, HookedModel, as_edits, bind, load
from mechkit.hooks.sites import Layers
from mechkit.inspection.shares import LogitQuery, Part, direct_shares
from mechkit.messages import MechkitError, check_seed, counted
from mechkit.metrics.built_in import METRICS
from mechkit.metrics.measurement import need_one_token
from mechkit.options import AnswerOptions
from mechkit.results import (
    Axis,
    Bars,
    Chart,
    Heatmap,
    Lines,
    Reference,
    Result,
    Series,
    new_manifest,
    text_table,
)
from mechkit.results.models import model_name
from mechkit.results.verbs import verb
from mechkit.stats import mean_interval

PARTS_AT_ONCE = 512
PARTS_DRAWN, NEURONS_DRAWN = 12, 16
CONSTANTS = ("attn_bias", "mlp_bias", "final_bias")
MLP = ("mlp_out", "neuron", "mlp_bias")


@dataclass(frozen=True, kw_only=True, eq=False)
class Attribution(Result):
    """`table` has each part's mean share as `effect`, with its interval. They sum to `total`.

    A part's `site` is embedding, head, mlp_out or neuron; or attn_bias, mlp_bias, final_bias or
    logit_cap, where the model has such a thing. A hybrid's layer with no heads has attn_out, and
    Gemma 4's embedding for each layer is layer_input.
    """

    kind: ClassVar[str] = "attribution"
    headline: ClassVar[tuple[str, ...]] = ("total",)
    per_item: np.ndarray  # [item, row of `table`]
    logits: np.ndarray  # [item]: the model's own logit, or difference of logits
    groups: np.ndarray
    seed: int

    @property
    def total(self) -> float:
        """The model's own mean value."""
        return float(self.logits.mean())

    @property
    def by_layer(self) -> pd.DataFrame:
        """The sum of all shares up to each `layer`, from the constants and the embedding at -1."""
        layers = self.table["layer"].fillna(-1).to_numpy(int)
        layers[self.table["site"] == "logit_cap"] = layers.max()
        sums = self.per_item @ (layers[:, None] <= np.unique(layers))
        found = _estimates(sums, self.groups, self.seed)
        return pd.DataFrame({"layer": np.unique(layers), **found})

    def _summary(self) -> str:
        top = self.table.sort_values("effect", key=abs, ascending=False, kind="stable").head(10)
        shown = top.assign(
            **{n: top[n].astype(object).fillna("") for n in Part._fields if n in top}
        )
        return f"{self._caption()}\nThe largest shares:\n{text_table(shown)}"

    def chart(self) -> Chart:
        table, seed = self.table, self.seed
        heads, layers = table["head"].max() + 1, np.arange(table["layer"].max() + 1)
        mlps = [
            table["site"].isin(MLP) & (table["layer"] == layer).fillna(False) for layer in layers
        ]
        whole = _estimates(self.per_item @ np.array(mlps, dtype=float).T, self.groups, seed)
        by_head = (
            table[table["site"] == "head"].pivot(index="layer", columns="head").reindex(layers)
        )
        effect, low, high = (
            np.column_stack([by_head[name].to_numpy(float, na_value=np.nan), whole[name]])
            for name in whole
        )
        x, y = Axis("head", ticks=[*range(heads), "MLP"]), Axis("layer", ticks=list(layers))
        so_far, unit = self.by_layer, "share of the " + self.manifest["measure"]
        line = Series(x=so_far["layer"], y=so_far["effect"], low=so_far["low"], high=so_far["high"])
        panels: list[Heatmap | Lines | Bars] = [
            Heatmap(effect, x=x, y=y, title="Each head and MLP", label=unit, low=low, high=high),
            Lines(
                [line],
                x=Axis("layer"),
                y=Axis("sum of shares so far"),
                title="Accumulated",
                references=[Reference(self.total, "the model's own")],
            ),
        ]
        parts = table[table["site"].isin(["head", "mlp_out"])]
        top = parts.sort_values("effect", key=abs, ascending=False).head(PARTS_DRAWN)
        names = [
            f"{r.layer}.{r.head}" if r.site == "head" else f"m{r.layer}" for r in top.itertuples()
        ]
        bars = [Series(y=top["effect"], low=top["low"], high=top["high"])]
        x = Axis("head, or MLP", ticks=names)
        panels.append(Bars(bars, x=x, y=Axis(unit), title="The largest shares"))
        if len(neurons := table[table["site"] == "neuron"]):
            top = neurons.sort_values("effect", key=abs, ascending=False).head(NEURONS_DRAWN)
            names = [f"{row.layer}.{row.unit}" for row in top.itertuples()]
            bars = [Series(y=top["effect"], low=top["low"], high=top["high"])]
            x = Axis("layer.neuron", ticks=names)
            panels.append(Bars(bars, x=x, y=Axis(unit), title="The largest neurons"))
        return Chart(panels, "Direct logit attribution", self._caption())

    def _caption(self) -> str:
        intervals = ", with 95% intervals by group" * (len(set(self.groups)) > 1)
        return (
            f"{model_name(self.manifest['model'])}, {counted(len(self.logits), 'item')} in "
            f"{counted(len(set(self.groups)), 'group')}{intervals}. The shares sum to the "
            f"mean {self.manifest['measure']}, {self.total:.3g}. A direct share is not a causal "
            "effect: it leaves out whatever later layers make of a part's output."
        )


@verb("Looking inside")
def logit_attribution(
    model: HookedModel | str,
    items: TaskLike,
    *,
    neurons: Layers | None = None,
    edits: Edits = (),
    seed: int = 0,
    **options: Unpack[AnswerOptions],
) -> Attribution:
    """Split each answer's logit, less the wrong one's, among the heads and MLPs that write to it.

    Args:
        model: A model from `mk.load`, or its name.
        wrong: The column of wrong ones. With None, or with no column `wrong`, the answer's own
            logit is split.
        neurons: The layers whose MLP is split into its neurons.
        edits: In force during the run. They must leave the residual a sum of its parts.
        seed: Of a built-in task, and of the resampling.

    Notes:
        Each item's shares are checked to sum to the model's own value, so a model whose residual is
        no such sum is refused. A value's bias counts with its head, and `logit_cap` is what a soft
        cap on the logits takes away.

    Example:
        >>> items = [{"prompt": "One, two, three,", "answer": " four", "wrong": " nine"}]
        >>> split = mk.logit_attribution(model, items)
        >>> bool(abs(split.per_item.sum() - split.logits[0]) < 0.01)  # the shares add up
        True
    """
    task, metric = Task.of(items, options), METRICS["probability"]
    check_columns(task.changed(verbalizer=None), [metric])
    model = load(model)
    task = task.drawn(model.tokenizer, check_seed(seed))
    answers = task.answers()
    if any(len(right) > 1 or len(wrong) > 1 for right, wrong in answers):
        raise MechkitError("A logit is split for one answer and one wrong one. Give one of each.")
    edits = as_edits(edits, len(task.table), answers=task.has_wrong)
    layers = [] if neurons is None else [layer for _, layer in model.cells("neuron", neurons)]
    prepared = prepare(model, task, answers=answers, edits=edits)
    examples = prepared.examples([metric])
    need_one_token(model, examples, [metric], "logit attribution")
    prepared.join.run(model)
    runs = [LogitQuery.of(e, e.prompt, bind(model, edits, e.prompt, e.index)) for e in examples]
    parts, shares, logits = direct_shares(model, runs, layers)
    kept = [
        part.site not in CONSTANTS or share.any()
        for part, share in zip(parts, shares.T, strict=True)
    ]
    names = pd.DataFrame(parts)[kept].astype(dict.fromkeys(Part._fields[1:], "Int64"))
    groups = prepared.groups
    manifest = new_manifest(
        "logit_attribution",
        model=model.describe(),
        measure="logit difference" if task.has_wrong else "logit",
        **prepared.settings | {"wrong": task.wrong if task.has_wrong else None},
        neurons=layers,
        edits=[edit.describe() for edit in edits],
    )
    names = names.drop(columns=[] if layers else "unit").reset_index(drop=True)
    return Attribution(
        table=names.assign(**_estimates(shares[:, kept], groups, seed)),
        manifest=manifest,
        per_item=shares[:, kept],
        logits=logits,
        groups=groups,
        seed=seed,
    )


def _estimates(values: np.ndarray, groups: np.ndarray, seed: int) -> dict[str, np.ndarray]:
    some = np.array_split(values.astype(float), 1 + values.shape[1] // PARTS_AT_ONCE, axis=1)
    low, high = np.hstack([mean_interval(prompt, groups, seed=seed) for prompt in some])
    return {"effect": values.mean(axis=0, dtype=float), "low": low, "high": high}
