"""The commands that set two conditions side by side: two caches, or two sets of one's rows."""

import inspect
from collections.abc import Sequence
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import mechkit as mk
from mechkit.cli.commands import command
from mechkit.cli.probing import is_cache, take_prompting
from mechkit.cli.values import Loader, open_direction, read_table
from mechkit.messages import MechkitError, choose
from mechkit.options import Conditions, Framing

ONE, TWO, EITHER = (1,), (2,), (1, 2)
# How many conditions each measure takes.
MEASURES = {
    "trajectory": ONE,
    "separation": TWO,
    "similarity": EITHER,
    "dimension": ONE,
    "cosines": (),
}


@command("Steering", Conditions, "mechkit.steering.direction:direction")
def direction(caches: list[Path], **options: Any) -> "mk.Direction":
    """Find the direction from the second condition to the first.

    Args:
        caches: A.h5 B.h5, or one cache to take both from.
    """
    from mechkit.cache.file import open_cache

    first, second = _selected([open_cache(path) for path in caches], options, TWO)
    return mk.direction(first, second, **options)


@command(
    "Looking inside",
    Conditions,
    "mechkit.geometry.trajectories:trajectory",
    "mechkit.geometry.spreads:separation",
    "mechkit.geometry.similarities:similarity",
)
def geometry(measure: str, paths: list[Path], **options: Any) -> "mk.Result":
    """Measure trajectories, distances, similarity, dimension or cosines.

    Args:
        measure: trajectory, separation, similarity, dimension or cosines.
        paths: One or two caches; for cosines, directions.
    """
    from mechkit.cache.file import open_cache

    verb = getattr(mk.geometry, choose(measure, MEASURES, "measure"))
    taken = [
        *inspect.signature(verb).parameters,
        *(Conditions.__annotations__ if MEASURES[measure] else ()),
    ]
    if unused := [name for name in options if name not in taken]:
        raise MechkitError(f"{measure} takes no --{unused[0].replace('_', '-')}. Leave it out.")
    if measure == "cosines":
        return verb({str(path): open_direction(path) for path in paths})
    caches = _selected([open_cache(path) for path in paths], options, MEASURES[measure])
    return verb(*caches, **options)


@command("Looking inside", Conditions, "mechkit.geometry.divergences:divergence", Framing)
def lens(
    paths: list[Path],
    *,
    model: Loader,
    text: Sequence[str] | None = None,
    position: str | None = None,
    lens: str | None = None,
    k: int = 5,
    tokens: Sequence[str] = (),
    model_b: Any = None,
    ids: str = "",
    **options: Any,
) -> "mk.Result":
    """Read each layer through a lens; given two conditions, find KL and JS between them.

    Args:
        paths: One or two tables, or caches of resid_post.
        position: last, which is a table's default; all; or any other.
        lens: A saved or published lens. By default, the logit lens.
        k: How many of the likeliest tokens are kept.
        tokens: A token to follow through the layers, and to test for being present.
        model_b: Another model, for the second condition.
    """
    from mechkit.cache.file import open_cache

    prompting = take_prompting(options, text=text)
    if model_b and len(paths) == 1 and not is_cache(paths[0], prompting):
        paths = paths * 2  # the same prompts, in each model
    if ("group" in options or model_b) and len(paths) == 1 and "against" not in options:
        raise MechkitError("--group and --model-b are for two conditions. Leave them out.")
    opened = {path: open_cache(path) for path in paths if is_cache(path, prompting)}
    tables = {path: read_table(str(path), ids) for path in paths if path not in opened}
    loaded, other = model(), model_b and model_b()
    caches = [
        opened[path]
        if path in opened
        else mk.capture(reader, tables[path], at=position or "last", **prompting)
        for path, reader in zip(paths, chain([loaded], repeat(other or loaded)), strict=False)
    ]
    first, *second = _selected(caches, options, EITHER)
    if not second:
        return mk.geometry.lens(loaded, first, position=position, lens=lens, k=k, tokens=tokens)
    if lens or tokens:
        raise MechkitError("--lens and --tokens are for one condition. Leave them out.")
    return mk.geometry.divergence(
        loaded, first, *second, position=position, model_b=other, **options
    )


def _selected(
    caches: "list[mk.Activations]", options: dict[str, Any], counts: tuple[int, ...]
) -> "list[mk.Activations]":
    """The conditions that `where` and `against` pick. Those two are taken out of `options`."""
    from mechkit.data import select_rows

    where, against = options.pop("where", None), options.pop("against", None)
    if against and len(caches) == 1:
        if not where:
            raise MechkitError("--against picks one condition. Pick the other with --where.")
        caches = caches * 2
    if len(caches) not in counts:
        two = "two conditions: two caches, or one with --where and --against"
        raise MechkitError(f"This takes {two if 2 in counts else 'one cache'}.")
    return [
        acts.select(select_rows(acts.rows, rule)) if rule else acts
        for acts, rule in zip(caches, [where, against or where], strict=False)
    ]
