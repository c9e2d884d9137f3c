"""`mk.steer`: from items and a direction to a confusion table and its controls."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from mechkit.behavior import Items, prepare
from mechkit.behavior.measuring import RULES
from mechkit.data import (
    Framing,
    TableLike,
    has_column,
    label_key,
    labels,
    parse_positions,
    read_table,
)
from mechkit.hooks import Add, HookedModel, bind, check_edits, edit_positions, load
from mechkit.hooks.sites import Layers
from mechkit.messages import MechkitError, check_seed, choose
from mechkit.results import Direction
from mechkit.stats import split_half
from mechkit.steering.evidence import PLACEBOS
from mechkit.steering.intervention import check_design, intervene
from mechkit.steering.met import Met
from mechkit.steering.outcome import Outcome
from mechkit.steering.sweep import EditSettings, answer_directions

DEPTHS = (0.25, 0.4, 0.55, 0.7, 0.85)


def steer(
    model: HookedModel | str,
    items: TableLike,
    direction: Direction | Sequence[Direction] | None = None,
    *,
    strength: float | str | Sequence[float] | None = None,
    layer: Layers | None = None,
    edit: str | Sequence[str] = "add",
    relative: bool = False,
    at: str | int | Sequence[str | int] | None = None,
    on: str = "prompt",
    placebos: int = PLACEBOS,
    text: str = "prompt",
    answer: str = "answer",
    wrong: str = "wrong",
    group: str | None = None,
    sides: Sequence[str] | None = None,
    verbalizer: Mapping[str, str] | None = None,
    rule: str = "mean",
    seed: int = 0,
    **framing: Unpack[Framing],
) -> Outcome:
    """Edit the model along a direction, and count the items that this corrects and disrupts.

    One setting of a given direction is judged on every row. Otherwise the rows are split, by a
    column `split` or into half the groups: whatever is fitted or chosen uses the tune rows, and
    is judged once on the test rows. Items are read as `mk.score` reads them.

    Args:
        direction: One, or several to choose among. By default, answer minus wrong.
        strength: Multiples of the direction's length or, if `relative`, shares of the
            activation's norm. A list is chosen among, as is the default.
        layer: The layers to try. By default a direction's own, or five across the depth.
        edit: "add", "clamp", "project_out", "mean_ablate", "leace", a list of those, or "all".
        at, on: The tokens to edit, as for `mk.Add`.
        placebos: How many sham edits the real one is ranked against. Where a setting is chosen,
            each is the winner of the same search among random directions, and 19 are allowed.
    """
    choose(rule, RULES, "rule")
    check_seed(seed)
    grid, table = EditSettings.parse(edit, strength, relative), read_table(items)
    model = load(model)
    directions = [] if direction is None else _placed(model, direction, layer)
    places = [Add(own, at=at, on=on) for own in directions]
    check_edits(model, places)
    prepared = prepare(
        model,
        table,
        text=text,
        answer=answer,
        wrong=wrong,
        group=group,
        sides=sides,
        verbalizer=verbalizer,
        at=edit_positions(places) if at is None else parse_positions(at),
        **framing,
    )
    given = len(places) * len(grid) == 1
    tune = np.zeros(len(prepared), dtype=bool) if given else tune_rows(prepared, seed)
    check_design(prepared, tune, placebos, searched=(len(places) or 2) * len(grid) > 1)
    fitting = prepared if given else prepared.subset(tune)
    if direction is None:
        spread = [int(depth * model.n_layers) for depth in DEPTHS]
        cells = model.cells("resid_post", spread if layer is None else layer)
        found = answer_directions(model, fitting, [own for _, own in cells])
        places = [Add(own, at=at, on=on) for own in found]
    if not any(bind(model, places, prompt)[0].positions for prompt in prepared.prompts):
        raise MechkitError(
            'Answers of one token are scored before anything is generated, so on="generated" '
            'would change nothing. Use "prompt" or "both".'
        )
    candidates = list(grid.candidates(places, Met(model, fitting.prompts, places)))
    return intervene(
        model,
        prepared,
        candidates[0] if len(candidates) == 1 else candidates,
        tune=tune,
        placebos=placebos,
        rule=rule,
        seed=seed,
    )


def _placed(
    model: HookedModel, direction: Direction | Sequence[Direction], layer: Layers | None
) -> list[Direction]:
    """Each direction at its own layer, or at each of the layers asked for."""
    directions: list[Any] = [*direction] if isinstance(direction, list | tuple) else [direction]
    if not directions or not all(isinstance(own, Direction) for own in directions):
        raise MechkitError(
            "Steering needs a Direction, or a list of them: from mk.direction, from a sweep's "
            ".direction(), or from mk.Direction.of(vector, layer=...)."
        )
    if not all(own.norm for own in directions):
        raise MechkitError("The direction is zero, so it would change nothing. Find another.")
    return [
        replace(own, layer=moved)
        for own in directions
        for _, moved in model.cells(own.site, own.layer if layer is None else layer)
    ]


def tune_rows(items: Items, seed: int) -> np.ndarray:
    """Mark the rows that choices are made on: by a column `split`, or else half the groups."""
    if not has_column(items.table, "split"):
        if (count := len(set(items.groups))) < 3:
            raise MechkitError(
                f"{count} groups are too few to split into tune and test. Add items, or give a "
                "direction and one strength."
            )
        return split_half(items.groups, seed=seed)
    split = np.array([label_key(cell) for cell in labels(items.table, "split")])
    if set(split) != {"tune", "test"}:
        raise MechkitError(
            f'The column "split" must hold tune and test, and holds {", ".join(sorted({*split}))}. '
            "Change its values, or rename it to have the groups split at random."
        )
    return split == "tune"
