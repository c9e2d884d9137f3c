"""Pages and notebook outputs that are mostly text, and so need no plotting library.

Colour is a translucent tint under the page's own ink, which reads in a light theme and a dark one.
"""

import json
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from mechkit.figures.chart import Bars, Chart, Passage, Passages
from mechkit.figures.scales import ColourScale, colour_scales, points
from mechkit.figures.shell import whole_page
from mechkit.figures.text import visible, visible_lines

HERE = Path(__file__).parent
HIGH, LOW = "40,140,230", "235,110,20"  # as in the figures: blue above the centre, orange below
STRONGEST = 0.65
BODY = """<h1>{title}</h1><main>{body}</main><p class="caption">{caption}</p>
<script type="application/json" id="data">{data}</script>"""


def document(chart: Chart, app: Path | None = None, data: Any = None, after: str = "") -> str:
    """A page of passages, histograms and the markup `after`; or of `data`, drawn by an `app`."""
    stems = [HERE / "text_page", *([app] if app else [])]
    style, script = (
        "\n".join(stem.with_suffix(end).read_text(encoding="utf-8") for stem in stems)
        for end in (".css", ".js")
    )
    body = BODY.format(
        title=escape(visible_lines(chart.title)),
        caption=escape(visible_lines(chart.caption)),
        body=after if app else _panels(chart) + after,
        data=json.dumps(data).replace("<", "\\u003c"),
    )
    return whole_page(chart.title, body, style, script)


def fragment(chart: Chart) -> str:
    """The same for a notebook, with no script."""
    # The classes keep Jupyter from reading the text between two dollar signs as mathematics.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><b>{escape(visible(chart.title))}</b>'
        f'{_panels(chart)}<p style="opacity:.75">{escape(visible(chart.caption))}</p></div>'
    )


def framed(page: str, title: str) -> str:
    """A page inside a notebook, where it keeps its own keys and styles."""
    style = "width:100%;height:900px;border:0"
    return f'<iframe title="{escape(title)}" style="{style}" srcdoc="{escape(page)}"></iframe>'


def tint(share: float) -> str:
    """The colour of a value that is `share` of the way to an end of its scale, from -1 to 1."""
    return f"rgba({HIGH if share > 0 else LOW},{STRONGEST * min(abs(share), 1):.2f})"


def _panels(chart: Chart) -> str:
    scales, parts = colour_scales(chart.panels), []
    for panel in chart.panels:
        if isinstance(panel, Bars):
            parts.append(_histogram(panel))
        elif isinstance(panel, Passages):
            name, *more = escape(visible_lines(panel.title)).split("\n")
            style = "margin:1.2em 0 .3em;white-space:pre-wrap;overflow-wrap:anywhere"
            title = f'<p style="{style}">{"<br>".join([f"<b>{name}</b>", *more])}</p>'
            lines = "".join(_passage(passage, scales[panel]) for passage in panel.passages)
            parts.append(title * bool(panel.title) + _legend(scales[panel]) + lines)
    return "".join(parts)


def _share(values: Any, scale: ColourScale) -> np.ndarray:
    share = scale.shares(np.clip(values, scale.low, scale.high))
    return np.nan_to_num(2 * share - 1 if scale.kind == "diverging" else share.clip(0))


def _legend(scale: ColourScale) -> str:
    steps = "".join(
        f'<span style="background-color:{tint(share)}">&emsp;</span>'
        for share in _share(np.linspace(scale.low, scale.high, 9), scale)
    )
    bar = f"{scale.low:.3g} {steps} {scale.high:.3g}"
    return f'<p style="margin:.3em 0">{bar} <i>{escape(scale.label)}</i></p>'


def _passage(passage: Passage, scale: ColourScale) -> str:
    spans, values = [], np.asarray(passage.values, dtype=float)
    for index, (token, share) in enumerate(zip(passage.tokens, _share(values, scale), strict=True)):
        style = f"background-color:{tint(share)}"
        style += ";font-weight:700;text-decoration:underline" if index == passage.marked else ""
        said = [] if np.isnan(values[index]) else [f"{values[index]:.4g}"]
        said += [escape(visible(passage.hover[index]))] if passage.hover else []
        value = ". ".join(said) or "no value"
        breaks = "\n" if passage.marked is None and token.endswith("\n") else ""
        text = escape(visible(token)) or "&#8202;"
        spans.append(f'<span title="{value}" style="{style}">{text}</span>{breaks}')
    note = f'<span style="flex:none;width:6.5em;opacity:.75">{escape(visible(passage.note))}</span>'
    return (
        f'<div style="display:flex;margin:.25em 0;line-height:1.6">{note * bool(passage.note)}'
        '<div class="passage" dir="auto" style="white-space:pre-wrap;overflow-wrap:anywhere">'
        f"{''.join(spans)}</div></div>"
    )


def _histogram(panel: Bars) -> str:
    x, counts = points(panel.series[0])
    heights = np.log1p(counts) / np.log1p(counts.max())
    bars = "".join(
        f'<span title="{count:,.0f} near {at:.3g}" style="flex:1;height:{100 * height:.0f}%;'
        f'background-color:rgb({HIGH})"></span>'
        for at, count, height in zip(x, counts, heights, strict=True)
    )
    middle = f"{escape(panel.x.title)} of all {counts.sum():,.0f} tokens; counts on a log scale"
    return (
        f'<div style="max-width:30em;margin-top:.6em"><div role="img" aria-label="Histogram" '
        f'style="display:flex;align-items:flex-end;gap:1px;height:4em">{bars}</div>'
        '<div style="display:flex;justify-content:space-between;gap:1em;font-size:85%">'
        f"<span>{x[0]:.3g}</span><i>{middle}</i><span>{x[-1]:.3g}</span></div></div>"
    )
