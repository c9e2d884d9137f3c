"""About how much work a study asks of its model. Tokens that prompts share are counted once."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from mechkit.data import Prompt, shared_start
from mechkit.hooks import HookedModel
from mechkit.ladder.study.plan import Plan
from mechkit.steering.evidence import PLACEBOS
from mechkit.steering.intervention import OTHER_DOSES, runs_needed

LONG = 5e12  # FLOP: about a minute on two CPU cores


@dataclass(frozen=True)
class Work:
    """Tokens through every block, and positions through the unembedding."""

    tokens: float = 0
    reads: float = 0

    def __add__(self, other: "Work") -> "Work":
        return Work(self.tokens + other.tokens, self.reads + other.reads)


def work_of(prompts: Iterable[Prompt], *, answered: bool = True) -> Work:
    """One pass over these prompts and their answers."""
    runs, reads = set(), 0
    for prompt in prompts:
        answers = prompt.answers if answered else ()
        runs |= {prompt.tokens + answer[:-1] for answer in answers} or {prompt.tokens}
        reads += _read(prompt) if answers else 0
    distinct = (len(b) - len(shared_start([a, b])) for a, b in pairwise([(), *sorted(runs)]))
    return Work(sum(distinct), reads)


def work_of_study(plan: Plan, n_layers: int) -> dict[str, Work]:
    """The work of each part of a study, were nothing saved yet and every rung testable."""
    study, items = plan.loaded.study, plan.hosted
    prompts = {
        name: [p for prompts in sets for p in prompts.prompts] for name, sets in plan.items.items()
    }
    unedited = sum((work_of(listed, answered=False) for listed in prompts.values()), Work())
    above = 1 - (np.mean(plan.edit_layers) + 1) / n_layers
    everywhere = "ablate_everywhere" in study.candidates and not study.label

    def replies(count: float) -> Work:
        return Work(count * (study.max_new_tokens - 1), count * study.max_new_tokens)

    def edited(some: Sequence[Prompt], times: float, *, whole: bool = everywhere) -> Work:
        """An edit of one token reruns what follows it; one of every token reruns all."""
        reads = times * sum(map(_read, some))
        rerun = Work(times * work_of(some).tokens if whole else above * reads, reads)
        return work_of(some) + rerun + replies(times * sum(not prompt.answers for prompt in some))

    work = {}
    if plan.loaded.subject.behaves:
        written = replies(len(prompts) * len(items) * bool(study.outcome))
        work["replies" if study.outcome else "scores"] = sum(
            map(work_of, prompts.values()), written
        )
    if plan.audited.any():
        rounds = plan.loaded.has_answers + study.audit.repeats * (study.audit.repeats > 1)
        swaps = sum((work_of(swapped.prompts) for swapped in plan.swapped.values()), Work())
        asked = Work(rounds * plan.audited.mean() * unedited.tokens)
        work["checks of scoring"] = (
            swaps + asked + replies(rounds * len(prompts) * plan.audited.sum())
        )
    if {3, 4, 5} & set(study.rungs):
        positions = set(plan.positions[study.target])
        generated = bool(positions & {"first_generated", "response_mean"})
        passes = 1 + generated + (generated and "decision" in positions)
        work["activations"] = Work(passes * unedited.tokens)
    if 5 in study.rungs:
        tried, placebos = _candidates(plan), study.intervention.placebos
        doses = 0 if study.candidates == ("ablate_everywhere",) else len(OTHER_DOSES)
        runs = runs_needed(
            0 if tried == 1 and placebos >= PLACEBOS else tried, plan.tune, placebos, doses
        )
        tune, test = (items.subset(half).prompts for half in (plan.tune, ~plan.tune))
        each = len(plan.loaded.verbalizers) if study.label else 1
        choosing, judging = (
            edited(half, each * n / len(half)) for half, n in zip((tune, test), runs, strict=True)
        )
        work["intervention"] = choosing + judging
        if 3 in study.rungs and not study.label:
            work["moving along the probe"] = edited(test, 1 + PLACEBOS, whole=False)
    if plan.batteries:
        each = 2 if study.label else 1
        work["other tasks"] = sum(
            (edited(b.prompts, each) for b in plan.batteries.values()), Work()
        )
    return work


def work_of_replicate(plan: Plan) -> dict[str, Work]:
    """The second model reads the items under the target alone."""
    prompts = [p for version in plan.items[plan.loaded.study.target] for p in version.prompts]
    read = work_of(plan.target.prompts, answered=False)
    return {"scores": work_of(prompts), "activations": read}


def announce_cost(plan: Plan, model: HookedModel) -> None:
    """Say what a long study will cost, before it starts."""
    work = sum(work_of_study(plan, model.n_layers).values(), Work())
    weights = sum(weight.numel() for weight in model.network.parameters())
    if (flop := 2 * weights * work.tokens) > LONG:
        print(
            f"This study runs up to about {work.tokens:,.0f} tokens, or {flop / 1e12:,.0f} TFLOP, "
            "less any steps that are saved. `mechkit check` shows where they go.",
            file=sys.stderr,
            flush=True,
        )


def _candidates(plan: Plan) -> int:
    """How many edits rung 5 chooses among, if all can be fitted."""
    study = plan.loaded.study
    if study.label:
        return len(plan.edit_layers) * len(study.probe.at) * len(study.strengths)
    rivals = len(study.named("control")) if study.contrast == "prompt" else 1
    along = {"condition": rivals or 1, "probe": 1 + plan.target.shared_answers, "success": 1}
    ablations = sum(along[name] for name in study.intervention.ablate_along)
    kinds = {f"steer_{name}": count * len(study.strengths) for name, count in along.items()}
    kinds |= {"ablate": ablations, "ablate_everywhere": ablations}
    kinds["patch"] = len(study.conditions) - 1 if study.host == study.target else 1
    return len(plan.edit_layers) * sum(kinds[kind] for kind in study.candidates)


def _read(prompt: Prompt) -> int:
    return len({answer[:length] for answer in prompt.answers for length in range(len(answer))})
