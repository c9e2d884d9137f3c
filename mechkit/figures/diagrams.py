"""Where the boxes and curves of a `Diagram` go, for every renderer.

It is Sugiyama's layered layout with the rows given: a link takes a lane of its own in each row that
it passes, and boxes and lanes move toward what they are joined to. The libraries that do this with
given rows are under the GPL, and none fits a given width. x runs from 0 to 1, and y counts rows.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, pairwise
from typing import Any

import numpy as np
from scipy.optimize import isotonic_regression
from scipy.sparse import coo_array, eye_array

from mechkit.figures.chart import Box, Diagram, Link, Plot
from mechkit.figures.scales import INK, PALETTE

SIGNS = {"positive effect": PALETTE[0], "negative effect": PALETTE[1]}
DASHES = {"into q": (4, 1.5), "into k": (1, 1.5)}  # on and off, in line widths; the rest are solid
OTHER_KINDS = "into v, an MLP or the logits"
PORTS = {"into q": -0.3, "into v": 0.3}  # where a link enters its box, in box widths
BOX_HEIGHT = 0.46  # in rows
# In points: a box, a letter in it, the space beside it, the most between lanes, and a diagram.
BOX, LETTER, CLEAR, ROOMY, USUAL_WIDTH = 20.0, 3.9, 2.0, 5.0, 490.0
SWEEPS = 12
FILLS = ("#ffe08a", "#b5e3c7", "#d9c7f0", "#ffc9c2", "#b9e0f7", "#e3d3b5", "#dcef9f", "#f7c6e6")
SHADE = "#e8e8e8"


def legend(panel: Plot) -> dict[str, tuple[str, str]]:
    """The colour and the kind of each entry. Only a diagram has any."""
    if not isinstance(panel, Diagram) or not panel.links:
        return {}
    signs = {list(SIGNS)[link.value < 0] for link in panel.links}
    present = {link.kind for link in panel.links}
    kinds = {name: (INK, name) for name in DASHES if name in present}
    if kinds and present - DASHES.keys():
        kinds[OTHER_KINDS] = INK, ""
    return {name: (colour, "") for name, colour in SIGNS.items() if name in signs} | kinds


def fills(panel: Plot) -> dict[str, str]:
    """The colour of each group of boxes."""
    boxes = reversed(getattr(panel, "boxes", ()))
    return dict(zip(dict.fromkeys(box.group for box in boxes if box.group), cycle(FILLS)))


def fill_of(diagram: Diagram, box: Box) -> str:
    return fills(diagram).get(box.group, SHADE if box.shaded else "#ffffff")


@dataclass(frozen=True, eq=False)
class Curve:
    link: Link
    x: np.ndarray
    y: np.ndarray
    weight: float  # from 0 to 1

    @property
    def sign(self) -> str:
        return list(SIGNS)[self.link.value < 0]

    @property
    def opacity(self) -> float:
        return 0.25 + 0.7 * self.weight


@dataclass(frozen=True)
class Placed:
    """`width` is in points, at type of six points."""

    diagram: Diagram
    width: float = USUAL_WIDTH

    @cached_property
    def y(self) -> np.ndarray:
        """Of each box. Rows that have none are left out."""
        return np.unique([box.row for box in self.diagram.boxes], return_inverse=True)[1]

    @property
    def rows(self) -> int:
        return int(self.y.max(initial=0)) + 1

    @cached_property
    def shrunk(self) -> float:
        """The share of their size that boxes and their type keep, so that the fullest row fits."""
        fullest = np.bincount(self.y, self._wanted + 2 * CLEAR).max(initial=1)
        return min(1.0, 0.85 * self.width / fullest)

    @property
    def widths(self) -> np.ndarray:
        return self._wanted * self.shrunk / self.width

    @property
    def x(self) -> np.ndarray:
        return self._places[: len(self.y)]

    def curves(self) -> list[Curve]:
        """From the top of one box to the bottom of another, the lightest first.

        A curve turns only between rows, and runs straight up through each.
        """
        found, along = [], np.linspace(0, 1, 9)
        for link, weight in zip(self.diagram.links, self._weights, strict=True):
            way = self._ways[0][link.source, link.target]
            xs, rows = self._places[way], self.y[way[0]] + np.arange(len(way) - 1)
            xs[-1] += PORTS.get(link.kind, 0) * self.widths[way[-1]]
            x = xs[:-1, None] + np.diff(xs)[:, None] * along**2 * (3 - 2 * along)
            y = rows[:, None] + BOX_HEIGHT / 2 + (1 - BOX_HEIGHT) * along
            found.append(Curve(link, x.ravel(), y.ravel(), weight))
        return sorted(found, key=lambda curve: curve.weight)

    @cached_property
    def _wanted(self) -> np.ndarray:
        return np.array([max(BOX, 4 + LETTER * len(box.label)) for box in self.diagram.boxes])

    @cached_property
    def _ways(self) -> tuple[dict[tuple[str, str], list[int]], np.ndarray]:
        """What joins two boxes, as a box, its lanes and a box; and the row of each of all those."""
        numbers = {box.name: number for number, box in enumerate(self.diagram.boxes)}
        ways, rows = {}, self.y.tolist()
        for ends in dict.fromkeys((link.source, link.target) for link in self.diagram.links):
            source, target = map(numbers.__getitem__, ends)
            passed = range(rows[source] + 1, rows[target])
            ways[ends] = [source, *range(len(rows), len(rows) + len(passed)), target]
            rows += passed
        return ways, np.array(rows, dtype=int)

    @cached_property
    def _places(self) -> np.ndarray:
        (ways, rows), boxes = self._ways, len(self.y)
        steps, pulls = list[tuple[int, int]](), list[float]()
        for link, weight in zip(self.diagram.links, self._weights, strict=True):
            steps += pairwise(way := ways[link.source, link.target])
            pulls += [0.1 + weight] * (len(way) - 1)
        ends: Any = np.array(steps, dtype=int).reshape(-1, 2).T
        joined = coo_array((pulls, tuple(ends)), shape=(len(rows), len(rows)))
        joined = (joined + joined.T + 1e-6 * eye_array(len(rows))).tocsr()
        x, totals = np.random.default_rng(0).random(len(rows)), joined.sum(1)
        sizes = np.r_[
            self.widths + 2 * CLEAR * self.shrunk / self.width, np.zeros(len(rows) - boxes)
        ]
        members = [np.flatnonzero(rows == row) for row in range(self.rows)]
        for some in members:  # what a row has to spare is shared out, up to a limit
            spare = (1 - sizes[some].sum()) / max(1, len(some))
            sizes[some] += (
                min(spare, ROOMY / self.width)
                + (some < boxes) * max(0, spare - ROOMY / self.width) / 2
            )
        for some in (members + members[::-1]) * SWEEPS:
            wanted = joined[some] @ x / totals[some]
            order = some[np.argsort(wanted, kind="stable")]
            # The nearest places at which none overlaps the next, nor an end of the row.
            packed = sizes[order].cumsum() - sizes[order] / 2
            if len(some):
                slack = isotonic_regression(np.sort(wanted) - packed, weights=totals[order]).x
                x[order] = packed + slack.clip(0, max(0, 1 - sizes[some].sum()))
        return x

    @cached_property
    def _weights(self) -> np.ndarray:
        sizes = np.nan_to_num([abs(link.value) for link in self.diagram.links])
        return np.sqrt(sizes / (sizes.max(initial=0) or 1))
