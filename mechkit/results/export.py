"""One or several results as one file: a figure or a table."""

import base64
import dataclasses
import html
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import pandas as pd

from mechkit.figures.chart import Chart, Heatmap
from mechkit.figures.sizes import Size
from mechkit.figures.text import visible
from mechkit.messages import MechkitError, announce
from mechkit.results.text import csv_bytes
from mechkit.runtime.files import clear_partials, replace_file

FORMATS = ("pdf", "svg", "png", "html", "csv")
NOTEBOOK_DPI = 200


@dataclass(frozen=True)
class Wording:
    """Text that takes the place of the results' own. None keeps theirs."""

    title: str | None = None
    caption: str | None = None
    panel_titles: Sequence[str] | None = None


def write(results: Sequence[Any], file: Path, size: Size, wording: Wording) -> Path:
    """Export `results` in the format that `file` ends with."""
    suffix = file.suffix.lower().removeprefix(".")
    if suffix not in FORMATS:
        endings = ", ".join(f".{name}" for name in FORMATS)
        raise MechkitError(f"{file} does not say which format to write. End it with {endings}.")
    if len(results) > len(ascii_lowercase):
        raise MechkitError(f"{len(results)} results are too many for one figure. Give at most 26.")
    if strangers := [type(result).__name__ for result in results if not hasattr(result, "chart")]:
        raise MechkitError(
            f"Only results can stand beside one another, and a {strangers[0]} is not one. "
            "Open a saved result with mk.open first."
        )
    clear_partials(file)
    replace_file(file, render(results, suffix, size, wording))
    return file


def render(
    results: Sequence[Any], suffix: str, size: Size, wording: Wording, script: str | None = None
) -> bytes:
    """The content of an exported file."""
    if suffix == "csv":
        return csv_bytes(_stack([result.table for result in results]))
    if suffix == "html" and hasattr(results[0], "beside") and len(set(map(type, results))) == 1:
        results = [results[0].beside(*results[1:])]  # they share one page of their own
    chart = _reword(_join([result.chart() for result in results]), wording)
    if suffix == "html":
        # A result that is mostly text brings its own page.
        if len(results) == 1 and hasattr(results[0], "page") and (markup := results[0].page(chart)):
            return markup.encode()
        from mechkit.figures.page import page

        return page(chart, size, script).encode()
    from mechkit.figures.paper import print_chart

    return print_chart(chart, suffix, size)


def thumbnail(chart: Chart) -> str:
    """An HTML image of `chart`, sharp on a dense screen."""
    from mechkit.figures.paper import print_chart

    image = print_chart(chart, "png", Size(), dpi=NOTEBOOK_DPI, tell=lambda _: None)
    return (
        f'<img style="zoom:0.67;max-width:100%" alt="{html.escape(visible(chart.title))}" '
        f'src="data:image/png;base64,{base64.b64encode(image).decode()}">'
    )


def _stack(tables: list[pd.DataFrame]) -> pd.DataFrame:
    if len(tables) == 1:
        return tables[0]
    # As objects, so that a column of integers that one table lacks does not turn into floats.
    parts = dict(zip(ascii_lowercase, (table.astype(object) for table in tables), strict=False))
    return pd.concat(parts, names=["panel"]).reset_index(level=0, allow_duplicates=True)


def _join(charts: list[Chart]) -> Chart:
    """Letter the charts' panels, and say once what their captions have in common."""
    if len(charts) == 1:
        return charts[0]
    one_title = len({chart.title for chart in charts}) == 1
    sentences = [re.split(r"(?<=\.)\s+(?=[A-Z])", chart.caption) for chart in charts]
    common = [s for s in sentences[0] if all(s in others for others in sentences)]
    panels, captions = [], []
    for letter, chart, said in zip(ascii_lowercase, charts, sentences, strict=False):
        for panel in chart.panels:
            name = panel.title or ("" if one_title else chart.title)
            panels.append(dataclasses.replace(panel, title=f"({letter}) {name}".strip()))
        if particular := " ".join(s for s in said if s not in common):
            captions.append(f"({letter}) {particular}")
    measures = [{p.label for p in chart.panels if isinstance(p, Heatmap)} for chart in charts]
    if len({frozenset(labels) for labels in measures if labels}) > 1:
        listed = "; ".join(sorted(set().union(*measures)))
        announce(f"The maps measure different things ({listed}), so each kind has its own scale.")
    return Chart(panels, charts[0].title if one_title else "", " ".join([*captions, *common]))


def _reword(chart: Chart, wording: Wording) -> Chart:
    panels = chart.panels
    if (titles := wording.panel_titles) is not None:
        titles = [titles] if isinstance(titles, str) else titles
        if len(titles) != len(panels):
            raise MechkitError(
                f"The figure has {len(panels)} panels and {len(titles)} panel titles were given. "
                "Give one for each panel."
            )
        panels = [dataclasses.replace(p, title=t) for p, t in zip(panels, titles, strict=True)]
    return Chart(
        panels,
        chart.title if wording.title is None else wording.title,
        chart.caption if wording.caption is None else wording.caption,
    )


def chart_png(chart: Chart) -> bytes:
    """A chart that belongs to no result, as an image."""
    from mechkit.figures.paper import print_chart

    return print_chart(chart, "png", Size())
