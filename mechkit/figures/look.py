"""What a user may change in a figure, and how several results' charts become one."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from string import ascii_lowercase
from typing import Any, TypedDict

import numpy as np

from mechkit.figures.chart import Chart, Diagram, Heatmap, Panel, Passages
from mechkit.figures.overlay import Charted, overlaid
from mechkit.messages import MechkitError, announce, choose

Range = Sequence[float] | str


class LookOptions(TypedDict, total=False):
    title: str | None
    caption: str | None
    panels: int | str | Sequence[int] | None
    panel_titles: Sequence[str] | None
    color_range: Range | None
    x_label: str | None
    y_label: str | None
    x_limits: Range | None
    y_limits: Range | None
    dots: bool
    overlay: str | None
    labels: Sequence[str] | None
    groups: Mapping[str, str | Sequence[str]] | None
    edges: int | None


def compose(sources: Sequence[Charted], look: LookOptions) -> Chart:
    """One chart of them all. Several results' panels are lettered, each once."""
    if unknown := set(look) - set(LookOptions.__annotations__):
        choose(unknown.pop(), LookOptions.__annotations__, "option")
    charts = [source.chart for source in sources]
    owned = [(panel, [n]) for n, c in enumerate(charts) for panel in _chosen(c, look.get("panels"))]
    if (by := look.get("overlay")) is not None:
        by_depth = choose(by, ("layer", "depth"), 'value of "overlay"') == "depth"
        owned = overlaid(owned, sources, _labels(sources, look), by_depth)
    elif look.get("labels") is not None:
        raise MechkitError('labels names the curves of an overlay. Give overlay="layer" too.')
    one_title = len({chart.title for chart in charts}) == 1
    names = _labels(sources, look) if by else []

    def title_of(panel: Panel, owners: list[int]) -> str:
        own = panel.title or "; ".join(
            dict.fromkeys(charts[n].title for n in owners if not one_title)
        )
        shares = any(len(of) > 1 and owners[0] in of for _, of in owned)
        return ": ".join(
            filter(None, [names[owners[0]] if shares and len(owners) == 1 else "", own])
        )

    titles = [title_of(*entry) for entry in owned]
    if (given := look.get("panel_titles")) is not None:
        titles = _one_each(given, len(owned), "panel")
    letters: dict[int, list[str]] = {}
    if len(charts) > 1 and len(owned) > 1:
        if len(owned) > len(ascii_lowercase):
            raise MechkitError(f"{len(owned)} panels are too many. Choose at most 26, with panels.")
        titles = [
            f"({c}) {title}".strip() for c, title in zip(ascii_lowercase, titles, strict=False)
        ]
        for letter, (_, owners) in zip(ascii_lowercase, owned, strict=False):
            for owner in owners:
                letters.setdefault(owner, []).append(letter)
    panels = [replace(panel, title=title) for (panel, _), title in zip(owned, titles, strict=True)]
    measures = [
        {p.label for p, of in owned if isinstance(p, Heatmap) and of == [n]} for n in letters
    ]
    if len({frozenset(labels) for labels in measures if labels}) > 1:
        listed = "; ".join(sorted(set().union(*measures)))
        announce(f"The maps measure different things ({listed}), so each kind has its own scale.")
    title, caption = look.get("title"), look.get("caption")
    if caption is None:
        named = {n for _, owners in owned if len(owners) > 1 for n in owners}
        marks = [
            names[n] if n in named else ", ".join(letters.get(n, ())) for n in range(len(charts))
        ]
        caption = _caption(charts, marks, look.get("dots", True))
        caption = _of_diagrams(caption, charts, panels, look.get("edges"))
    return Chart(
        _styled(panels, look), charts[0].title * one_title if title is None else title, caption
    )


def _chosen(chart: Chart, panels: Any) -> list[Panel]:
    if panels is None:
        return list(chart.panels)
    numbers = re.findall(
        r"[^\s,\[\]()]+", str(list(panels) if isinstance(panels, range) else panels)
    )
    if not numbers or not set(numbers) <= set(map(str, range(len(chart.panels)))):
        listed = "; ".join(
            f"{n}: {p.title or p.y.title or 'untitled'}" for n, p in enumerate(chart.panels)
        )
        raise MechkitError(f"panels counts a result's own panels from 0. This one has {listed}.")
    return [chart.panels[int(number)] for number in numbers]


def _one_each(given: Sequence[str], count: int, what: str) -> list[str]:
    if len(texts := [given] if isinstance(given, str) else list(given)) != count:
        kind = "panel titles" if what == "panel" else "labels"
        raise MechkitError(
            f"The figure has {count} {what}s and {len(texts)} {kind} were given. Give one for each "
            f"{what}."
        )
    return texts


def _labels(sources: Sequence[Charted], look: LookOptions) -> list[str]:
    if (given := look.get("labels")) is not None:
        return _one_each(given, len(sources), "result")
    runs = [(source.model.rpartition("/")[2], source.kind) for source in sources]
    return [
        name if runs.count((name, kind)) == 1 else f"{name} run {n + 1}".strip()
        for n, (name, kind) in enumerate(runs)
    ]


def _caption(charts: Sequence[Chart], marks: Sequence[str], dots: bool) -> str:
    """What the captions have in common is said once."""
    sentences = [re.split(r"(?<=\.)\s+(?=[A-Z])", chart.caption) for chart in charts]
    sentences = [[s for s in own if dots or not re.match(r"(A d|D)ots? ", s)] for own in sentences]
    if len(charts) == 1:
        return charts[0].caption if dots else " ".join(sentences[0])
    common = [s for s in sentences[0] if all(s in others for others in sentences)]
    own = [" ".join(s for s in said if s not in common) for said in sentences]
    return " ".join(
        [*(f"({m}) {text}" for m, text in zip(marks, own, strict=True) if text), *common]
    )


def _of_diagrams(
    caption: str, charts: Sequence[Chart], drawn: list[Panel], most: int | None
) -> str:
    """What a caption says of a diagram holds only as far as that is drawn."""
    kept = [panel for panel in drawn if isinstance(panel, Diagram)]
    if not kept:
        for panel in (p for chart in charts for p in chart.panels if isinstance(p, Diagram)):
            caption = caption.replace(f" {panel.key}", "") if panel.key else caption
        return caption
    held = max(len({link.name or link for link in panel.links}) for panel in kept)
    if most is not None and most > held:
        announce(f"The diagram holds {held} edges, and all are drawn.")
    if most is None or most >= held:
        return caption
    caption, told = re.subn(
        r"The \d+( largest of [\d,]+ edges are drawn)", rf"The {most}\1", caption
    )
    return caption if told else f"{caption} The {most} largest of {held} edges are drawn."


def _styled(panels: list[Panel], look: LookOptions) -> list[Panel]:
    colours, xs, ys = (_range(look, name) for name in ("color_range", "x_limits", "y_limits"))
    maps = [type(p) is Heatmap for p in panels]
    for name, fits, where in (
        ("color_range", any(isinstance(p, Heatmap) for p in panels), "map"),
        *(
            (name, any(isinstance(p, Diagram) for p in panels), "diagram")
            for name in ("groups", "edges")
        ),
        *(
            (name, any(hasattr(p, "series") and not isinstance(p, Diagram) for p in panels), "plot")
            for name in ("x_limits", "y_limits")
        ),
    ):
        if look.get(name) is not None and not fits:
            raise MechkitError(f"{name} is for a {where}, and this figure has none. Leave it out.")
    styled: list[Panel] = []
    for panel, is_map in zip(panels, maps, strict=True):
        if isinstance(panel, Heatmap):
            marks = panel.marks if look.get("dots", True) else None
            panel = replace(panel, limits=colours or panel.limits, marks=marks)
        if isinstance(panel, Diagram):
            panel = _grouped(_largest(panel, look.get("edges")), look.get("groups") or {})
        elif not isinstance(panel, Passages):
            x, y = (
                replace(
                    axis,
                    title=axis.title if title is None else title,
                    limits=axis.limits if is_map else limits or axis.limits,
                )
                for axis, title, limits in (
                    (panel.x, look.get("x_label"), xs),
                    (panel.y, look.get("y_label"), ys),
                )
            )
            if any(axis.log and axis.limits and axis.limits[0] <= 0 for axis in (x, y)):
                raise MechkitError("A logarithmic axis cannot reach 0. Give a low limit above it.")
            panel = replace(panel, x=x, y=y)
        styled.append(panel)
    return styled


def _range(look: Mapping[str, Any], name: str) -> tuple[float, float] | None:
    if (given := look.get(name)) is None:
        return None
    try:
        low, high = map(float, given.split(",") if isinstance(given, str) else given)
    except (TypeError, ValueError):
        low = high = np.nan
    if not -np.inf < low < high < np.inf:
        raise MechkitError(f"{name} is a low and a high number, as -1,1 is. This is {given!r}.")
    return low, high


def _largest(diagram: Diagram, count: int | None) -> Diagram:
    if count is None:
        return diagram
    if count < 1:
        raise MechkitError(f"edges is {count}. Draw 1 or more.")
    ranked = sorted(diagram.links, key=lambda link: -abs(np.nan_to_num(link.value)))
    kept = {*[*dict.fromkeys(link.name or link for link in ranked)][:count]}
    links = [link for link in ranked if (link.name or link) in kept]
    ends = {end for link in links for end in (link.source, link.target)}
    return replace(diagram, links=links, boxes=[box for box in diagram.boxes if box.name in ends])


def _grouped(diagram: Diagram, groups: Mapping[str, str | Sequence[str]]) -> Diagram:
    group_of: dict[str, str] = {}
    if not isinstance(groups, Mapping):
        raise MechkitError('groups gives each name its heads, as {"name movers": "9.6,9.9"} does.')
    for name, members in groups.items():
        listed = members.split(",") if isinstance(members, str) else members
        for member in (".".join(map(str, m)) if isinstance(m, tuple) else m for m in listed):
            if not isinstance(member, str):
                raise MechkitError(f'Write a head as text, such as "9.10", and not as {member!r}.')
            if group_of.setdefault(member.strip(), name) != name:
                raise MechkitError(f"{member} is in two groups. Put it in one.")
    if absent := [label for label in group_of if label not in {box.label for box in diagram.boxes}]:
        announce(f"The diagram has no box for {', '.join(absent)}.")
    boxes = [replace(box, group=group_of.get(box.label, box.group)) for box in diagram.boxes]
    return replace(diagram, boxes=boxes)
