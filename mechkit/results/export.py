"""One or several results as one file: a figure or a table."""

import base64
import html
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import pandas as pd

from mechkit.figures.chart import Chart, Diagram
from mechkit.figures.look import LookOptions, compose
from mechkit.figures.overlay import Charted
from mechkit.figures.sizes import Size
from mechkit.figures.text import visible
from mechkit.messages import MechkitError
from mechkit.results.text import csv_bytes
from mechkit.runtime.files import clear_partials, replace_file

FORMATS = ("pdf", "svg", "png", "html", "csv")
NOTEBOOK_DPI = 200


def write(results: Sequence[Any], file: Path, size: Size, look: LookOptions) -> Path:
    """Export `results` in the format that `file` ends with."""
    suffix = file.suffix.lower().removeprefix(".")
    if suffix not in FORMATS:
        endings = ", ".join(f".{name}" for name in FORMATS)
        raise MechkitError(f"{file} does not say which format to write. End it with {endings}.")
    if len(results) > len(ascii_lowercase):
        raise MechkitError(f"{len(results)} results are too many for one figure. Give at most 26.")
    _check_results(results)
    clear_partials(file)
    replace_file(file, render(results, suffix, size, look))
    return file


def render(
    results: Sequence[Any], suffix: str, size: Size, look: LookOptions, script: str | None = None
) -> bytes:
    """The content of an exported file."""
    if suffix == "csv":
        return csv_bytes(_stack([result.table for result in results]))
    # A result's own page draws what it likes, so a figure that the user has shaped gets none.
    shaped = {k for k, v in look.items() if v is not None and v is not True} - {"title", "caption"}
    if (
        suffix == "html"
        and not shaped
        and hasattr(results[0], "beside")
        and len(set(map(type, results))) == 1
    ):
        results = [results[0].beside(*results[1:])]  # they share one page of their own
    chart = chart_of(results, look)
    if suffix == "html":
        if look.get("title") is None:
            chart = replace(chart, title=_heading(results, chart))
        # A result that is mostly text brings its own page.
        alone = results[0] if len(results) == 1 else None
        if not shaped and hasattr(alone, "page") and (markup := results[0].page(chart)):
            return markup.encode()
        if alone and isinstance(chart.panels[0], Diagram):
            from mechkit.figures.diagram_page import diagram_page

            rest = Chart(chart.panels[1:])
            return diagram_page(chart, thumbnail(rest) if chart.panels[1:] else "").encode()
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


def chart_of(results: Sequence[Any], look: LookOptions) -> Chart:
    """The one chart of some results."""
    _check_results(results)
    models = [_found(result.manifest, "model") or {} for result in results]
    sources = (
        Charted(result.chart(), model.get("name", ""), model.get("layers"), type(result).__name__)
        for result, model in zip(results, models, strict=True)
    )
    return compose(list(sources), look)


def _check_results(results: Sequence[Any]) -> None:
    if strangers := [type(result).__name__ for result in results if not hasattr(result, "chart")]:
        raise MechkitError(
            f"Only results can stand beside one another, and a {strangers[0]} is not one. "
            "Open a saved result with mk.open first."
        )


def _heading(results: Sequence[Any], chart: Chart) -> str:
    """A page's title: what is shown, of which model, on which task."""
    results = [one for result in results for one in (result, *getattr(result, "others", ()))]
    kinds = dict.fromkeys(getattr(r, "kind", "result").replace("_", " ") for r in results)
    what = chart.title or " and ".join(kinds).capitalize()
    models = dict.fromkeys((_found(r.manifest, "model") or {}).get("name") for r in results)
    tasks = dict.fromkeys(_found(result.manifest, "task_name") for result in results)
    model, task = (", ".join(n for n in names if n and n not in what) for names in (models, tasks))
    return what + f" \N{MIDDLE DOT} {model}" * bool(model) + f" \N{MIDDLE DOT} {task}" * bool(task)


def _found(manifest: Any, key: str) -> Any:
    """An entry of a manifest or, where it has none, of those of the activations that it used."""
    if not isinstance(manifest, dict):
        return _found(manifest[0], key) if isinstance(manifest, list) and manifest else None
    if isinstance(own := manifest.get(key), dict if key == "model" else str):
        return own
    return _found(manifest.get("activations") or manifest.get("capture"), key)
