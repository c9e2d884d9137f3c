"""report.html: one page that needs no network, for a reader who has never used mechkit."""

import base64
import json
import re
from pathlib import Path
from typing import Any

import pandas as pd
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape

from mechkit.figures.shell import whole_page
from mechkit.figures.text import shorten, visible, visible_lines
from mechkit.ladder.report.cards import cards
from mechkit.ladder.report.claims import limits, sentences
from mechkit.ladder.rungs import wording
from mechkit.ladder.rungs.subject import Subject
from mechkit.results.text import cell_text, plain

PARTS = Path(__file__).parent / "page_parts"
ROWS_SHOWN = 2000
LONGEST_CELL = 400
LONGEST_EXAMPLE = 130
REPLIES = {
    "supported": "Yes",
    "not_supported": "Not shown",
    "not_testable": "Cannot tell",
    "not_run": "Not run",
}
# Columns whose cells are mechkit's own names. Any other text is the user's, and stays as it is.
NAMED = {
    "metric": wording.name,
    "verdict": wording.name,
    "by": wording.name,
    "name": wording.places,
}


def render_page(report: Any) -> str:
    """The page of a `Report`. Whatever text the study or the model gave is escaped."""
    pages = Environment(
        loader=FileSystemLoader(PARTS),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {"cells": _cells, "code": _code, "image": _image, "lines": visible_lines}
    pages.filters |= {"worded": _worded, "brief": lambda text: shorten(text, LONGEST_EXAMPLE)}
    pages.filters["named"] = wording.name
    ran = {rung.number for rung in report.rungs if rung.status != "not_run"}
    subject = Subject(**report.manifest.get("subject", {}))
    questions = [words.question for words in sentences(subject, "")]
    if len(axes := report.rungs[3].tables.get("Axes", ())):
        questions[3] = f"Does that hold on {wording.listed(axes['axis'])}?"
    body = pages.get_template("report.html.jinja").render(
        report=report,
        manifest=report.manifest,
        study=report.manifest["study"],
        subject=subject,
        questions=questions,
        replies=REPLIES,
        exploratory=list(report.table["exploratory"]),
        example=report.items.iloc[0],
        limits=limits(report.rungs, subject),
        cards=[card for card in cards() if card.rung in ran and card.suits(subject)],
        record=json.dumps(plain(report.manifest), indent=2, ensure_ascii=False),
        rows_shown=ROWS_SHOWN,
    )
    style, script = ((PARTS / f"report.{end}").read_text(encoding="utf-8") for end in ("css", "js"))
    title = report.manifest["study"]["title"] or "Evidence ladder"
    return whole_page(
        f"{title} \N{MIDDLE DOT} {report.manifest['model']['name']}", body, style, script
    )


def _worded(table: pd.DataFrame) -> pd.DataFrame:
    cells = {column: table[column].map(say) for column, say in NAMED.items() if column in table}
    return table.assign(**cells).rename(columns=lambda column: wording.name(str(column)))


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
