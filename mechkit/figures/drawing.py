"""One tile of a printed figure, drawn on matplotlib axes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PatchCollection
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import LogFormatter, MaxNLocator

from mechkit.figures import diagrams, layout, scales
from mechkit.figures.chart import (
    Axis,
    Bars,
    Diagram,
    Heatmap,
    Lines,
    Passages,
    Plot,
    Reference,
    Series,
)
from mechkit.figures.layout import Tile
from mechkit.figures.lettering import LABEL, SMALL, height_of, width_of
from mechkit.figures.scales import INK, MISSING, OUTLINE, ColourScale, floats

DASHES = ("--", ":", "-.")
SMALLEST_PRINT, PIXEL = 5.0, 72 / 300  # in points
# Past this, vector cells make a file that viewers take a minute to draw.
MOST_VECTOR_CELLS = 100_000


def label_axes(ax: Axes, tile: Tile, height: float) -> None:
    """Titles and tick labels, at integer positions so that repeated tokens stay apart."""
    ax.set_title(tile.title, loc="left", pad=3 if isinstance(tile.panel, Heatmap) else 7)
    ax.set(xlabel=tile.x_title, ylabel=layout.side_text(tile.panel.y.title))
    x_labels, upright = tile.x_labels
    for axis, labels in ((ax.xaxis, x_labels), (ax.yaxis, tile.y_labels(height))):
        if labels:
            axis.set_ticks(list(labels), list(labels.values()))
    if upright:
        ax.tick_params("x", labelrotation=90)


def coloured(ax: Axes, tile: Tile, scale: ColourScale, height: float, tell: Callable) -> None:
    """A map, or passages of text."""
    if isinstance(tile.panel, Passages):
        return passages(ax, tile, scale, height)
    assert isinstance(tile.panel, Heatmap)
    return heatmap(ax, tile, tile.panel, scale, height, tell)


def _colouring(scale: ColourScale) -> ScalarMappable:
    part = colormaps[scale.scheme](scale.shares(np.linspace(scale.low, scale.high, 256)))
    return ScalarMappable(Normalize(scale.low, scale.high), ListedColormap(part))


def heatmap(
    ax: Axes, tile: Tile, panel: Heatmap, scale: ColourScale, height: float, tell: Callable
) -> None:
    """The tile's columns of the map: a grey cell has no value, and a dot marks a cell."""
    start, stop = tile.span.start, tile.span.stop
    values = floats(panel.values)[:, start:stop]
    rows = len(values)
    cell_width, cell_height = tile.width / tile.slots, height / rows
    if raster := np.size(panel.values) > MOST_VECTOR_CELLS:
        tell(
            f"A map of more than {MOST_VECTOR_CELLS:,} cells is drawn as an image; text stays text."
        )
    if min(cell_width, cell_height) < PIXEL:
        tell("Cells are thinner than a printed pixel, so some may not show. Check the table.")
    if np.isnan(values).any():
        ax.add_patch(Rectangle((start - 0.5, -0.5), stop - start, rows, fc=MISSING, lw=0, zorder=0))
    ax.pcolormesh(
        np.arange(start, stop + 1) - 0.5,
        np.arange(rows + 1) - 0.5,
        values.clip(scale.low, scale.high),  # matplotlib would take infinity for a missing value
        cmap=_colouring(scale).cmap,
        norm=Normalize(scale.low, scale.high),
        # Viewers show hairlines between cells unless each has an edge of its own colour.
        edgecolors="face",
        linewidth=min(0.2, cell_width / 10, cell_height / 10),
        rasterized=raster,
    )
    ax.set(xlim=(start - 0.5, stop - 0.5), ylim=(rows - 0.5, -0.5))
    ax.spines[:].set_visible(True)
    ink = np.where(scale.is_dark(values), "white", INK)
    printed = [row[start:stop] for row in panel.printed()]
    if panel.marks is not None:
        y, x = np.nonzero(np.asarray(panel.marks, dtype=bool)[:, start:stop])
        shift, dot = 0.36 if printed else 0, min(2.2, 0.5 * min(cell_width, cell_height))
        ax.scatter(start + x + shift, y - shift, s=dot**2, c=ink[y, x], lw=0, rasterized=raster)
    if panel.outlined is not None:
        for row, column in np.argwhere(np.asarray(panel.outlined)[:, start:stop]):
            corner = start + column - 0.5, row - 0.5
            ax.add_patch(Rectangle(corner, 1, 1, fill=False, ec=OUTLINE, lw=1.2, clip_on=False))
    if printed:
        texts = {text for row in printed for text in row if text}
        fits = [
            min(cell_width / (width_of(t, 1) + 0.3), cell_height / height_of(t, 1)) for t in texts
        ]
        if (size := min([LABEL, *fits])) < SMALLEST_PRINT:
            tell("The cells are too small to print their text in. A larger figure would show it.")
            return
        for row, column in np.ndindex(values.shape):
            style: Any = {"ha": "center", "va": "center", "size": size, "color": ink[row, column]}
            ax.text(start + column, row, printed[row][column], **style)


def passages(ax: Axes, tile: Tile, scale: ColourScale, height: float) -> None:
    """Each token on a patch of its colour. A marked one is underlined."""
    words, notes, lines = tile.flowed
    values = floats([word.value for word in words]).clip(scale.low, scale.high)
    fills = _colouring(scale).to_rgba(values)
    boxes = [Rectangle((word.left, word.line + 0.04), word.width, 0.92) for word in words]
    ax.add_collection(PatchCollection(boxes, facecolors=fills, linewidths=0))
    for word, dark in zip(words, scale.is_dark(values), strict=True):
        ink = "white" if dark else INK
        ax.text(word.left, word.line + 0.72, word.text, size=LABEL, color=ink, va="baseline")
        if word.marked:
            ax.hlines(word.line + 0.98, word.left, word.left + word.width, color=INK, lw=1)
    ax.set(xlim=(0, tile.width), ylim=(max(lines, height / layout.TEXT_LINE), 0), xticks=[])
    ax.set_yticks([line + 0.5 for line in notes], list(notes.values()))
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)


def diagram(ax: Axes, panel: Diagram, width: float) -> None:
    """Curves, and boxes over them."""
    placed = diagrams.Placed(panel, width)
    for curve in placed.curves():
        style = _link(diagrams.SIGNS[curve.sign], curve.link.kind, 0.3 + 2.2 * curve.weight)
        ax.plot(curve.x, curve.y, alpha=curve.opacity, zorder=1, **style)
    for own, x, y, across in zip(panel.boxes, placed.x, placed.y, placed.widths, strict=True):
        corner = x - across / 2, y - diagrams.BOX_HEIGHT / 2
        style = {"fc": diagrams.fill_of(panel, own), "ec": INK, "lw": 0.5, "zorder": 2}
        ax.add_patch(Rectangle(corner, across, diagrams.BOX_HEIGHT, **style))
        ax.text(x, y, own.label, size=SMALL * placed.shrunk, ha="center", va="center_baseline")
    ax.set(xlim=(0, 1), ylim=(-0.5, placed.rows - 0.5))
    ax.set_axis_off()


def _link(colour: str, kind: str, width: float) -> dict[str, Any]:
    dashes = diagrams.DASHES.get(kind)
    return {
        "color": colour,
        "lw": width,
        "ls": (0, dashes) if dashes else "-",
        "solid_capstyle": "butt",
    }


def colour_bar(ax: Axes, scale: ColourScale) -> None:
    bar: Any = ax.figure.colorbar(_colouring(scale), cax=ax, label=layout.side_text(scale.label))
    ticks = layout.bar_ticks(scale)
    bar.set_ticks(list(ticks), labels=list(ticks.values()))
    bar.solids.set(rasterized=False, edgecolor="face", linewidth=0.2)


def plot(ax: Axes, tile: Tile, panel: Plot, colours: dict[Series, str], dashes: dict) -> None:
    """Lines, bars or points, with their intervals and reference lines."""
    for i, series in enumerate(panel.series):
        x, y = scales.points(series)
        style: Any = {"color": colours[series], "zorder": 1.5 if series.muted else 2}
        if isinstance(panel, Bars):
            width, offsets = scales.bar_places(panel)
            x = x + offsets[i]
            ax.bar(x, y, width, **style)
        elif isinstance(panel, Lines):
            dot = 0.8 if len(y) > 60 or (series.muted and len(y) > 1) else 2
            ax.plot(x, y, marker="o", markersize=dot, lw=0.5 if series.muted else 1, **style)
        else:
            ax.scatter(x, y, s=9 if len(y) <= 200 else 3, lw=0, alpha=0.8, **style)
        if series.low is not None and series.high is not None:
            low, high = floats(series.low), floats(series.high)
            if isinstance(panel, Lines) and len(y) > 1:
                ax.fill_between(x, low, high, alpha=0.18, lw=0, color=colours[series])
            else:
                colour = INK if isinstance(panel, Bars) else colours[series]
                ax.vlines(x, low, high, color=colour, lw=0.7, zorder=3)
    for reference in panel.references:
        line = ax.axhline if reference.axis == "y" else ax.axvline
        line(reference.value, **_dashed(reference, dashes))
    xs = np.array([x for series in panel.series for x in scales.points(series)[0]])
    _numeric(ax, "x", panel.x, int(tile.width // 28), whole=bool(np.all(xs == xs.round())))
    _numeric(ax, "y", panel.y, 5, whole=False)


def _numeric(ax: Axes, side: str, axis: Axis, bins: int, *, whole: bool) -> None:
    ticks = getattr(ax, f"{side}axis")
    if axis.log:
        ax.set(**{f"{side}scale": "log"})
        # The default labels are mathematics, which is off so that `$` stays text.
        ticks.set(major_formatter="{x:g}", minor_formatter=LogFormatter())
    else:
        ticks.set_major_locator(MaxNLocator(min(bins, 8) or 1, steps=[1, 2, 5, 10], integer=whole))
    if axis.limits:
        ax.set(**{f"{side}lim": axis.limits})
    elif axis.ticks is not None and len(axis.ticks):
        ax.set(**{f"{side}lim": (-0.6, len(axis.ticks) - 0.4)})


def _dashed(reference: Reference, dashes: dict[str, str]) -> dict[str, Any]:
    """A line with no name, such as zero, needs no place in the legend and stays faint."""
    if reference.name:
        return {"color": INK, "lw": 0.7, "ls": dashes[reference.name], "zorder": 2.5}
    return {"color": INK, "alpha": 0.5, "lw": 0.5, "zorder": 2.5}


def legend_entries(plots: list[Plot], colours: dict[Series, str], dashes: dict) -> dict[str, Any]:
    """A sample of each named series and reference line."""
    entries: dict[str, Any] = {}
    for panel in plots:
        for name, (colour, kind) in diagrams.legend(panel).items():
            entries[name] = Line2D([], [], **_link(colour, kind, 1.2))
        for name, fill in diagrams.fills(panel).items():
            entries[name] = Patch(fc=fill, ec=INK, lw=0.5)
        for series in panel.series:
            line = "-" if isinstance(panel, Lines) else ""
            sample = Line2D([], [], color=colours[series], marker="o", ms=SMALL / 2, ls=line)
            entries[series.name] = Patch(fc=colours[series]) if isinstance(panel, Bars) else sample
    for reference in (reference for panel in plots for reference in panel.references):
        entries.setdefault(reference.name, Line2D([], [], **_dashed(reference, dashes)))
    entries.pop("", None)
    return entries
