"""A chart in plotly."""

import html
import math
import textwrap
from typing import Any

import numpy as np
import plotly.graph_objects as go
from plotly.colors import sample_colorscale
from plotly.subplots import make_subplots

from mechkit.figures import diagrams, scales
from mechkit.figures.chart import (
    Axis,
    Bars,
    Chart,
    Diagram,
    Heatmap,
    Lines,
    Panel,
    Passages,
    Plot,
    Series,
)
from mechkit.figures.passages import flow
from mechkit.figures.scales import INK, MISSING, OUTLINE, ColourScale, floats
from mechkit.figures.text import visible_lines

# Sizes in pixels.
WIDTH, PLOT_HEIGHT, TOKEN_PITCH, LINE, LETTER, TOP = 960, 300, 13, 16, 6.5, 40
ROW = 40  # the height of a diagram's row
LETTERS = 100  # on a line of coloured text
HOVER_LETTERS = 34  # on a line, so that the box fits beside the pointer on a phone

# plotly checks a whole template for each figure, and its own are many times this size.
_AXIS = {"showgrid": False, "zeroline": False, "showline": True, "linecolor": INK}
_AXIS |= {"ticks": "outside", "automargin": True, "title": {"standoff": 15}}
THEME: dict[str, Any] = {
    "xaxis": _AXIS,
    "yaxis": _AXIS,
    "font": {"color": INK},
    "title": {"x": 0.05},
}
THEME |= {"hoverlabel": {"align": "left"}}


def escape(text: object) -> str:
    """Plotly reads `<s>` as a tag and `$5 or $6` as mathematics."""
    escaped = html.escape(visible_lines(text), quote=False)
    return escaped.replace("$", "&#36;").replace("\n", "<br>")


def columns_for(chart: Chart) -> int:
    """Panels stand in pairs, unless one needs the width."""
    return 2 if len(chart.panels) > 1 and max(map(_wanted_width, chart.panels)) < 340 else 1


def draw(chart: Chart, columns: int | None = None) -> go.Figure:
    """The chart's panels in a grid, with its title and caption."""
    panels, colour_scales = chart.panels, scales.colour_scales(chart.panels)
    ticks = [scales.tick_texts(panel.x) for panel in panels]
    need, columns = max(map(_wanted_width, panels)), columns or columns_for(chart)
    rows = math.ceil(len(panels) / columns)
    width = min(max(WIDTH, need + 220), 8000)
    below = 60 + LETTER * max((len(tick) for texts in ticks for tick in texts), default=0)
    tallest = max(map(_wanted_height, colour_scales), default=0)
    usual = np.clip(tallest, PLOT_HEIGHT, 700)
    heights = [
        max(ROW * diagrams.Placed(p).rows, usual) if isinstance(p, Diagram) else usual
        for p in panels[::columns]
    ]
    inner = sum(heights) + (rows - 1) * (below + 30)
    figure = make_subplots(
        rows,
        columns,
        figure=go.Figure(layout={"template": {"layout": THEME}}),
        subplot_titles=[escape(panel.title) or " " for panel in panels],
        row_heights=heights,
        horizontal_spacing=0.22 if colour_scales else 0.12,
        vertical_spacing=(below + 30) / inner if rows > 1 else 0,
    )
    figure.update_annotations(font_size=13)
    colours, leaders = scales.series_colours(panels), scales.shared_axes(panels)
    for i, panel in enumerate(panels):
        place = {"row": i // columns + 1, "col": i % columns + 1}
        if isinstance(panel, Passages):
            _passages(figure, place, panel, colour_scales[panel])
        elif isinstance(panel, Heatmap):
            _heatmap(figure, place, panel, colour_scales[panel])
            later = panels[i + 1 : (i // columns + 1) * columns]
            if any(colour_scales.get(other) == colour_scales[panel] for other in later):  # type: ignore[arg-type]
                figure.update_traces(showscale=False, selector={"type": "heatmap"}, **place)
        elif isinstance(panel, Diagram):
            _diagram(figure, place, panel)
        else:
            _plot(figure, place, panel, colours)
            if (first := panels.index(leaders[panel])) != i:
                figure.update_yaxes(matches=f"y{first + 1}" if first else "y", **place)
    figure.update_layout(
        width=width,
        height=inner + TOP + below + 10,
        margin={"t": TOP, "b": below + 10},
        barmode="overlay",  # the bars come already set apart
        legend={"x": 1.15 if colour_scales else 1.02},
        modebar_remove=["sendChartToCloud"],
    )
    if chart.title or chart.caption:
        figure.layout = captioned(figure.layout.to_plotly_json(), chart)
    return figure


def captioned(layout: dict[str, Any], chart: Chart) -> dict[str, Any]:
    """The layout of a chart's bare panels, with room made for its title and caption."""
    lines, margin = textwrap.wrap(chart.caption, int(WIDTH / LETTER) - 20), layout["margin"]
    above, under = 30 * bool(chart.title), LINE * len(lines)
    caption = {"text": escape("\n".join(lines)), "align": "left", "showarrow": False}
    caption |= {"x": 0, "xref": "paper", "xanchor": "left", "yshift": 10 - margin["b"]}
    caption |= {"y": 0, "yref": "paper", "yanchor": "top"}
    return layout | {
        "title": {"text": escape(chart.title), "font": {"size": 16}},
        "height": layout["height"] + above + under,
        "margin": {"t": margin["t"] + above, "b": margin["b"] + under},
        "annotations": [*layout["annotations"], *([caption] if lines else [])],
    }


def text_width(panel: Panel) -> float:
    """The width at which the text printed in a map's cells can be read; 0 if there is none."""
    if isinstance(panel, Passages):
        return LETTERS * LETTER
    if isinstance(panel, Diagram):
        return 1.6 * diagrams.USUAL_WIDTH
    printed = panel.printed() if isinstance(panel, Heatmap) else []
    lines = [line for row in printed for text in row for line in text.split("\n")]
    return len(printed[0]) * LETTER * (max(map(len, lines)) + 2) if lines else 0


def _wanted_width(panel: Panel) -> float:
    """The width at which every token, and the text of every cell, can be read."""
    return text_width(panel) or TOKEN_PITCH * len(scales.tick_texts(panel.x)) * panel.x.tokens


def _wanted_height(panel: Heatmap) -> float:
    if isinstance(panel, Passages):
        return 20 * flow(panel, LETTERS, len)[2]
    return len(panel.values) * (12 if panel.text is None else 18)


def _axis(axis: Axis, count: int = 0) -> dict[str, Any]:
    """Positions are integers with tick text: as categories, a repeated token would merge."""
    layout: dict[str, Any] = {"title": escape(axis.title), "type": "log" if axis.log else "linear"}
    if texts := scales.tick_texts(axis, count):
        shown = range(0, len(texts), math.ceil(len(texts) / (600 if axis.tokens else 48)))
        layout |= {"tickvals": list(shown), "ticktext": [escape(texts[i]) for i in shown]}
    if axis.limits:
        layout["range"] = list(np.log10(axis.limits) if axis.log else axis.limits)
    return layout


def _colouring(scale: ColourScale, subplot: Any) -> dict[str, Any]:
    """A map's colours, and its bar just to its right."""
    right, (bottom, top) = subplot.xaxis.domain[1], subplot.yaxis.domain
    bar = {"title": {"text": escape(scale.label), "side": "right"}, "thickness": 12}
    bar |= {"x": right, "y": bottom, "yanchor": "bottom", "len": top - bottom, "ypad": 0}
    shares = scale.shares(np.linspace(scale.low, scale.high, 11)).clip(0, 1)
    return {
        "colorscale": sample_colorscale(scale.scheme, shares.tolist()),
        "zmin": scale.low,
        "zmax": scale.high,
        "colorbar": bar,
    }


def _hover(
    places: list[str], label: str, values: np.ndarray, source: Heatmap | Series
) -> list[str]:
    """For each value: where it is, what it is, its interval and any further text."""
    texts = [f"{p}\n{label}: {v:.4g}" for p, v in zip(places, values.flat, strict=True)]
    if source.low is not None and source.high is not None:
        ends = zip(texts, floats(source.low).flat, floats(source.high).flat, strict=True)
        texts = [t if np.isnan(low) else f"{t} [{low:.4g}, {high:.4g}]" for t, low, high in ends]
    if source.hover is not None:
        more = np.asarray(source.hover, dtype=object).flat
        texts = [f"{text}\n{extra}" for text, extra in zip(texts, more, strict=True)]
    return [escape("\n".join(map(_wrapped, text.split("\n")))) for text in texts]


def _wrapped(line: str) -> str:
    return line if len(line) <= HOVER_LETTERS else textwrap.fill(line, HOVER_LETTERS)


def _heatmap(figure: go.Figure, place: dict, panel: Heatmap, scale: ColourScale) -> None:
    values = floats(panel.values)
    height, width = values.shape
    xs = [f"{panel.x.title} {text}" for text in scales.tick_texts(panel.x, width)]
    ys = [f"{panel.y.title} {text}" for text in scales.tick_texts(panel.y, height)]
    hover = _hover([f"{y}\n{x}" for y in ys for x in xs], panel.label, values, panel)
    text = np.array(hover, dtype=object).reshape(values.shape)
    colouring = _colouring(scale, figure.get_subplot(**place))
    figure.add_heatmap(z=values, hovertext=text, hoverinfo="text", **colouring, **place)
    ink = np.where(scale.is_dark(values), "white", INK)
    overlay = {"hoverinfo": "skip", "showlegend": False}
    if panel.text is not None:
        y, x = np.indices(values.shape).reshape(2, -1)
        printed = [escape(text) for row in panel.printed() for text in row]
        font = {"color": ink.ravel()}
        figure.add_scatter(x=x, y=y, mode="text", text=printed, textfont=font, **overlay, **place)
    if panel.marks is not None:
        y, x = np.nonzero(np.asarray(panel.marks, dtype=bool))
        shift = 0 if panel.text is None else 0.35
        marker = {"color": ink[y, x], "size": 4}
        figure.add_scatter(
            x=x + shift, y=y - shift, mode="markers", marker=marker, **overlay, **place
        )
    for row, column in () if panel.outlined is None else np.argwhere(panel.outlined):
        ends = {"x0": column - 0.5, "x1": column + 0.5, "y0": row - 0.5, "y1": row + 0.5}
        figure.add_shape(type="rect", line={"color": OUTLINE, "width": 3}, **ends, **place)
    if np.isnan(values).any():
        figure.add_shape(
            type="rect", x0=-0.5, x1=width - 0.5, y0=-0.5, y1=height - 0.5,
            fillcolor=MISSING, opacity=1, line_width=0, layer="below", **place,
        )  # fmt: skip
    upright = {"tickangle": -90, "tickfont_size": 11} if panel.x.tokens else {}
    figure.update_xaxes(_axis(panel.x, width), range=[-0.5, width - 0.5], **upright, **place)
    figure.update_yaxes(_axis(panel.y, height), range=[height - 0.5, -0.5], **place)


def _passages(figure: go.Figure, place: dict, panel: Passages, scale: ColourScale) -> None:
    """Each token is a bar, in a font whose letters are all as wide."""
    words, notes, lines = flow(panel, LETTERS, len)
    values, texts = floats([word.value for word in words]), [escape(word.text) for word in words]
    colours = _colouring(scale, figure.get_subplot(**place))
    colours |= {"cmin": colours.pop("zmin"), "cmax": colours.pop("zmax")}
    edges = {"color": INK, "width": [2 * word.marked for word in words]}
    font = {
        "family": "monospace",
        "size": 11,
        "color": np.where(scale.is_dark(values), "white", INK),
    }
    figure.add_bar(
        base=[word.left for word in words], x=[word.width for word in words],
        y=[word.line for word in words], orientation="h", width=0.9, showlegend=False,
        marker={"color": np.nan_to_num(values, nan=panel.center), "line": edges, **colours},
        text=texts, textposition="inside", insidetextanchor="middle", textangle=0,
        constraintext="none", textfont=font, hoverinfo="text",
        hovertext=[f"{text}<br>{value:.4g}" for text, value in zip(texts, values, strict=True)],
        **place,
    )  # fmt: skip
    figure.update_xaxes(visible=False, range=[0, LETTERS], **place)
    ticks = {"tickvals": list(notes), "ticktext": list(map(escape, notes.values())), "ticks": ""}
    figure.update_yaxes(ticks, showline=False, range=[max(lines, 14) - 0.5, -0.5], **place)


def _diagram(figure: go.Figure, place: dict, panel: Diagram) -> None:
    placed = diagrams.Placed(panel)

    def line(colour: str, kind: str, weight: float) -> dict[str, Any]:
        thick = 0.6 + 5 * weight
        dashes = ",".join(f"{thick * part:.1f}px" for part in diagrams.DASHES.get(kind, ()))
        return {"color": colour, "width": thick, "dash": dashes or "solid"}

    traces = [
        {"x": [None], "y": [None], "name": name, "line": line(*style, 0.2), "showlegend": True}
        for name, style in diagrams.legend(panel).items()
    ]
    traces += [
        {
            "x": curve.x.round(4),
            "y": curve.y.round(3),
            "opacity": curve.opacity,
            "showlegend": False,
        }
        | {"line": line(diagrams.SIGNS[curve.sign], curve.link.kind, curve.weight)}
        | {"hovertext": escape(curve.link.hover), "hoverinfo": "text"}
        for curve in placed.curves()
    ]
    lines = [{"type": "scatter", "mode": "lines", **trace} for trace in traces]
    figure.add_traces(lines, rows=place["row"], cols=place["col"])
    # Bars would lie under the curves, so each box is a filled outline.
    across, up = np.array([[-1, 1, 1, -1, -1, np.nan], [-1, -1, 1, 1, -1, np.nan]]) / 2
    quiet = {"hoverinfo": "skip", "showlegend": False, **place}
    fills, names = (
        [diagrams.fill_of(panel, box) for box in panel.boxes],
        {v: k for k, v in diagrams.fills(panel).items()},
    )
    for fill in dict.fromkeys(fills):
        alike = np.array(fills) == fill
        figure.add_scatter(
            x=(placed.x[alike, None] + np.outer(placed.widths[alike], across)).ravel(),
            y=np.add.outer(placed.y[alike], diagrams.BOX_HEIGHT * up).ravel(),
            mode="lines", fill="toself", fillcolor=fill, line={"color": INK, "width": 1},
            **quiet | {"showlegend": fill in names, "name": escape(names.get(fill, ""))},
        )  # fmt: skip
    labels = [escape(box.label) for box in panel.boxes]
    figure.add_scatter(
        x=placed.x, y=placed.y, mode="text", text=labels, textfont_size=10 * placed.shrunk, **quiet
    )
    figure.update_xaxes(visible=False, range=[0, 1], **place)
    figure.update_yaxes(visible=False, range=[-0.5, placed.rows - 0.5], **place)


def _plot(figure: go.Figure, place: dict, panel: Plot, colours: dict[Series, str]) -> None:
    listed = {"", *(trace.legendgroup for trace in figure.data)}
    for series in sorted(panel.series, key=lambda series: not series.muted):
        new = escape(series.name) not in listed
        listed.add(escape(series.name))
        for trace in _traces(panel, series, colours[series], new):
            figure.add_trace(trace.update(legendgroup=escape(series.name)), **place)
    figure.update_xaxes(_axis(panel.x), **({"tickangle": -90} if panel.x.tokens else {}), **place)
    figure.update_yaxes(_axis(panel.y), **place)
    for reference in panel.references:
        add = figure.add_hline if reference.axis == "y" else figure.add_vline
        label = {"text": escape(reference.name), "textposition": "end", "font_size": 11}
        line = {"dash": "dash", "color": INK, "width": 1}
        add(reference.value, line=line, opacity=0.7, label=label, **place)


def _traces(panel: Plot, series: Series, colour: str, in_legend: bool) -> list[Any]:
    x, y = scales.points(series)
    ticks = dict(enumerate(scales.tick_texts(panel.x)))
    places = [f"{series.name}\n{panel.x.title} {ticks.get(v, f'{v:g}')}".strip() for v in x]
    common = {
        "name": escape(series.name),
        "showlegend": in_legend,
        "marker_color": colour,
        "hovertext": _hover(places, panel.y.title or "value", y, series),
        "hoverinfo": "text",
    }
    if isinstance(panel, Bars):
        width, offsets = scales.bar_places(panel)
        x = x + offsets[panel.series.index(series)]
        main = go.Bar(x=x, y=y, width=width, textposition="none", **common)
    else:
        mode = "lines+markers" if isinstance(panel, Lines) else "markers"
        main = go.Scatter(x=x, y=y, mode=mode, marker_size=5, **common)
    if series.low is None or series.high is None:
        return [main]
    low, high = floats(series.low), floats(series.high)
    quiet = {"hoverinfo": "skip", "showlegend": False, "mode": "lines"}
    if isinstance(panel, Lines) and len(y) > 1:
        known = np.isfinite(low + high)
        around = {"x": [*x[known], *x[known][::-1]], "y": [*low[known], *high[known][::-1]]}
        fill = {"fill": "toself", "fillcolor": colour, "opacity": 0.2, "line_width": 0}
        return [go.Scatter(**around, **fill, **quiet), main]
    # Drawn from end to end: a bootstrap interval need not hold its estimate.
    ends = np.column_stack([low, high, np.full(len(y), np.nan)]).ravel()
    line = {"color": INK if isinstance(panel, Bars) else colour, "width": 1.5}
    return [main, go.Scatter(x=np.repeat(x, 3), y=ends, line=line, **quiet)]
