"""A chart as PDF, SVG or PNG, at the size it will be printed. No browser is involved."""

import io
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import cycle
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colorbar import make_axes
from matplotlib.figure import Figure

from mechkit.figures import drawing, layout, lettering, scales
from mechkit.figures.chart import Chart, Diagram, Heatmap, Passages, Plot
from mechkit.figures.layout import BAR, BAR_GAP, GAP, LOWEST, PanelGrid, Tile
from mechkit.figures.lettering import LABEL, LEADING, SMALL, TITLE, height_of, wrap
from mechkit.figures.sizes import INCH, Size
from mechkit.figures.text import shorten, visible
from mechkit.messages import MechkitError, announce

EDGE = 2.0
COLUMN, TEXT_WIDTH, PAGE_WIDTH, PAGE_HEIGHT = 3.3 * INCH, 5.5 * INCH, 7 * INCH, 9 * INCH
SWATCH = 22.0  # a legend's sample, with the space around it

STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # `$5 or $6` is text
    "pdf.fonttype": 42,  # publishers refuse Type 3, and editors cannot change it
    "svg.fonttype": "none",
    "svg.hashsalt": "mechkit",
    "font.size": LABEL,
    "axes.titlesize": LABEL,
    "axes.labelpad": 2,
    "axes.linewidth": 0.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.limits": (-3, 5),
    "axes.formatter.useoffset": False,
    "lines.linewidth": 1,
    **{f"{axis}tick.labelsize": SMALL for axis in "xy"},
    **{f"{axis}tick.major.{k}": v for axis in "xy" for k, v in {"size": 2, "pad": 2}.items()},
    **{f"{axis}tick.{kind}.width": 0.5 for axis in "xy" for kind in ("major", "minor")},
}
# With no date in it, the same figure is the same bytes, and version control sees no change.
METADATA: dict[str, Any] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}


def print_chart(
    chart: Chart, suffix: str, size: Size, *, dpi: int = 300, tell: Callable[[str], None] = announce
) -> bytes:
    """The file's content. `tell` hears, once each, of what the figure could not show."""
    with _styled(chart, tell := cache(tell)) as fonts:
        if suffix == "pdf" and (others := [f for f in fonts if not lettering.is_truetype(f)]):
            # matplotlib would label it TrueType all the same, which makes the PDF invalid.
            matplotlib.rcParams["pdf.fonttype"] = 3
            tell(
                f"{others[0]} is not a TrueType font, so the PDF has Type 3 fonts, which some "
                "publishers refuse. Export SVG, or install a TrueType font for that script."
            )
        buffer = io.BytesIO()
        figure = _Page(chart, size, tell).draw()
        figure.savefig(buffer, format=suffix, dpi=dpi, metadata=METADATA[suffix])
    return buffer.getvalue()


def figure_of(chart: Chart, size: Size) -> Figure:
    """What `print_chart` would save."""
    with _styled(chart, tell := cache(announce)):
        figure = _Page(chart, size, tell).draw()
        figure.draw_without_rendering()  # ticks are made late, and would take the user's style
    return figure


def draw_into(ax: Axes, chart: Chart) -> Figure:
    """One panel in a user's axes, with its own legend or colour bar, in the user's style."""
    panel, *others = chart.panels
    if not isinstance(ax, Axes):
        raise MechkitError(f"ax is one of matplotlib's Axes, and this is a {type(ax).__name__}.")
    if others:
        raise MechkitError(f"Axes hold one panel, and there are {1 + len(others)}. Give panels=0.")
    figure: Any = ax.figure
    width, height = np.array(ax.get_window_extent().size) * INCH / figure.dpi
    tile, references = Tile(panel, 0, width), getattr(panel, "references", ())
    with matplotlib.rc_context({"text.parse_math": False}):
        if isinstance(panel, Heatmap):
            scale = scales.colour_scales([panel])[panel]
            drawing.coloured(ax, tile, scale, height, cache(announce))
            drawing.colour_bar(make_axes(ax, fraction=0.05, pad=0.03)[0], scale)
        else:
            colours = scales.series_colours([panel])
            dashes = dict(zip({r.name: 0 for r in references if r.name}, cycle(drawing.DASHES)))
            if isinstance(panel, Diagram):
                drawing.diagram(ax, panel, width)
            else:
                drawing.plot(ax, tile, panel, colours, dashes)
            if entries := drawing.legend_entries([panel], colours, dashes):
                ax.legend(list(entries.values()), list(entries), frameon=False, fontsize="small")
        drawing.label_axes(ax, tile, height)
    return figure


@contextmanager
def _styled(chart: Chart, tell: Callable[[str], None]) -> Iterator[list[str]]:
    """Yields the fonts that the chart's text needs."""
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # `fonts_for` says it better
        fonts = lettering.fonts_for(chart, tell)
        matplotlib.rcParams["font.family"] = [*fonts, "sans-serif"]
        yield fonts


class _Page:
    """From the top: title, legend, rows of tiles, caption. Lengths are points from the top left."""

    def __init__(self, chart: Chart, size: Size, tell: Callable[[str], None]) -> None:
        self.tell, self.panels = tell, chart.panels
        self.scales = scales.colour_scales(chart.panels)
        self.colours = scales.series_colours(chart.panels)
        plots = [panel for panel in chart.panels if isinstance(panel, Plot)]
        names = dict.fromkeys(r.name for plot in plots for r in plot.references if r.name)
        self.dashes = dict(zip(names, cycle(drawing.DASHES)))
        self.legend = drawing.legend_entries(plots, self.colours, self.dashes)

        # One bar serves a figure that is all maps on one scale. Otherwise each map has its own.
        self.one_bar = not plots and len(set(self.scales.values())) == 1
        bar = max(map(layout.bar_margin, self.scales.values()), default=0.0)
        shared, each = (bar, 0.0) if self.one_bar else (0.0, max(bar, GAP))
        wanted = sum(layout.wanted_width(p) + each + GAP for p in chart.panels) + shared + 2 * EDGE
        roomy = max(wanted, COLUMN * len(chart.panels))
        roomy = max(roomy, TEXT_WIDTH * any(isinstance(p, Diagram) for p in chart.panels))
        self.width = size.width or min(roomy, PAGE_WIDTH)
        inner = self.width - 2 * EDGE

        self.title = wrap(chart.title, inner, TITLE)
        self.caption = wrap(chart.caption, inner, SMALL)
        self.names = [shorten(visible(name), int((inner - SWATCH) / 4)) for name in self.legend]
        self.legend_columns = max(int(inner // (layout.widest(self.names) + SWATCH)), 1)
        self.below_title = EDGE + height_of(self.title, TITLE) + 1
        self.top = self.below_title + math.ceil(len(self.names) / self.legend_columns) * 8.5
        text = self.top + height_of(self.caption, SMALL) + 2 * EDGE
        room = (size.height or PAGE_HEIGHT) - text
        self.grid = PanelGrid.of(chart.panels, inner - shared, each, room)
        self.heights = self._plot_heights(room - self.grid.margins, exact=size.height is not None)
        self.height = text + self.grid.margins + self.heights.sum()
        self.figure = Figure(figsize=(self.width / INCH, self.height / INCH))

    def _plot_heights(self, room: float, *, exact: bool) -> np.ndarray:
        least, best = self.grid.heights.T
        if not exact:
            return np.maximum(best * min(room / best.sum(), 1), np.minimum(least, PAGE_HEIGHT))
        if (lacking := LOWEST * len(best) - room) > 0:
            raise MechkitError(
                f"The text leaves no room to draw. Add {lacking / INCH + 0.05:.1f}in of height, "
                'or leave out the caption with caption="".'
            )
        return best * room / best.sum()

    def draw(self) -> Figure:
        self._text(self.title, EDGE, size=TITLE)
        if self.legend:
            self.figure.legend(
                list(self.legend.values()), self.names, ncols=self.legend_columns, fontsize=SMALL,
                loc="upper center", bbox_to_anchor=(0.5, 1 - self.below_title / self.height),
                frameon=False, borderpad=0, borderaxespad=0.2, labelspacing=0.3,
                handlelength=1.8, handletextpad=0.5, columnspacing=1.2,
            )  # fmt: skip
        first: dict[Plot, Axes] = {}
        y, leaders = self.top, scales.shared_axes(self.panels)
        for row, height in zip(self.grid.rows, self.heights, strict=True):
            y += max(tile.above for tile in row)
            for column, tile in enumerate(row):
                x = EDGE + column * self.grid.step + tile.left
                if isinstance(panel := tile.panel, Heatmap):
                    share = 1 if isinstance(panel, Passages) else len(tile.span) / tile.slots
                    ax = self._axes(x, y, tile.width * share, height)
                    drawing.coloured(ax, tile, self.scales[panel], height, self.tell)
                    last_on_top = row is self.grid.rows[0] and tile is row[-1]
                    later = (self.scales.get(t.panel) for t in row[column + 1 :] if not t.strip)  # type: ignore[arg-type]
                    own = tile.strip == 0 and self.scales[panel] not in later
                    if last_on_top if self.one_bar else own:
                        bar = self._axes(x + tile.width + BAR_GAP, y, BAR, height)
                        drawing.colour_bar(bar, self.scales[panel])
                elif isinstance(panel, Diagram):
                    ax = self._axes(x - tile.left, y, tile.width + tile.left, height)
                    drawing.diagram(ax, panel, tile.width + tile.left)
                else:
                    ax = self._axes(x, y, tile.width, height, sharey=first.get(leaders[panel]))
                    first[panel] = ax
                    drawing.plot(ax, tile, panel, self.colours, self.dashes)
                drawing.label_axes(ax, tile, height)
                self._tell_of_lost_labels(tile, height)
            y += height + max(tile.below for tile in row)
        self._text(self.caption, y + EDGE, size=SMALL)
        return self.figure

    def _tell_of_lost_labels(self, tile: Tile, height: float) -> None:
        xs, ys = layout.ticks_of(tile.panel)
        for side, lost, texts in (
            ("columns", len(tile.x_labels[0]) < len(tile.span), xs),
            ("rows", len(tile.y_labels(height)) < len(ys), ys),
        ):
            if lost and not layout.are_counts(texts):
                self.tell(
                    f"Not all of the {len(texts):,} {side} have room for a label. "
                    "A larger width or height, or HTML, shows more."
                )

    def _axes(self, x: float, y: float, width: float, height: float, **options: Any) -> Axes:
        left, bottom = x / self.width, 1 - (y + height) / self.height
        place = (left, bottom, width / self.width, height / self.height)
        return self.figure.add_axes(place, **options)

    def _text(self, text: str, y: float, *, size: float) -> None:
        """Line by line, so that the spacing is what the layout allowed for in every font."""
        for i, line in enumerate(text.splitlines()):
            baseline = y + size * (0.9 + i * LEADING)
            self.figure.text(EDGE / self.width, 1 - baseline / self.height, line, size=size)
