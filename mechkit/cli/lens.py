"""`mechkit lens`"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from mechkit.cli.direction import ConditionFlags
from mechkit.cli.flags.common import FramingFlags, Group, ModelFlags, OutputFlags, Seed, Texts
from mechkit.cli.flags.probing import is_cache
from mechkit.messages import MechkitError


def lens(
    paths: Annotated[list[Path], Argument(help="One or two tables, or caches of resid_post.")],
    model: ModelFlags,
    conditions: ConditionFlags,
    framing: FramingFlags,
    output: OutputFlags,
    text: Texts = None,
    position: Annotated[str | None, Option(help="last (a table's default), all, ...")] = None,
    group: Group = None,
    seed: Seed = 0,
) -> None:
    """Apply the logit lens; given two conditions, find KL and JS between them."""
    from mechkit import geometry
    from mechkit.cache import capture, open_cache

    if group and len(paths) == 1 and not conditions.against:
        raise MechkitError("--group is for the intervals between two conditions. Leave it out.")
    opened = {path: open_cache(path) for path in paths if is_cache(path, text, framing)}
    loaded = model.load()
    prompts: dict[str, Any] = {"text": text or "prompt", **framing.keywords()}
    caches = [
        opened[path]
        if path in opened
        else capture(loaded, framing.read(path), at=position or "last", **prompts)
        for path in paths
    ]
    first, *second = conditions.select(caches, counts=range(1, 3))
    output.deliver(
        geometry.divergence(loaded, first, second[0], position=position, group=group, seed=seed)
        if second
        else geometry.lens(loaded, first, position=position)
    )
