"""Several results' curves of one quantity, on one set of axes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from mechkit.figures.chart import Chart, Lines, Panel
from mechkit.figures.scales import points
from mechkit.messages import MechkitError


@dataclass(frozen=True)
class Charted:
    """One result's chart, and what an overlay needs to know of the model."""

    chart: Chart
    model: str = ""
    layers: int | None = None
    kind: str = ""


def overlaid(
    owned: list[tuple[Panel, list[int]]],
    sources: Sequence[Charted],
    names: list[str],
    by_depth: bool,
) -> list[tuple[Panel, list[int]]]:
    """Curves with the same axes share the first one's panel. Other panels stay as they are."""
    alike: dict[Any, list[tuple[Any, int]]] = {}
    for number, (panel, (owner,)) in enumerate(owned):
        key = (panel.x.title, panel.y.title, panel.title) if isinstance(panel, Lines) else number
        alike.setdefault(key, []).append((panel, owner))
    if all(len(some) == 1 for some in alike.values()):
        raise MechkitError("No two of these results have curves of the same quantity to overlay.")
    return [
        (
            _shared(some, sources, names, by_depth) if len(some) > 1 else some[0][0],
            [n for _, n in some],
        )
        for some in alike.values()
    ]


def _shared(
    some: list[tuple[Lines, int]], sources: Sequence[Charted], names: list[str], by_depth: bool
) -> Lines:
    first, series, references = some[0][0], [], {}
    by_depth &= first.x.title == "layer"
    for panel, owner in some:
        if by_depth and not sources[owner].layers:
            raise MechkitError(f'"{names[owner]}" does not say how deep its model is. Use "layer".')
        if panel.x.ticks is not None and list(panel.x.ticks) != list(first.x.ticks or ()):
            raise MechkitError(f"These curves have different ticks along {panel.x.title or 'x'}.")
        unit = max(1, (sources[owner].layers or 0) - 1) if by_depth else 1
        several = sum(not one.muted for one in panel.series) > 1
        for one in panel.series:
            name = one.name if one.muted else names[owner] + f": {one.name}" * several
            series.append(replace(one, x=points(one)[0] / unit, name=name))
        for line in panel.references:  # one that is not the same in every run would mislead
            if all(line in other.references for other, _ in some):
                references[line] = (
                    replace(line, value=line.value / unit) if line.axis == "x" else line
                )
    x = replace(first.x, title="relative depth", ticks=None, limits=None) if by_depth else first.x
    return replace(first, series=series, x=x, references=list(references.values()))
