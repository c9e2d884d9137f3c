"""A chart as a page that fits its window and needs no network."""

import base64
import html
from pathlib import Path

from plotly.io.json import to_json_plotly
from plotly.offline import get_plotlyjs

from mechkit.figures.chart import Chart
from mechkit.figures.interactive import captioned, columns_for, draw, text_width
from mechkit.figures.shell import whole_page
from mechkit.figures.sizes import INCH, Size
from mechkit.figures.text import visible_lines

PIXELS_PER_POINT = 96 / INCH

STYLE = """
body { font: 14px/1.5 system-ui, sans-serif; margin: 16px; color: #222; background: #fff }
h1 { font-size: 18px } figure { margin: 0 } figure > div { overflow-x: auto }
#chart { padding: 16px 0 } #chart > img { width: 100%; max-width: 860px }
 #chart .main-svg { overflow: visible }
h1, figcaption { max-width: 860px; white-space: pre-wrap; overflow-wrap: anywhere }"""
BODY = """<h1>{title}</h1><figure><div><div id="chart">{still}</div></div>
<figcaption>{caption}</figcaption></figure>
{plotly}
<script type="application/json" id="figures">{figures}</script>"""


def page(chart: Chart, size: Size, shared: str | None = None) -> str:
    """A page that holds plotly's script, or loads a `shared` one. A given `size` is fixed.

    One that shares it also holds a still picture, which shows if the page is copied alone.
    """
    bare = Chart(chart.panels)
    wide = draw(bare).to_plotly_json()
    figures = {
        "wide": wide,
        "narrow": draw(bare, columns=1) if columns_for(bare) > 1 and not size.width else None,
        "download": captioned(wide["layout"], chart),
        "width": size.width and round(size.width * PIXELS_PER_POINT),
        "height": size.height and round(size.height * PIXELS_PER_POINT),
        "textWidth": max(map(text_width, chart.panels)),
    }
    body = BODY.format(
        still=_still(bare) if shared else "",
        title=html.escape(visible_lines(chart.title)),
        caption=html.escape(visible_lines(chart.caption)),
        plotly=f'<script src="{shared}"></script>'
        if shared
        else f"<script>{get_plotlyjs()}</script>",
        figures=to_json_plotly(figures),  # it escapes "<", so no text can end the script
    )
    script = Path(__file__).with_suffix(".js").read_text(encoding="utf-8")
    return whole_page(chart.title, body, STYLE, script, sealed=False)


def _still(chart: Chart) -> str:
    from mechkit.figures.paper import print_chart

    image = base64.b64encode(print_chart(chart, "svg", Size(), tell=lambda _: None)).decode()
    return f'<img alt="The figure" src="data:image/svg+xml;base64,{image}">'
