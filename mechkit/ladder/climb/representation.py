"""The evidence for rungs 3 and 4: probes for success, and what they are compared with."""

from functools import partial
from typing import Any

import numpy as np
import torch

from mechkit.ladder.climb import pictures
from mechkit.ladder.climb.study_run import EDIT_SITE, Lab
from mechkit.ladder.rungs import representation as rules
from mechkit.ladder.rungs.representation import attempt
from mechkit.ladder.rungs.verdict import Rung
from mechkit.probes import NotTestable, Sweep, Transfer, probe, transfer

ROWS_UNEMBEDDED = 128


def correlation(lab: Lab) -> Rung:
    """Rung 3, beside what predicts success without a probe, and any columns to be decoded."""
    found = sweeps(lab)
    if isinstance(found, NotTestable):
        rung = rules.correlation(found)
    else:
        rung = rules.correlation(found, _references(lab, found[0]).baselines)
        rung = rung.pictured(pictures.by_layer(found[0]))
    for number, column in enumerate(lab.study.probe.transfer, start=1):
        rung = _decoded(lab, rung, column, f"decode.{number}")
    return rung


def generalization(lab: Lab, replica: Lab | None) -> Rung:
    """Rung 4, on each family, each paraphrase and the second model."""
    study = lab.study
    axes = (
        {name: attempt(_sweep, lab, holdout=name) for name in study.families},
        {name: attempt(_carried, lab, name) for name in study.named("paraphrase")},
        {str(study.replicate): sweeps(replica)} if replica else {},
    )
    rung, chart = rules.generalization(*axes), pictures.unseen(*axes)
    return rung.pictured(chart) if chart else rung


def sweeps(lab: Lab) -> list[Sweep] | NotTestable:
    """The probes for success that rung 3 is decided on."""
    return rules.refolded(partial(_sweep, lab))


def _settings(lab: Lab, *conditions: str) -> dict[str, Any]:
    """A probe's keywords, at the positions that all these conditions have."""
    study, plan = lab.study, lab.plan
    at = [
        p for p in plan.positions[study.target] if all(p in plan.positions[c] for c in conditions)
    ]
    return {
        "site": study.probe.site,
        "layers": plan.probe_layers,
        "at": at or ["last"],
        "permutations": study.probe.permutations,
        "seed": study.seed,
    }


def _sweep(lab: Lab, turn: int = 0, *, holdout: str | None = None) -> Sweep:
    target, settings = lab.study.target, _settings(lab) | {"seed": (lab.study.seed + turn) % 2**32}
    successes = lab.successes(target)
    successes.check()
    name = f"unseen.{lab.study.families.index(holdout) + 1}" if holdout else "probe"
    return lab.step(
        name + f".{1 + turn}" * bool(turn),
        [lab.inputs(target), settings, holdout],
        lambda: successes.sweep(lab.activations(target), holdout=holdout, **settings),
    )


def _carried(lab: Lab, paraphrase: str) -> Transfer:
    target, settings = lab.study.target, _settings(lab, paraphrase)
    own, other = lab.successes(target), lab.successes(paraphrase)
    own.check()
    other.check()
    return lab.step(
        f"carried.{paraphrase}",
        [lab.inputs(target), lab.inputs(paraphrase), settings],
        lambda: own.carry(lab.activations(target), other, lab.activations(paraphrase), **settings),
    )


def _references(lab: Lab, sweep: Sweep) -> Sweep:
    """The same sweep on the same folds, against predictors that need no hidden knowledge."""
    target, best = lab.study.target, sweep.best

    def compute() -> Sweep:
        acts = lab.activations(target)
        margin = lab.scores(target).table["margin"].to_numpy()
        final = _through_lens(lab, acts.get(EDIT_SITE, lab.model.n_layers - 1, "last"))
        site = best.site if best.site.startswith("resid") else EDIT_SITE
        here = _through_lens(lab, acts.get(site, best.layer, best.position))
        references = {
            "the first layer": acts.get(EDIT_SITE, 0, best.position),
            "the model's confidence": np.column_stack([np.abs(margin), final[:, 1:]]),
            "the logit lens": here[:, :1],
        }
        settings: dict[str, Any] = _settings(lab) | {"permutations": 0, "surface": False}
        settings["seed"] = sweep.manifest["seed"]
        return lab.successes(target).sweep(acts, baselines=references, **settings)

    return lab.step("references", sweep.manifest["step"], compute)


def _through_lens(lab: Lab, residuals: np.ndarray) -> np.ndarray:
    """`[row, 3]`: answer minus wrong where they part, the top log-probability, and the entropy."""
    parting = torch.tensor(
        [
            [answer[len(prompt.stem) - len(prompt.tokens)] for answer in prompt.answers[:2]]
            for prompt in lab.plan.target.prompts
        ]
    )
    parts = []
    for rows in torch.arange(len(residuals)).split(ROWS_UNEMBEDDED):
        logs = lab.model.lens(torch.from_numpy(residuals)[rows]).log_softmax(-1)
        right, wrong = logs.gather(1, parting[rows]).T
        entropy = torch.special.entr(logs.exp()).sum(-1)
        parts.append(torch.stack([right - wrong, logs.amax(-1), entropy], dim=1))
    return torch.cat(parts).numpy()


def _decoded(lab: Lab, rung: Rung, column: str, name: str) -> Rung:
    """Where a column can be read under the target, and whether its probe crosses conditions."""
    study, groups = lab.study, lab.plan.target.groups
    settings: dict[str, Any] = _settings(lab) | {"label": column}

    def swept() -> Sweep:
        return probe(lab.activations(study.target), group=groups, **settings)

    def crossed(conditions: list[str], placed: dict[str, Any]) -> Transfer:
        acts = {own: lab.activations(own) for own in conditions}
        return transfer(acts, group=groups, **placed)

    sweep = attempt(lab.step, name, [lab.inputs(study.target), settings], swept)
    if isinstance(sweep, NotTestable):
        return rung.beside(notes=[f'"{column}" cannot be probed. {sweep}'])
    matrices = {}
    for number, at in enumerate(settings["at"], start=1):
        having = [own for own in study.conditions if at in lab.plan.positions[own]]
        if len(having) > 1:
            placed = settings | {"at": at}
            inputs = [{own: lab.inputs(own) for own in having}, placed]
            matrices[at] = lab.step(f"{name}.{number}", inputs, partial(crossed, having, placed))
    title = f'Probes for "{column}", within and across conditions'
    note = f'That "{column}" can be decoded decides nothing: it says that the model read the item.'
    return rung.beside({title: rules.crossings(matrices, study.target)}, [note], [sweep.chart()])
