"""What every result shares: a table, a manifest, saving and figures. Nothing here needs torch."""

from mechkit.figures.chart import Axis, Bars, Chart, Heatmap, Lines, Reference, Scatter, Series
from mechkit.results.direction import Direction
from mechkit.results.folder import check_destination
from mechkit.results.manifest import new_manifest
from mechkit.results.result import Result
from mechkit.results.text import csv_bytes, plain, text_table
from mechkit.runtime.files import replace_file

__all__ = [
    "Axis",
    "Bars",
    "Chart",
    "Direction",
    "Heatmap",
    "Lines",
    "Reference",
    "Result",
    "Scatter",
    "Series",
    "check_destination",
    "csv_bytes",
    "new_manifest",
    "plain",
    "replace_file",
    "text_table",
]
