"""`mechkit lens`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mechkit.cli._options import FramingFlags, ModelFlags, OutputFlags, Seed
from mechkit.cli.direction import ConditionFlags


def lens(
    paths: Annotated[list[Path], Argument(help="One or two tables, or caches of resid_post.")],
    model: ModelFlags,
    conditions: ConditionFlags,
    framing: FramingFlags,
    output: OutputFlags,
    text: Annotated[str, Option(help="For a table: a column, or a template.")] = "prompt",
    position: Annotated[str | None, Option(help="last (a table's default), all, ...")] = None,
    group: Annotated[str | None, Option(help="The column of source items.")] = None,
    seed: Seed = 0,
) -> None:
    """Apply the logit lens; given two conditions, find KL and JS between them."""
    from h5py import is_hdf5

    from mechkit import geometry
    from mechkit.cache import capture, open_cache

    loaded = model.load()
    caches = [
        open_cache(path)
        if path.suffix == ".h5" or is_hdf5(path)
        else capture(loaded, path, text=text, at=position or "last", **framing.keywords())
        for path in paths
    ]
    first, *second = conditions.select(caches, counts=range(1, 3))
    output.deliver(
        geometry.divergence(loaded, first, second[0], position=position, group=group, seed=seed)
        if second
        else geometry.lens(loaded, first, position=position)
    )
