"""Where the boxes and curves of a `Diagram` go, for both renderers.

Rows are given, so what is left of a layered layout is the order within them: each box moves toward
the boxes that it is joined to, as in Sugiyama's method. x runs from 0 to 1, and y counts rows.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mechkit.figures.chart import Diagram, Link, Plot
from mechkit.figures.scales import INK, PALETTE

SIGNS = {"positive effect": PALETTE[0], "negative effect": PALETTE[1]}
DASHES = {"into q": (4, 1.5), "into k": (1, 1.5)}  # on and off, in line widths; the rest are solid
PORTS = {"into q": -0.3, "into v": 0.3}  # where a link enters its box, in box widths
BOX_HEIGHT = 0.62  # in rows
SHADE = "#e8e8e8"


def legend(panel: Plot) -> dict[str, tuple[str, str]]:
    """The colour and the kind of each entry. Only a diagram has any."""
    if not isinstance(panel, Diagram) or not panel.links:
        return {}
    signs = {list(SIGNS)[link.value < 0] for link in panel.links}
    present = {link.kind for link in panel.links}
    kinds = {name: (INK, name) for name in DASHES if name in present}
    if kinds and present - DASHES.keys():
        kinds["into v, an MLP or the logits"] = INK, ""
    return {name: (colour, "") for name, colour in SIGNS.items() if name in signs} | kinds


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
    diagram: Diagram

    @cached_property
    def y(self) -> np.ndarray:
        """Of each box. Rows that have none are left out."""
        return np.unique([box.row for box in self.diagram.boxes], return_inverse=True)[1]

    @property
    def rows(self) -> int:
        return int(self.y.max(initial=0)) + 1

    @property
    def columns(self) -> int:
        return int(np.bincount(self.y).max(initial=1))

    @cached_property
    def x(self) -> np.ndarray:
        pull = np.eye(len(self.y)) * 1e-6
        for link, weight in zip(self.diagram.links, self._weights, strict=True):
            source, target = self._numbers[link.source], self._numbers[link.target]
            pull[[source, target], [target, source]] += weight
        x = np.linspace(0, 1, len(self.y))
        for _ in range(8):
            for row in range(self.rows):
                in_row = np.flatnonzero(self.y == row)
                order = in_row[np.argsort(pull[in_row] @ x / pull[in_row].sum(1), kind="stable")]
                x[order] = (np.arange(len(in_row)) + 0.5) / len(in_row)
        # Boxes that are alone in their rows would stand in one line, and hide their links.
        alone = np.flatnonzero(np.bincount(self.y)[self.y] == 1)[1:-1]
        x[alone] += np.resize([-0.14, 0.14, -0.28, 0.28, -0.07, 0.21, -0.21, 0.07], len(alone))
        return x

    def curves(self, box_width: float) -> list[Curve]:
        """From the top of one box to the bottom of another, the lightest first."""
        found, along = [], np.linspace(0, 1, 25)
        for link, weight in zip(self.diagram.links, self._weights, strict=True):
            source, target = self._numbers[link.source], self._numbers[link.target]
            left, right = self.x[source], self.x[target] + PORTS.get(link.kind, 0) * box_width
            low, high = self.y[source] + BOX_HEIGHT / 2, self.y[target] - BOX_HEIGHT / 2
            x = left + (right - left) * (along + along**2 * (3 - 2 * along)) / 2
            if high - low > 1.5 and abs(right - left) < box_width:  # it would run through boxes
                x += box_width * np.sin(np.pi * along) * (1 if left < 0.5 else -1)
            found.append(Curve(link, x, low + (high - low) * along, weight))
        return sorted(found, key=lambda curve: curve.weight)

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {box.name: number for number, box in enumerate(self.diagram.boxes)}

    @cached_property
    def _weights(self) -> np.ndarray:
        sizes = np.nan_to_num([abs(link.value) for link in self.diagram.links])
        return np.sqrt(sizes / (sizes.max(initial=0) or 1))
