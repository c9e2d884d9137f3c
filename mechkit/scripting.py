"""For a study that is a script of your own: its errors, tables and figures, as mechkit's are."""

import json
from pathlib import Path

import pandas as pd

from mechkit.figures.chart import Axis, Bars, Chart, Heatmap, Lines, Scatter, Series
from mechkit.figures.sizes import Length, Size
from mechkit.messages import as_command, choose, notice
from mechkit.results import check_destination, csv_bytes, plain, replace_file, text_table

__all__ = [
    "Axis",
    "Bars",
    "Chart",
    "Heatmap",
    "Lines",
    "Scatter",
    "Series",
    "as_command",
    "check_destination",
    "choose",
    "export_chart",
    "notice",
    "text_table",
    "write_table",
]


def write_table(table: pd.DataFrame, file: str | Path) -> Path:
    """Write a table all at once, or leave the file as it was.

    Args:
        table: Any DataFrame. Its index is left out.
        file: Ends in .csv, in which no text can run as a spreadsheet's formula; or in .jsonl,
            which keeps every text and list exactly.

    Example:
        >>> table = mk.read_table([{"response": "=1+1"}])
        >>> mk.scripting.write_table(table, "replies.csv").read_text().split()
        ['response', "'=1+1"]
    """
    file = Path(file).expanduser()
    if choose(file.suffix.lower(), (".csv", ".jsonl"), "format of table") == ".csv":
        replace_file(file, csv_bytes(table))
    else:
        lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in plain(table))
        replace_file(file, lines.encode(errors="backslashreplace"))
    return file


def export_chart(chart: Chart, file: str | Path, *, width: Length | None = None) -> Path:
    """Draw a chart of your own as a result's figure is drawn.

    Args:
        chart: Its panels, title and caption.
        file: Ends in .pdf, .svg or .png.
        width: Such as "3.3in"; or "column", "text" or "page".

    Example:
        >>> from mechkit.scripting import Bars, Chart, Series
        >>> chart = Chart([Bars([Series(y=[0.2, 0.7])])], "Accuracy")
        >>> mk.scripting.export_chart(chart, "accuracy.pdf").read_bytes()[:4]
        b'%PDF'
    """
    from mechkit.figures.paper import print_chart

    file = Path(file).expanduser()
    suffix = choose(file.suffix.lower(), (".pdf", ".svg", ".png"), "format of figure")
    replace_file(file, print_chart(chart, suffix[1:], Size.of(width, None)))
    return file
