"""What both renderers must agree on: colours, ranges and the text of ticks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from mechkit.figures.chart import Axis, Bars, Diagram, Heatmap, Panel, Plot, Series
from mechkit.figures.text import shorten, token_labels, visible

# Okabe and Ito's palette, and ColorBrewer's scales: both hold up under colour blindness.
PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
SCHEMES = {"diverging": "RdBu", "sequential": "Blues"}
ROUND = (1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10)
OUTLINE = "#e69f00"
UNNAMED, MUTED, MISSING, INK = "#71869b", "#a6a6a6", "#c4c4c4", "#222222"


@dataclass(frozen=True)
class ColourScale:
    """The range of values that a colour bar spans."""

    label: str
    kind: str
    low: float
    high: float
    center: float = 0.0

    @property
    def scheme(self) -> str:
        return SCHEMES[self.kind]

    def shares(self, values: ArrayLike) -> np.ndarray:
        """Places in the scheme, from 0 to 1. A diverging one has its middle at the centre."""
        if self.kind != "diverging":
            return (floats(values) - self.low) / (self.high - self.low)
        reach = max(self.high - self.center, self.center - self.low)
        return 0.5 + (floats(values) - self.center) / (2 * reach)

    def is_dark(self, values: np.ndarray) -> np.ndarray:
        """Where a cell's colour is so dark that what is printed on it must be white."""
        share = self.shares(np.clip(values, self.low, self.high))
        return (abs(2 * share - 1) if self.kind == "diverging" else share) > 0.6


def colour_scales(panels: Sequence[Panel]) -> dict[Heatmap, ColourScale]:
    """Each heatmap's scale. Those that measure the same thing get the same one."""
    alike: dict[tuple, list[Heatmap]] = {}
    for panel in panels:
        if isinstance(panel, Heatmap):
            alike.setdefault((panel.label, panel.scale, panel.center), []).append(panel)
    scales: dict[Heatmap, ColourScale] = {}
    for (label, kind, center), maps in alike.items():
        values = np.concatenate([floats(m.limits or m.values).ravel() for m in maps])
        values = values[np.isfinite(values)]
        if all(m.limits for m in maps) and len(values):
            low, high = values.min(), values.max()
        elif kind == "diverging":
            reach = abs(values - center).max(initial=0) or 1
            reach = reach if any(m.limits for m in maps) else _round_up(reach)
            low, high = center - reach, center + reach
        else:
            low = values.min(initial=0)
            high = values.max(initial=low)
        scale = ColourScale(visible(label), kind, low, high if high > low else low + 1, center)
        scales |= dict.fromkeys(maps, scale)
    return scales


def _round_up(reach: float) -> float:
    """A round end for a colour bar. Rounding error must not take it from 1 to 1.2."""
    power = 10.0 ** np.floor(np.log10(reach))
    return next(m * power for m in ROUND if m * power >= reach * (1 - 1e-4))


def shared_axes(panels: Sequence[Panel]) -> dict[Plot, Plot]:
    """For each plot, the first whose y axis measures the same thing, and so sets its range."""
    first: dict[tuple, Plot] = {}
    return {
        p: first.setdefault((type(p), p.y.title, p.y.log, p.y.limits), p) if p.y.title else p
        for p in panels
        if isinstance(p, Plot)
    }


def series_colours(panels: Sequence[Panel]) -> dict[Series, str]:
    """A colour for each series; a name keeps its colour in every panel."""
    plots = [panel for panel in panels if isinstance(panel, Plot)]
    names = dict.fromkeys(s.name for p in plots for s in p.series if s.name and not s.muted)
    taken = 2 * any(isinstance(plot, Diagram) for plot in plots)  # by the signs of its links
    named = dict(zip(names, _palette(taken + len(names))[taken:], strict=False))
    # An unnamed series must not pass for one that the legend names.
    unnamed = UNNAMED if named else PALETTE[0]
    return {s: MUTED if s.muted else named.get(s.name, unnamed) for p in plots for s in p.series}


def _palette(count: int) -> Sequence[str]:
    if count <= len(PALETTE):
        return PALETTE
    from matplotlib import colormaps, colors

    return [colors.to_hex(colormaps["viridis"](share)) for share in np.linspace(0, 0.9, count)]


def floats(values: ArrayLike) -> np.ndarray:
    return np.asarray(values, dtype=np.float64)


def points(series: Series) -> tuple[np.ndarray, np.ndarray]:
    """A series' x and y."""
    y = floats(series.y)
    return floats(range(len(y)) if series.x is None else series.x), y


def bar_places(bars: Bars) -> tuple[float, np.ndarray]:
    """The width of a bar, and how far each series stands from the middle of its group."""
    xs = [x for series in bars.series for x in points(series)[0]]
    gaps, count = np.diff(np.unique(xs)), len(bars.series)
    room = 0.8 * (gaps.min() if gaps.size else 1)
    if len(set(xs)) == len(xs):  # no two bars stand at one place
        return room, np.zeros(count)
    return room / count, (np.arange(count) - (count - 1) / 2) * room / count


def tick_texts(axis: Axis, count: int = 0) -> list[str]:
    """The label of each position. A token's ends in its position, which tells repeats apart."""
    ticks = range(count) if axis.ticks is None else axis.ticks
    if axis.tokens:
        positions = range(len(ticks)) if axis.positions is None else axis.positions
        pairs = zip(token_labels(ticks), positions, strict=True)
        return [f"{shorten(token, 20)} {visible(at)}" for token, at in pairs]
    return [shorten(visible(tick), 36) for tick in ticks]
