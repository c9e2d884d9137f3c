"""`pmap.explore()`: a patch map that answers clicks. The page only draws what Python sends it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import anywidget
import traitlets

from mechkit.hooks.sites import HEAD_SITES
from mechkit.interchange.effects import RAW, as_shown
from mechkit.interchange.setup import ABLATIONS
from mechkit.messages import MechkitError
from mechkit.metrics.built_in import METRICS
from mechkit.patching.cell_effects import CellEffects
from mechkit.patching.patch_cells import Patch
from mechkit.patching.widget import heads, views
from mechkit.patching.widget.editor import Editor

_PAGE = Path(__file__).parent / "page"


class Explorer(anywidget.AnyWidget):
    """`selection` holds the chosen cells, `patch` their joint patch, and `map` the map on show."""

    # A widget's script is one module, so its parts are joined.
    _esm = "\n".join(
        (_PAGE / f"{name}.js").read_text(encoding="utf-8")
        for name in ("elements", "map", "detail", "editor", "explorer")
    )
    _css = _PAGE / "explorer.css"

    selection: Any = traitlets.List().tag(sync=True)
    _view = traitlets.Dict().tag(sync=True)
    _detail = traitlets.Dict().tag(sync=True)
    _head = traitlets.Dict().tag(sync=True)
    _status = traitlets.Dict().tag(sync=True)
    _rows: Any = traitlets.List().tag(sync=True)
    _typed: Any = traitlets.List().tag(sync=True)  # the editor as it was when last it made a map

    def __init__(self, patch_map: CellEffects) -> None:
        super().__init__()
        self.patch: Patch | None = None
        self._made: dict[tuple[str, ...], CellEffects] = {}
        self._versions, self._turns = count(), count()
        self._editor = Editor(patch_map._live) if patch_map._patcher else None
        self._column = views.settings(patch_map)["corruption"]
        self._rows = self._editor.rows() if self._editor else []
        self._show(patch_map)
        self.on_msg(self._command)

    def __repr__(self) -> str:
        return self.map.summary()

    @traitlets.validate("selection")
    def _as_tuples(self, proposal: Any) -> list[tuple[int | str, ...]]:
        return [tuple(cell) for cell in proposal["value"]]

    @traitlets.observe("selection")
    def _select(self, _: Any) -> None:
        self.patch, shown = None, {}
        with self._reporting("Patching"):
            if self.map._patcher is None and len(self.selection) == 1:
                shown = views.stored_cell(self.map, self.selection[0])
            elif self.selection:
                self.patch = self.map.patch(self.selection)
                shown = views.live_patch(self.map, self.selection, self.patch)
        with self.hold_sync():
            self._detail, self._head = shown, {}

    def _command(self, _: Any, message: dict[str, Any], __: Any) -> None:
        """Answer one of the page's controls. One that was used on an earlier map is ignored."""
        stale = message.pop("version", self._view["version"]) != self._view["version"]
        if "cells" in message or "pair" in message:
            with self._reporting("Patching"):
                if not stale:
                    self._point(message)
        elif "file" in message:
            with self._reporting("Exporting") as done:
                done["text"] = f"Saved {self._export(message['file'])}"
        else:
            with self._reporting("Making the map", blocking=True) as done:
                if "rows" in message:
                    typed = message.get("typed", [])
                    with _numbered([n for n, line in enumerate(typed, 1) if line["ticked"]]):
                        done["text"] = self._edit(message["rows"], message.get("rest", True))
                    self._typed = typed
                else:
                    self._switch({**views.settings(self.map), **message})

    def _point(self, message: dict[str, Any]) -> None:
        """Patch the cells; and then, of a single head, show what it does on one pair."""
        if "cells" in message:
            self.selection = message["cells"]
            if self._status["kind"] == "error":
                raise MechkitError(self._status["text"])
        if self.patch and len(self.selection) == 1:
            self._head = heads.explained(self.map, self.selection[0], message.get("pair", 0))

    def _export(self, name: str) -> Path:
        """The map with its selection, under a name that no file has."""
        if not (file := Path(name).expanduser()).name:
            raise MechkitError("Name a file, such as patch_map.pdf.")
        others = (file.with_stem(f"{file.stem}-{number}") for number in count(2))
        file = next(other for other in others if not other.exists()) if file.exists() else file
        shown = self.map
        if self._detail:
            chosen = [shown.grid.index(cell) for cell in self.selection]
            alone = as_shown(shown.table)["effect"][chosen[0]]
            table = shown.table.assign(selected=shown.table.index.isin(chosen))
            name = f"{RAW}joint_effect" if shown.raw_because else "joint_effect"
            table[name] = table["selected"].map(
                {True: self.patch._shown[0] if self.patch else alone}
            )
            shown = replace(shown, table=table)
        return shown.export(file)

    def _switch(self, wanted: dict[str, str]) -> None:
        now = views.settings(self.map)
        if (wanted["site"] in HEAD_SITES) != (now["site"] in HEAD_SITES):
            wanted["by"] = "head" if wanted["site"] in HEAD_SITES else "position"
        if wanted["corruption"] in ABLATIONS:
            wanted["mode"] = "noise"
        if {**wanted, "metric": now["metric"]} == now and wanted["metric"] in self.map.metrics:
            self._show(self.map.with_metric(wanted["metric"]))
        elif known := self._still_true(wanted):
            self._show(known)
        else:
            self._show(self._remade(wanted))

    def _edit(self, rows: list[dict[str, Any]], rest: bool) -> str:
        assert self._editor
        table, spans = self._editor.table_of(rows, rest)
        settings, more = (
            views.settings(self.map),
            {"pairs": self.map._live.pairs.task.changed(table), "spans": spans},
        )
        if lost := bool(self._editor.spans) and not spans:
            settings["by"] = settings["by"].replace("span", "position")
            more |= {"align": "end"} | ({"at": None} if self.map.manifest["at"] else {})
        if settings["corruption"].startswith(views.COLUMN):
            settings["corruption"] = self._column  # the columns on the page are the first map's
        edited = self._remade(settings, **more)
        self._made.clear()
        self._show(edited)
        dropped = " Its spans are left out, since not every prompt holds them." if lost else ""
        return f"The map is now of {len(table):,} pair{'s' if len(table) > 1 else ''}.{dropped}"

    def _remade(self, settings: dict[str, str], **more: Any) -> CellEffects:
        metrics = dict(self.map._live.setup.metrics)
        wanted = metrics.pop(settings["metric"], settings["metric"])
        # A user's function must stay in the menu, and without token_sets `a|b` would be one phrase.
        kept = [m for name, m in metrics.items() if name not in METRICS or name == "token_sets"]
        if settings["site"] not in HEAD_SITES:
            more["heads"] = "all"
        if (column := settings["corruption"].removeprefix(views.COLUMN)) != settings["corruption"]:
            more |= {"corruption": "pair", "corrupt": column}
        assert self.map._remake is not None
        return self.map._remake(**{**settings, "metric": [wanted, *kept], **more})

    def _still_true(self, settings: dict[str, str]) -> CellEffects | None:
        """A map that was made is shown again only while the model is the same."""
        known = self._made.get(tuple(settings.values()))
        if known is None or known._patcher is None:
            return known
        known._patcher.refresh()
        return known if known._patcher.current else None

    def _show(self, patch_map: CellEffects) -> None:
        view = views.whole(patch_map) | {"version": next(self._versions)}
        self.map = patch_map
        self._made[tuple(views.settings(patch_map).values())] = patch_map
        with self.hold_sync():
            self.selection, self._view = [], view

    @contextmanager
    def _reporting(self, doing: str, *, blocking: bool = False) -> Iterator[dict[str, str]]:
        """A notebook hides what a widget's handler raises, so the page is told.

        Each status has its own `turn`, so that the page hears even one that repeats the last.
        """
        busy = {"kind": "making" if blocking else "busy", "text": f"{doing}…"}
        self._status = busy | {"turn": next(self._turns)}
        status, done = {"kind": "error", "text": "Interrupted."}, {"kind": "ready", "text": ""}
        try:
            yield done
            status = done
        except MechkitError as error:
            status["text"] = str(error)
        except Exception as error:  # a user's metric may raise anything
            status["text"] = f"{type(error).__name__}: {error}"
        finally:
            self._status = status | {"turn": next(self._turns)}


@contextmanager
def _numbered(numbers: list[int]) -> Iterator[None]:
    """Only the ticked rows are patched, so an error counts those. The page counts them all."""
    try:
        yield
    except MechkitError as error:
        on_page = {str(nth): number for nth, number in enumerate(numbers, 1)}
        said = re.sub(
            r"\b([Rr]ow) (\d+)", lambda m: f"{m[1]} {on_page.get(m[2], m[2])}", str(error)
        )
        raise MechkitError(said) from None
