"""A figure as plain data: described once, drawn by plotly or matplotlib.

Give all text as it is. The renderers escape it, so `<s>` and `$5 or $6` need no care here.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from mechkit.figures.text import visible_lines, visible_token


@dataclass(frozen=True)
class Axis:
    """With `ticks`, the axis has the positions 0, 1, ... and `ticks[i]` names position i."""

    title: str = ""
    _: KW_ONLY
    ticks: Sequence[object] | None = None
    tokens: bool = False  # the ticks are a prompt's tokens: show whitespace and positions
    positions: Sequence[object] | None = None  # of the tokens, where they are not 0, 1, ...
    limits: tuple[float, float] | None = None
    log: bool = False


@dataclass(frozen=True, eq=False)
class Heatmap:
    """`values[y, x]`, with row 0 on top. NaN is a cell that has no value.

    Its other arrays have the shape of `values`. The heatmaps of a chart
    that have the same `label` share one colour scale.
    """

    values: np.ndarray
    _: KW_ONLY
    x: Axis = Axis()
    y: Axis = Axis()
    title: str = ""
    label: str = "value"  # what the colour measures
    scale: Literal["diverging", "sequential"] = "diverging"
    center: float = 0.0  # the neutral value of a diverging scale, such as 0.5 for an AUC
    limits: tuple[float, float] | None = None  # by default, just wide enough for the values
    marks: ArrayLike | None = None  # True where a cell gets a dot; say why in the caption
    outlined: ArrayLike | None = None  # True where a cell gets a frame, as a selection does
    low: ArrayLike | None = None  # an interval, shown on hover
    high: ArrayLike | None = None
    hover: ArrayLike | None = None  # more text to show on hover
    text: ArrayLike | None = None  # printed in the cells
    tokens: bool = False  # `text` is tokens: show whitespace

    def printed(self) -> list[list[str]]:
        """The rows of `text` as they are shown; none without it."""
        rows = () if self.text is None else np.asarray(self.text, dtype=object)
        show = visible_token if self.tokens else visible_lines
        return [list(map(show, row)) for row in rows]


@dataclass(frozen=True, eq=False)
class Passage:
    """Running text, with a value for each token. `note` stands beside it."""

    tokens: Sequence[str]
    values: ArrayLike
    note: str = ""
    marked: int | None = None  # the token that it is an example of
    hover: Sequence[str] | None = None  # more to say of each token, on a page


@dataclass(frozen=True, eq=False)
class Passages(Heatmap):
    """Passages, one under another, whose tokens are coloured as a heatmap's cells are."""

    passages: Sequence[Passage] = ()

    @classmethod
    def of(cls, passages: Sequence[Passage], **options: Any) -> "Passages":
        values = np.concatenate([np.asarray(passage.values, dtype=float) for passage in passages])
        return cls(values[None], passages, **options)


@dataclass(frozen=True, kw_only=True, eq=False)
class Series:
    """One line, one set of bars or one cloud of points. Every array has the length of `y`."""

    y: ArrayLike
    x: ArrayLike | None = None  # numbers; by default 0, 1, ...
    name: str = ""  # for the legend; a name keeps its colour across the panels of a chart
    low: ArrayLike | None = None  # an interval: a band around a line, whiskers otherwise
    high: ArrayLike | None = None
    hover: ArrayLike | None = None  # more text to show on hover
    muted: bool = False  # grey and behind the others, as suits a null or a placebo


@dataclass(frozen=True)
class Reference:
    """A dashed line at `value` on one axis, such as chance."""

    value: float
    name: str = ""
    _: KW_ONLY
    axis: Literal["x", "y"] = "y"


@dataclass(frozen=True, eq=False)
class Plot:
    """Series on a pair of axes. Use one of `Lines`, `Bars` and `Scatter`."""

    series: Sequence[Series]
    _: KW_ONLY
    x: Axis = Axis()
    y: Axis = Axis()
    title: str = ""
    references: Sequence[Reference] = ()


class Lines(Plot):
    """Each series is a line through its points."""


class Bars(Plot):
    """Each series is a set of upright bars; several series stand side by side."""


class Scatter(Plot):
    """Each series is a cloud of points."""


@dataclass(frozen=True)
class Box:
    """A node of a diagram. Higher rows are drawn above lower ones."""

    name: str
    label: str
    row: int
    shaded: bool = False
    group: str = ""  # a name that the legend gives its colour


@dataclass(frozen=True)
class Link:
    """From the box of one name up to that of another. `kind` sets its dashes."""

    source: str
    target: str
    value: float
    kind: str = ""
    hover: str = ""
    name: str = ""  # links of one name are one edge
    low: float = np.nan
    high: float = np.nan
    note: str = ""


@dataclass(frozen=True, eq=False, kw_only=True)
class Diagram(Plot):
    """Boxes in rows, joined by curves whose colour is their sign and whose width is their size."""

    boxes: Sequence[Box]
    links: Sequence[Link]
    key: str = ""  # the part of the caption that says how to read it


Panel = Heatmap | Plot


@dataclass(frozen=True, eq=False)
class Chart:
    """Panels, and a caption that states what a reader needs: model, metric, n, what marks mean."""

    panels: Sequence[Panel]
    title: str = ""
    caption: str = ""

    def __post_init__(self) -> None:
        # A result with nothing to draw still has a caption to show, under empty axes.
        drawn = [p for p in self.panels if not isinstance(p, Heatmap) or np.size(p.values)]
        object.__setattr__(self, "panels", drawn or [Lines([])])
