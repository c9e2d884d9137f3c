"""Where the panels of a printed figure go, and which of their ticks get a label. All in points.

Type has a fixed size, so the content must give way: a long map is folded into strips, like lines
of text, and only when the page is full does a token lose its label.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from matplotlib.ticker import MaxNLocator

from mechkit.figures.chart import Axis, Diagram, Heatmap, Panel, Passages
from mechkit.figures.diagrams import Placed
from mechkit.figures.lettering import LABEL, SMALL, height_of, width_of, wrap
from mechkit.figures.passages import Word, flow
from mechkit.figures.scales import ColourScale, tick_texts
from mechkit.figures.sizes import INCH
from mechkit.figures.text import visible
from mechkit.messages import MechkitError

PITCH = 7.0  # from one label to the next, where they are stacked
TICK = 4.5  # a tick and the space after it
GAP = 7.0  # between panels
BAR, BAR_GAP = 6.0, 5.0
NUMBER = 26.0  # the widest label of a numeric axis
SIDE_TEXT = 100.0  # an upright title breaks at this length
TEXT_WIDTH, TEXT_LINE = 330.0, 10.0  # of coloured text
ROW = 21.0  # the height of a diagram's row
NARROWEST, LOWEST = 30.0, 20.0  # a plot smaller than this shows nothing


def ticks_of(panel: Panel) -> tuple[list[str], list[str]]:
    """The labels along x and y. A numeric axis has none."""
    if isinstance(panel, Passages):
        return [], []
    rows, columns = np.shape(panel.values) if isinstance(panel, Heatmap) else (0, 0)
    return tick_texts(panel.x, columns), tick_texts(panel.y, rows)


def are_counts(texts: Sequence[str]) -> bool:
    """Whether labels count up one by one, so that a reader can supply those left out."""
    return all(map(str.isdecimal, texts)) and bool(np.all(np.diff(list(map(int, texts))) == 1))


def widest(texts: Sequence[str]) -> float:
    """Measures only the longest few, since a map of neurons has thousands of labels."""
    longest = sorted(texts, key=lambda text: -len(text.encode()))[:300]
    return max((width_of(text, SMALL) for text in longest), default=0.0)


def side_text(text: str) -> str:
    return wrap(text, SIDE_TEXT, LABEL)


def left_margin(panel: Panel) -> float:
    if isinstance(panel, Diagram):
        return 0.0
    notes = [visible(passage.note) for passage in getattr(panel, "passages", ())]
    ticks = widest(notes) if notes else widest(ticks_of(panel)[1]) or NUMBER
    return ticks + TICK + height_of(side_text(panel.y.title), LABEL) + 2


def bar_ticks(scale: ColourScale) -> dict[float, str]:
    """Round values on a colour bar, and their labels."""
    ticks = MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(scale.low, scale.high)
    slack = (scale.high - scale.low) * 1e-6
    inside = [t for t in ticks if scale.low - slack <= t <= scale.high + slack]
    return {t: f"{t if abs(t) > slack else 0:g}".replace("-", "\N{MINUS SIGN}") for t in inside}


def bar_margin(scale: ColourScale | None) -> float:
    """The room that a colour bar takes to the right of its map."""
    if scale is None:
        return 0.0
    labels = widest(list(bar_ticks(scale).values()))
    return BAR_GAP + BAR + TICK + labels + 3 + height_of(side_text(scale.label), LABEL)


def wanted_width(panel: Panel) -> float:
    """The narrowest plot, with its left margin, in which every x label can be read."""
    ticks = ticks_of(panel)[0]
    need = 0.0 if are_counts(ticks) else PITCH * len(ticks)
    need = TEXT_WIDTH if isinstance(panel, Passages | Diagram) else need
    if isinstance(panel, Heatmap) and (printed := panel.printed()):
        need = max(need, (widest([text for row in printed for text in row]) + 4) * len(ticks))
    return left_margin(panel) + max(need, 70 if isinstance(panel, Heatmap) else 110)


@dataclass(frozen=True)
class Tile:
    """One pair of axes: a panel, or one strip of a folded map."""

    panel: Panel
    left: float  # the margin that the y labels take
    width: float  # of the plot itself
    strip: int = 0
    strips: int = 1

    @cached_property
    def slots(self) -> int:
        """How many positions the plot's width is divided among; the last strip may have fewer."""
        return math.ceil(len(ticks_of(self.panel)[0]) / self.strips)

    @cached_property
    def span(self) -> range:
        positions = range(len(ticks_of(self.panel)[0]))
        return positions[self.strip * self.slots : (self.strip + 1) * self.slots]

    @cached_property
    def flowed(self) -> tuple[list[Word], dict[float, str], float]:
        """Of `Passages`, its text in lines of this width."""
        assert isinstance(self.panel, Passages)
        # Alone, a space at either end has no width.
        ends = width_of("||", LABEL)
        return flow(self.panel, self.width, lambda text: width_of(f"|{text}|", LABEL) - ends)

    @cached_property
    def title(self) -> str:
        return "" if self.strip else wrap(self.panel.title, self.width, LABEL)

    @cached_property
    def x_title(self) -> str:
        last = self.strip == self.strips - 1
        return wrap(self.panel.x.title, self.width, LABEL) if last else ""

    @cached_property
    def x_labels(self) -> tuple[dict[int, str], bool]:
        """The text of each position that has room for it, and whether it stands upright."""
        every = ticks_of(self.panel)[0]
        texts, room = [every[i] for i in self.span], self.width / max(self.slots, 1)
        if are_counts(texts):
            return _evenly(self.span, texts, (widest(texts) + 4) / room), False
        if not self.panel.x.tokens and widest(" ".join(texts).split()) <= room - 3:
            return {i: wrap(every[i], room - 3, SMALL) for i in self.span}, False
        return _strongest(self.span, every, _strengths(self.panel, 0), PITCH / room), True

    def y_labels(self, height: float) -> dict[int, str]:
        texts = ticks_of(self.panel)[1]
        span, crowding = range(len(texts)), PITCH * len(texts) / height
        if are_counts(texts):
            return _evenly(span, texts, crowding)
        return _strongest(span, texts, _strengths(self.panel, 1), crowding)

    @property
    def above(self) -> float:
        return height_of(self.title, LABEL) + (3 if isinstance(self.panel, Heatmap) else 7)

    @cached_property
    def below(self) -> float:
        if isinstance(self.panel, Passages | Diagram):
            return GAP
        labels, upright = self.x_labels
        texts = list(labels.values()) or ["0"]
        ticks = widest(texts) if upright else max(height_of(text, SMALL) for text in texts)
        return TICK + ticks + height_of(self.x_title, LABEL) + 5

    @cached_property
    def heights(self) -> tuple[float, float]:
        """The least height at which the plot reads well, and the height that suits it best."""
        texts = ticks_of(self.panel)[1]
        if isinstance(self.panel, Passages):
            height = max(TEXT_LINE * self.flowed[2], width_of(side_text(self.panel.label), LABEL))
            return height, height
        if isinstance(self.panel, Diagram):
            rows = Placed(self.panel).rows
            return max(60.0, 0.75 * ROW * rows), max(60.0, ROW * rows)
        if not isinstance(self.panel, Heatmap):
            return 60.0, float(np.clip(0.6 * self.width, 90, 150))
        rows, cell = len(texts), self.width / self.slots
        if printed := self.panel.printed():
            pitch = 3 + max(height_of(text, SMALL) for row in printed for text in row)
            least, best = rows * pitch, rows * min(0.55 * cell, 32)
        else:
            least = min(2 * rows, 100) if are_counts(texts) else rows * PITCH
            best = min(rows * min(cell, 14), 0.8 * self.width, 200)
        label = width_of(side_text(self.panel.label), LABEL) if self.strips == 1 else 0
        return max(least, 2 * LOWEST), max(least, best, label, 2 * LOWEST)


def _evenly(span: range, texts: list[str], crowding: float) -> dict[int, str]:
    """Labels at a round step, where each needs the room of `crowding` positions."""
    step = next(s for power in range(9) for m in (1, 2, 5) if (s := m * 10**power) >= crowding)
    return {i: text for i, text in zip(span, texts, strict=True) if int(text) % step == 0}


def _strongest(span: range, texts: list[str], weights: np.ndarray, crowding: float) -> dict:
    """As many labels as fit, beginning with the positions that a reader will ask about."""
    apart = math.ceil(crowding - 1e-9)
    free, chosen = np.ones(len(texts), dtype=bool), []
    for i in sorted(span, key=lambda i: -weights[i]):
        if free[i]:
            chosen.append(i)
            free[max(i - apart + 1, 0) : i + apart] = False
    return {i: texts[i] for i in sorted(chosen)}


def _strengths(panel: Panel, across: int) -> np.ndarray:
    if isinstance(panel, Heatmap):
        distance = abs(np.asarray(panel.values, dtype=float) - panel.center)
        return np.nan_to_num(distance).max(axis=across)
    axis: Axis = (panel.x, panel.y)[across]
    return np.zeros(len(tick_texts(axis)))


@dataclass(frozen=True)
class PanelGrid:
    """Rows of tiles that stand `step` apart."""

    rows: list[list[Tile]]
    step: float

    @classmethod
    def of(cls, panels: Sequence[Panel], width: float, right: float, height: float) -> "PanelGrid":
        """Fit `panels`, each with a margin on its `right`, in `width` and if possible `height`."""
        wanted = max(map(wanted_width, panels)) + right + GAP
        columns = int(np.clip((width + GAP) // wanted, 1, min(len(panels), 4)))
        columns = math.ceil(len(panels) / math.ceil(len(panels) / columns))  # 4 as 2 + 2, not 3 + 1
        step, left = (width + GAP) / columns, max(map(left_margin, panels))
        if (inner := step - GAP - left - right) < NARROWEST:
            more = (NARROWEST - inner) / INCH
            raise MechkitError(
                f"The labels leave no room to draw. Add {more + 0.05:.1f}in of width."
            )
        for most in range(max(int(height // (4 * LOWEST)), 1), 0, -1):
            tiles = [tile for panel in panels for tile in _fold(panel, left, inner, most)]
            grid = cls([tiles[i : i + columns] for i in range(0, len(tiles), columns)], step)
            if grid.margins + grid.heights[:, 0].sum() <= height:
                break
        return grid

    @property
    def margins(self) -> float:
        """The height that is not plots."""
        return sum(max(t.above for t in row) + max(t.below for t in row) for row in self.rows)

    @property
    def heights(self) -> np.ndarray:
        """[row, (least, best)]"""
        return np.array([np.max([tile.heights for tile in row], axis=0) for row in self.rows])


def _fold(panel: Panel, left: float, width: float, most: int) -> list[Tile]:
    ticks = ticks_of(panel)[0]
    strips = 1
    if isinstance(panel, Heatmap) and not are_counts(ticks):
        strips = min(math.ceil(len(ticks) / ((width + 1e-6) // PITCH)), most)
    tiles = [Tile(panel, left, width, strip, strips) for strip in range(strips)]
    return tiles if strips == 1 else [tile for tile in tiles if tile.span]
