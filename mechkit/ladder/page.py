"""report.html: one page that needs no network and runs no script."""

import base64
import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape

from mechkit.ladder.cards import cards
from mechkit.ladder.verdict import limits
from mechkit.results.text import cell_text, plain, shorten, visible, visible_lines

if TYPE_CHECKING:
    from mechkit.ladder.report import Report

ROWS_SHOWN = 1000
LONGEST_CELL = 400


def render_page(report: "Report") -> str:
    """The page. Whatever text the study or the model gave is escaped."""
    pages = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {"cells": _cells, "code": _code, "image": _image, "lines": visible_lines}
    ran = {rung.number for rung in report.rungs if rung.verdict != "not_run"}
    return pages.get_template("report.html.jinja").render(
        report=report,
        manifest=report.manifest,
        study=report.manifest["study"],
        rows=list(report.table.itertuples()),
        limits=limits(report.rungs),
        cards=[card for card in cards() if card.rung in ran],
        record=json.dumps(plain(report.manifest), indent=2, ensure_ascii=False),
        rows_shown=ROWS_SHOWN,
    )


def _cells(table: pd.DataFrame) -> list[tuple[Any, ...]]:
    return [tuple(map(_cell, row)) for row in table.astype(object).itertuples(index=False)]


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return shorten(visible(value), LONGEST_CELL) if isinstance(value, str) else cell_text(value)


def _code(text: str) -> Markup:
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def _image(svg: str) -> str:
    """As an image, an SVG can neither run a script nor clash with the ids of another."""
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
