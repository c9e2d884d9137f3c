"""A diagram as a page, on which a node or an edge can be chosen."""

from pathlib import Path
from typing import Any

import numpy as np

from mechkit.figures import diagrams
from mechkit.figures.chart import Chart, Diagram
from mechkit.figures.text import visible
from mechkit.figures.text_page import document

WIDTH, ROW = 860, 38  # pixels


def diagram_page(chart: Chart, rest: str) -> str:
    """The chart's first panel is the diagram. `rest` is markup for the others."""
    panel = chart.panels[0]
    assert isinstance(panel, Diagram)
    placed, edges = diagrams.Placed(panel), dict[Any, Any]()

    def down(y: np.ndarray) -> np.ndarray:
        return (placed.rows - 0.5 - y) * ROW

    for curve in placed.curves():
        link, points = curve.link, zip(curve.x * WIDTH, down(curve.y), strict=True)
        numbers = (link.value, link.low, link.high)
        edge = {
            "name": visible(link.name or f"{link.source}->{link.target}"),
            "numbers": [float(x) if np.isfinite(x) else None for x in numbers],
            **{"note": link.note, "sign": curve.sign, "weight": curve.weight, "path": ""},
            "kind": link.kind if link.kind in diagrams.DASHES else diagrams.OTHER_KINDS,
            "ends": [link.source],
        }
        own = edges.setdefault(edge["name"], edge)
        own["ends"].append(link.target)
        own["path"] += "M" + " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    boxes = [
        {"name": box.name, "label": visible(box.label), "group": visible(box.group)}
        | {"fill": diagrams.fill_of(panel, box), "x": x * WIDTH, "y": y, "width": across * WIDTH}
        for box, x, y, across in zip(
            panel.boxes, placed.x, down(placed.y), placed.widths, strict=True
        )
    ]
    data: dict[str, Any] = {
        "size": [WIDTH, placed.rows * ROW, diagrams.BOX_HEIGHT * ROW, 10.5 * placed.shrunk],
        **{"boxes": boxes, "edges": list(edges.values()), "signs": diagrams.SIGNS},
        **{"dashes": diagrams.DASHES, "legend": list(diagrams.legend(panel))},
    }
    return document(chart, Path(__file__), data, rest)
