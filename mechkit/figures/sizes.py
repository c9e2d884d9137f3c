"""How large a figure is, in points."""

import re
from dataclasses import dataclass

from mechkit.messages import MechkitError

Length = str | float

INCH = 72.0
POINTS = {"in": INCH, "cm": INCH / 2.54, "mm": INCH / 25.4, "pt": 1.0}
WIDTHS = {"column": "3.3in", "text": "5.5in", "page": "7in"}
SMALLEST, LARGEST = 1 * INCH, 40 * INCH


@dataclass(frozen=True)
class Size:
    """A side that is None follows from the content."""

    width: float | None = None
    height: float | None = None

    @classmethod
    def of(cls, width: Length | None, height: Length | None) -> "Size":
        """Read lengths such as "3.3in", "85mm" and "column". A bare number is in inches."""
        return cls(_points("width", WIDTHS.get(str(width), width)), _points("height", height))


def _points(side: str, length: Length | None) -> float | None:
    if length is None:
        return None
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+) *(in|cm|mm|pt)?", str(length).strip().lower())
    if not found:
        presets = f", or one of {', '.join(WIDTHS)}" if side == "width" else ""
        raise MechkitError(
            f'The {side} "{length}" is not a length. Try 3.3in, 8.5cm or 85mm{presets}.'
        )
    points = float(found[1]) * POINTS[found[2] or "in"]
    if not SMALLEST <= points <= LARGEST:
        raise MechkitError(
            f'The {side} "{length}" is {points / INCH:,.3g} inches. '
            f"Give one between {SMALLEST / INCH:g}in and {LARGEST / INCH:g}in."
        )
    return points
