"""From the edits that a user gives to the writes of one prompt."""

from collections.abc import Iterable, Sequence

from mechkit.data import Prompt
from mechkit.data.splits import nothing_seen
from mechkit.hooks.directed_edits import Exchange, Replace
from mechkit.hooks.edits import DirectedEdit, Edit
from mechkit.hooks.model import HookedModel
from mechkit.hooks.request import Write
from mechkit.messages import MechkitError
from mechkit.results.models import other_model

Edits = Edit | Iterable[Edit] | None


class Together(list[Edit]):
    """Edits that are made at once. Given a plain list, `mk.steer` would choose among them."""

    seen = nothing_seen()  # the groups on which they were chosen


def as_edits(edits: Edits, n_rows: int, *, answers: bool = True) -> tuple[Edit, ...]:
    """What a user gave as `edits=`, checked for a table of `n_rows` prompts.

    Where the prompts have no `answers` to tell apart, they have no position `decision`.
    """
    if edits is None:
        return ()
    given = tuple(edits) if isinstance(edits, Iterable) else (edits,)
    for edit in given:
        if not isinstance(edit, Edit):
            raise MechkitError(
                "edits must be an edit or a list of edits, such as "
                f"[mk.Add(direction, strength=2)], and holds a {type(edit).__name__}."
            )
        if isinstance(edit, Replace) and edit.rows is not None and len(edit.rows) != n_rows:
            raise MechkitError(
                f"Replace has {len(edit.rows)} rows for {n_rows} prompts. Give one for each."
            )
        if isinstance(edit, Exchange) and len(edit.marked) != n_rows:
            raise MechkitError(
                f"This edit moves each of its study's {len(edit.marked)} items toward the other "
                "label. For other prompts, use one of its two `.ways`."
            )
    if not answers and any(name.startswith("decision") for name in edit_positions(given)):
        raise MechkitError(
            'This edit falls at "decision", where two answers first differ, and these prompts have '
            'no such answers. If they began alike, as "(A)" and "(B)" do, end each prompt with '
            'that start. Then give at="last", as in dataclasses.replace(edit, at="last").'
        )
    return tuple(part for edit in given for part in edit.parts())


def bind(
    model: HookedModel, edits: Iterable[Edit], prompt: Prompt, row: int = 0
) -> tuple[Write, ...]:
    """The writes that `edits` make in the prompt of a table's `row`, and in what follows it."""
    writes = []
    for edit in edits:
        positions = {position for name in edit.positions for position in prompt.positions(name)}
        if generated := edit.on != "prompt":
            end = len(prompt.tokens) + max(
                (len(answer) - 1 for answer in prompt.answers), default=0
            )
            positions.update(range(prompt.positions("last")[0] + 1, end))
        at, change = tuple(sorted(positions)), edit.change(row)
        writes += [
            Write(site, layer, at, change, columns, generated)
            for site, layer, columns in edit.places(model)
        ]
    return tuple(writes)


def edit_positions(edits: Iterable[Edit]) -> list[str]:
    """The positions that a prompt must know for these edits to be bound to it."""
    return list(dict.fromkeys(name for edit in edits for name in edit.positions))


def check_edits(model: HookedModel, edits: Sequence[Edit]) -> None:
    """Refuse an edit that does not fit this model. `as_edits` comes first."""
    described = model.describe()
    directed = [edit for edit in edits if isinstance(edit, DirectedEdit)]
    for direction in dict.fromkeys(edit.direction for edit in directed):
        theirs = direction.model
        if other_model(theirs, described) and other_model(
            direction.toward_model or theirs, described
        ):
            other = "other weights of " if theirs.get("name") == model.name else ""
            raise MechkitError(
                f"This direction was found in {other}{theirs.get('name')}, and means nothing "
                f"certain in another model. Find it again in {model.name}, or to carry it over on "
                "purpose use dataclasses.replace(direction, model={})."
            )
        model.cells(direction.site, direction.layer)
    for edit in edits:
        if first_use := getattr(getattr(edit, "function", None), "first_use", None):
            first_use(model)  # of a dictionary
        for site, layer, _ in edit.places(model):
            width = model.site_width(site, layer)
            if isinstance(edit, DirectedEdit) and len(edit.direction.vector) != width:
                raise MechkitError(
                    f"This direction has width {len(edit.direction.vector)}, and {site} of "
                    f"{model.name} has {width}. Find it again there."
                )
