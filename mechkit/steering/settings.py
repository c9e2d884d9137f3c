"""The settings that `steer` tries: each kind of edit, along each direction, at each strength."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np

from mechkit.behavior.items import Items
from mechkit.data import shared_start
from mechkit.hooks import Add, Clamp, Edit, HookedModel, ProjectOut
from mechkit.hooks.request import Activation, Request
from mechkit.messages import MechkitError, choose
from mechkit.results import Direction
from mechkit.steering.ablation import erasure
from mechkit.steering.edit_inputs import EditInputs, read_all
from mechkit.steering.result import Candidate

WITH_STRENGTH = ("add", "clamp")
KINDS = (*WITH_STRENGTH, "project_out", "mean_ablate", "leace")
STRENGTHS = (0.5, 1.0, 2.0, 4.0)
RELATIVE_STRENGTHS = (0.05, 0.1, 0.2, 0.4)


def parse_strengths(strength: float | str | Sequence[float]) -> tuple[float, ...]:
    parts = str(strength).split(",") if isinstance(strength, str | Real | float) else strength
    try:
        strengths = tuple(dict.fromkeys(map(float, parts)))
    except (TypeError, ValueError):
        strengths = ()
    if not strengths or not np.isfinite(strengths).all():
        raise MechkitError(f'The strength "{strength}" is not a number, or a list like 1,2,4.')
    return strengths


@dataclass(frozen=True)
class EditSettings:
    """The kinds of edit and the strengths to try."""

    kinds: tuple[str, ...]
    strengths: tuple[float, ...]
    relative: bool

    @classmethod
    def parse(
        cls,
        edit: str | Sequence[str],
        strength: float | str | Sequence[float] | None,
        relative: bool,
    ) -> "EditSettings":
        names = KINDS if edit == "all" else edit.split(",") if isinstance(edit, str) else edit
        kinds = tuple(dict.fromkeys(choose(name.strip(), KINDS, "edit") for name in names))
        if not kinds or ((strength is not None or relative) and not {*kinds} & {*WITH_STRENGTH}):
            raise MechkitError("Only add and clamp have a strength. Name one, or leave it out.")
        if strength is None:
            return cls(kinds, RELATIVE_STRENGTHS if relative else STRENGTHS, relative)
        return cls(kinds, parse_strengths(strength), relative)

    def __len__(self) -> int:
        return sum(len(self.strengths) if kind in WITH_STRENGTH else 1 for kind in self.kinds)

    def candidates(self, places: Sequence[Add], inputs: EditInputs) -> Iterator[Candidate]:
        """Every setting at each of `places`, which say the direction and the tokens to edit."""
        several = len({place.direction.layer for place in places}) < len(places)
        for number, place in enumerate(places, 1):
            direction = place.direction
            where = f"{direction.site} {direction.layer}, " + (
                ",".join([*place.positions, *(["generated"] if place.on != "prompt" else [])])
            )
            for kind in self.kinds:
                for strength in self.strengths if kind in WITH_STRENGTH else [0.0]:
                    edit = replace(
                        self._edit(kind, place, strength, inputs), at=place.at, on=place.on
                    )
                    amount = f" {strength:g}{' of the norm' if self.relative else ''}"
                    which = f" direction {number}" if several else ""
                    name = f"{kind}{which}{amount * (kind in WITH_STRENGTH)} at {where}"
                    yield Candidate(name, (edit,))

    def _edit(self, kind: str, place: Add, strength: float, inputs: EditInputs) -> Edit:
        direction = place.direction
        if kind == "add":
            return Add(direction, strength, relative=self.relative)
        if kind == "project_out":
            return ProjectOut(direction)
        vectors = inputs[place]
        if kind == "leace":
            return erasure(direction, vectors)
        # Zero is an arbitrary place on a direction, so a clamp counts from the mean.
        length = np.linalg.norm(vectors, axis=1).mean() if self.relative else direction.norm
        return Clamp(direction, float((vectors @ direction.unit).mean() + strength * length))


def answer_directions(model: HookedModel, items: Items, layers: Sequence[int]) -> list[Direction]:
    """At each layer, the mean residual on the right answers minus that on the wrong ones.

    An answer is read from the token where the two part. The direction is placed at `decision`,
    under the name `last` if that is the same token, so that it also serves where no answers are.
    """
    site = "resid_post"
    at_last = all(p.positions("decision") == p.positions("last") for p in items.prompts)
    requests = []
    for prompt in items.prompts:
        parted = len(prompt.tokens) + len(shared_start(prompt.answers[:2]))
        for tokens in (prompt.tokens + answer for answer in prompt.answers[:2]):
            positions = tuple(range(min(parted, len(tokens) - 1), len(tokens)))
            requests.append(
                Request(tokens, reads=(Activation(site, tuple(layers), positions, True),))
            )
    means = np.array([answers[0][:, 0] for answers in read_all(model, requests)], dtype=float)
    return [
        Direction.of(
            vector,
            site=site,
            layer=layer,
            position="last" if at_last else "decision",
            model=model.describe(),
            method="answer minus wrong",
        )
        for layer, vector in zip(layers, (means[0::2] - means[1::2]).mean(axis=0), strict=True)
    ]


def success_directions(
    model: HookedModel, items: Items, correct: np.ndarray, layers: Sequence[int]
) -> list[Direction]:
    """At each layer, the last token's mean residual over successes minus that over failures."""
    if len(set(correct)) < 2:
        raise MechkitError(
            f"Every tune item is a {'success' if correct[0] else 'failure'}, so they give no "
            "direction. Give one or an edit, or add items of the other kind."
        )
    reads = (
        Activation("resid_post", tuple(layers), prompt.positions("last"))
        for prompt in items.prompts
    )
    requests = [Request(p.tokens, reads=(r,)) for p, r in zip(items.prompts, reads, strict=True)]
    x = np.array([answers[0][:, 0] for answers in read_all(model, requests)], dtype=float)
    gaps = x[correct].mean(axis=0) - x[~correct].mean(axis=0)
    return [
        Direction.of(gap, layer=layer, model=model.describe(), method="successes minus failures")
        for layer, gap in zip(layers, gaps, strict=True)
    ]
