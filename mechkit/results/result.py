"""The base of every result."""

import html
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias, Unpack

import numpy as np
import pandas as pd

from mechkit.figures.chart import Chart
from mechkit.figures.look import LookOptions
from mechkit.figures.sizes import Length, Size
from mechkit.figures.text import visible_lines
from mechkit.messages import counted
from mechkit.results import export
from mechkit.results.folder import FILES, check_destination, write_folder
from mechkit.results.paths import relative_to
from mechkit.results.scripts import shared_script
from mechkit.results.signatures import showing_keywords
from mechkit.results.text import html_table, plain, saved_fields
from mechkit.stats import Judged, Verdict

if TYPE_CHECKING:
    import matplotlib.figure
    from plotly.graph_objects import Figure

    Beside: TypeAlias = "Result | Sequence[Result]"


class Paired(NamedTuple):
    """What `mk.compare` needs of a result. A quantity is its `values` summed, over `scale`'s."""

    items: pd.DataFrame  # the user's own columns, by which two results' rows are matched
    groups: np.ndarray
    labels: pd.DataFrame  # a row for each quantity
    values: np.ndarray  # [item, quantity]; NaN where an item has none
    scale: np.ndarray  # [item]: ones for a mean, and the gap for a share
    unit: str = ""
    of_all_items: tuple[int, ...] = ()  # quantities whose values hold only with no item left out


@dataclass(frozen=True, kw_only=True, eq=False)
class Result:
    """A tidy table of numbers, and the record of how they were made.

    A subclass is a frozen dataclass that names its `kind` and defines `chart` and `_summary`. Its
    fields are saved for it: tables, arrays, plain values, and dataclasses, tuples, lists and
    dicts of those. A field whose name starts with `_` is live state: it needs a default, and is
    not saved. A field added after a release needs a default too, so that older files still open.
    """

    kind: ClassVar[str]
    headline: ClassVar[tuple[str, ...]] = ()  # properties that scripts want in `to_json`
    table: pd.DataFrame
    manifest: dict[str, Any] = field(default_factory=dict)
    notices: tuple[str, ...] = ()  # what was said while it was made

    def chart(self) -> Chart:
        """The figure, as plain data."""
        raise NotImplementedError

    def summary(self) -> str:
        """A few lines for a terminal, with the caveats last."""
        return "\n".join([self._summary(), *(f"Caveat: {caveat}" for caveat in self.caveats)])

    def _summary(self) -> str:
        raise NotImplementedError

    @property
    def warnings(self) -> list[str]:
        """What its own numbers warn of, though that decides no check."""
        return []

    @property
    def caveats(self) -> list[str]:
        """All that a reader should know: each notice given while it was made, and its warnings."""
        return list(dict.fromkeys([*self.notices, *self.warnings]))

    @showing_keywords
    def plot(self, *, beside: "Beside" = (), **look: Unpack[LookOptions]) -> "Figure":
        """The figure, in plotly. It takes the options of `figure`."""
        from mechkit.figures.interactive import draw

        return draw(export.chart_of(self._with(beside), look))

    @showing_keywords
    def figure(
        self,
        *,
        ax: Any = None,
        beside: "Beside" = (),
        width: Length | None = None,
        height: Length | None = None,
        **look: Unpack[LookOptions],
    ) -> "matplotlib.figure.Figure":
        """The figure, in matplotlib, as `export` would print it.

        Args:
            ax: Axes of your own, into which one panel is drawn.
            beside: Other results, as further panels on one scale.
            width: Such as "3.3in" or "85mm"; or "column", "text" or "page".
            height: By default, what the content needs.
            title: In place of the result's own; "" for none.
            caption: Likewise.
            panels: Which of each result's panels to draw, counted from 0.
            panel_titles: One for each panel that is drawn.
            color_range: The ends of every map's colour bar, such as (-1, 1).
            x_label: Of every panel.
            y_label: Of every panel.
            x_limits: Of every plot, such as (0, 11).
            y_limits: Of every plot.
            dots: Whether significant cells get a dot.
            overlay: "layer" or "depth": like curves share one set of axes, by layer or by its
                share of each model's depth.
            labels: For an overlay, a name for each result. By default, its model's.
            groups: Names for a diagram's heads, as {"name movers": "9.6,9.9,10.0"}.
            edges: How many of a diagram's largest edges to draw.
        """
        from mechkit.figures import paper

        chart = export.chart_of(self._with(beside), look)
        if ax is None:
            return paper.figure_of(chart, Size.of(width, height))
        return paper.draw_into(ax, chart)

    def _with(self, beside: "Beside") -> list["Result"]:
        return [self, *(beside if isinstance(beside, Sequence) else [beside])]

    def save(self, folder: str | Path) -> Path:
        """Write the result where `mk.open` can read it, in place of any result already there.

        Notes:
            A folder that has a file of these names and holds no result is refused. All files are
            written to `.saving/` and then moved. A kill during the moves leaves a whole
            `result.h5`, old or new, and never a file of another result; saving again restores the
            rest. While one process saves, another is refused. When another result replaces a
            report, its `report.html` and `verdicts.json` go, and its steps stay.
        """
        folder = Path(folder).expanduser()
        check_destination(folder, self.kind)
        shared, paths = relative_to(folder, self)
        write_folder(folder, shared, shared._views(shared_script(folder)), paths)
        return folder

    def _upgraded(self, stored_format: int) -> "Result":
        """What a result that was just read from a file of that format is in today's terms."""
        return self

    def _views(self, script: str | None) -> dict[str, bytes]:
        """The files beside result.h5. A kind that adds some names them in `FURTHER_VIEWS`."""
        manifest = plain({**self.manifest, "saved": {"kind": self.kind, "files": FILES}})
        return {
            "manifest.json": f"{json.dumps(manifest, indent=2)}\n".encode(),
            "table.csv": export.render([self], "csv", Size(), {}),
            "figure.html": export.render([self], "html", Size(), {}, script),
        }

    @showing_keywords
    def export(
        self,
        file: str | Path,
        *,
        beside: "Beside" = (),
        width: Length | None = None,
        height: Length | None = None,
        **look: Unpack[LookOptions],
    ) -> Path:
        """Write the figure as .pdf, .svg, .png or .html, or the table as .csv.

        It takes the options of `figure`.

        Notes:
            Each side is from 1in to 40in. By default the width is what the labels need, from 3.3in
            to 7in. Text inside cells shrinks to 5 points, and is then left out. A wide map is
            folded into strips, and one of over 100,000 cells is drawn as an image. A CSV of several
            results has a column `panel`. With any option but `title` and `caption`, a result that
            has a page of its own gives its plain figure. The same result gives the same PDF or SVG
            byte for byte, whatever your matplotlib settings.

            The font is DejaVu Sans, and other scripts come from any installed font. One with
            PostScript outlines, such as Noto Sans CJK, makes a PDF use Type 3 fonts, which some
            publishers refuse: install a TrueType font, or convert the SVG.
        """
        return export.write(
            self._with(beside), Path(file).expanduser(), Size.of(width, height), look
        )

    def to_json(self) -> str:
        """The kind, any verdict, the caveats, the headline, and every field but arrays."""
        fields = {k: v for k, v in saved_fields(self).items() if not isinstance(v, np.ndarray)}
        headline = {name: getattr(self, name) for name in self.headline}
        if isinstance(self, Judged):
            headline |= verdict_fields(self.verdict)
        return json.dumps(plain({"kind": self.kind, **headline, "caveats": self.caveats, **fields}))

    def __init_subclass__(cls) -> None:
        # The dataclass decorator would otherwise give each subclass a repr of all its arrays.
        cls.__repr__ = cls.__repr__  # type: ignore[method-assign]

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        """A still picture: plotly would put megabytes of script in the notebook for each result."""
        summary = html.escape(visible_lines(self.summary()))
        # The classes keep Jupyter from reading the text between two dollar signs as mathematics.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><pre>{summary}</pre>'
            f"{export.thumbnail(self.chart())}<details><summary>Table, "
            f"{counted(len(self.table), 'row')}"
            f"</summary>{html_table(self.table)}</details></div>"
        )


def verdict_fields(verdict: Verdict) -> dict[str, Any]:
    """A verdict as scripts read it."""
    parts = {name: getattr(verdict, name) for name in ("status", "borderline", "reason", "checks")}
    return {"supported": verdict.supported, "verdict": parts}
