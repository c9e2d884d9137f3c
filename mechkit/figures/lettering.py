"""Type for printed figures: which fonts, how wide a text is, and where its lines break."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.textpath import text_to_path

from mechkit.figures.chart import Chart, Heatmap
from mechkit.figures.text import visible_lines

# Sizes in points, on the page. A smaller figure gets fewer labels, never smaller ones.
TITLE, LABEL, SMALL = 8.5, 7.0, 6.0
LEADING = 1.25
BASE_FONT = "DejaVu Sans"  # ships with matplotlib, so figures look the same on every machine


def fonts_for(chart: Chart, tell: Callable[[str], None]) -> list[str]:
    """The base font, then installed fonts that have the characters it lacks."""
    missing = set(visible_lines("".join(_texts(chart)))) - {"\n"} - _characters(BASE_FONT)
    regular = (
        f for f in font_manager.fontManager.ttflist if (f.weight, f.style) == (400, "normal")
    )
    names = {font.name for font in regular if not font.name.startswith("Last Resort")}  # all boxes
    families = [BASE_FONT]
    preferred = sorted(
        names if missing else (), key=lambda n: (not is_truetype(n), "Sans" not in n, n)
    )
    for name in preferred:
        if found := missing & _characters(name):
            families.append(name)
            missing -= found
    if missing:
        listed = ", ".join(f"{c} (U+{ord(c):04X})" for c in sorted(missing)[:8])
        tell(
            f"No installed font has {listed}{', ...' if len(missing) > 8 else ''}, so the figure "
            "shows boxes for them. Export HTML, or install a Noto font for that script and "
            f"delete the font list in {matplotlib.get_cachedir()}."
        )
    return families


def is_truetype(family: str) -> bool:
    """Whether a font has TrueType outlines. One with PostScript outlines has `maxp` version 0.5."""
    return (_font(family).get_sfnt_table("maxp") or {}).get("version") == (1, 0)


def _font(family: str) -> Any:
    return font_manager.get_font(
        font_manager.findfont(font_manager.FontProperties(family=[family]))
    )


def _characters(family: str) -> set[str]:
    return set(map(chr, _font(family).get_charmap()))


def _texts(chart: Chart) -> Iterator[str]:
    yield from (chart.title, chart.caption)
    for panel in chart.panels:
        yield from (panel.title, panel.x.title, panel.y.title)
        for axis in (panel.x, panel.y):
            yield from map(str, () if axis.ticks is None else axis.ticks)
        if isinstance(panel, Heatmap):
            yield panel.label
            for passage in getattr(panel, "passages", ()):
                yield from (passage.note, *passage.tokens)
            yield from (text for row in panel.printed() for text in row)
        else:
            yield from (series.name for series in panel.series)
            yield from (reference.name for reference in panel.references)


def width_of(text: str, size: float) -> float:
    """The width in points of the longest line of `text`, in the figure's fonts."""
    families = tuple(matplotlib.rcParams["font.family"])
    return size * max(_ems(line, families) for line in text.split("\n"))


@lru_cache(maxsize=4096)
def _ems(line: str, families: tuple[str, ...]) -> float:
    font = font_manager.FontProperties(family=list(families), size=1)
    return text_to_path.get_text_width_height_descent(line, font, ismath=False)[0]


def height_of(text: str, size: float) -> float:
    """The height in points of `text`; nothing for no text."""
    return (text.count("\n") + 1) * size * LEADING if text else 0.0


def wrap(text: str, width: float, size: float) -> str:
    """`text` in lines no wider than `width`, broken between words where it can be."""
    measure = partial(width_of, size=size)
    space, lines = measure("a a") - measure("aa"), []
    for paragraph in visible_lines(text).split("\n"):
        line, used = "", 0.0
        for word in paragraph.split(" "):
            pieces = [word] if measure(word) <= width else list(word)
            for i, piece in enumerate(pieces):
                gap = " " if line and i == 0 else ""
                used += len(gap) * space + measure(piece)
                if line and used > width:
                    lines.append(line)
                    line, gap, used = "", "", measure(piece)
                line += gap + piece
        lines.append(line)
    return "\n".join(lines)
