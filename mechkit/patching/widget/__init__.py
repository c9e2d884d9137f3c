"""`pmap.explore()`: a patch map that answers clicks. The page only draws what Python sends it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anywidget
import traitlets

from mechkit.hooks.sites import HEAD_SITES
from mechkit.messages import MechkitError
from mechkit.patching.single import Patch
from mechkit.patching.widget import views

if TYPE_CHECKING:
    from mechkit.patching.patch_map import PatchMap

_HERE = Path(__file__).parent


class Explorer(anywidget.AnyWidget):
    """`selection` holds the chosen cells, `patch` their joint patch, and `map` the map on show."""

    _esm = _HERE / "explorer.js"
    _css = _HERE / "explorer.css"

    selection: Any = traitlets.List().tag(sync=True)
    _view = traitlets.Dict().tag(sync=True)
    _detail = traitlets.Dict().tag(sync=True)
    _status = traitlets.Dict().tag(sync=True)

    def __init__(self, patch_map: "PatchMap") -> None:
        super().__init__()
        self.patch: Patch | None = None
        self._made: dict[tuple[str, ...], "PatchMap"] = {}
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
        self._detail = shown

    def _command(self, _: Any, message: dict[str, Any], __: Any) -> None:
        """Answer one of the page's controls."""
        if "file" in message:
            with self._reporting("Exporting", done=f"Saved {message['file']}"):
                self.map.export(message["file"])
            return
        with self._reporting("Making the map"):
            if "rows" in message:
                self._edit(message["rows"])
            else:
                self._switch({**views.settings(self.map), **message})

    def _switch(self, wanted: dict[str, str]) -> None:
        now = views.settings(self.map)
        if (wanted["site"] in HEAD_SITES) != (now["site"] in HEAD_SITES):
            wanted["by"] = "head" if wanted["site"] in HEAD_SITES else "position"
        if {**wanted, "metric": now["metric"]} == now and wanted["metric"] in self.map.metrics:
            self._show(self.map.with_metric(wanted["metric"]))
        elif known := self._still_true(wanted):
            self._show(known)
        else:
            self._show(self._remade(wanted))

    def _edit(self, rows: list[dict[str, str]]) -> None:
        table = self.map._live.pairs.table.copy()
        for name in rows[0]:
            table[name] = [row[name] for row in rows] + list(table[name][len(rows) :])
        edited = self._remade(views.settings(self.map), pairs=table)
        self._made.clear()
        self._show(edited)

    def _remade(self, settings: dict[str, str], **more: Any) -> "PatchMap":
        metrics = self.map._live.setup.metrics
        wanted = metrics.pop(settings["metric"], settings["metric"])
        # A user's function must stay in the menu, and without token_sets `a|b` would be one phrase.
        kept = [metric for metric in metrics.values() if callable(metric) or metric == "token_sets"]
        if settings["site"] not in HEAD_SITES:
            more["heads"] = "all"
        assert self.map._remake is not None
        return self.map._remake(**{**settings, "metric": [wanted, *kept], **more})

    def _still_true(self, settings: dict[str, str]) -> "PatchMap | None":
        """A map that was made is shown again only while the model is the same."""
        known = self._made.get(tuple(settings.values()))
        if known is None or known._patcher is None:
            return known
        known._patcher.refresh()
        return known if known._patcher.current else None

    def _show(self, patch_map: "PatchMap") -> None:
        view = views.whole(patch_map)
        self.map = patch_map
        self._made[tuple(views.settings(patch_map).values())] = patch_map
        with self.hold_sync():
            self.selection, self._view = [], view

    @contextmanager
    def _reporting(self, doing: str, done: str = "") -> Iterator[None]:
        """A notebook hides what a widget's handler raises, so the page is told."""
        self._status = {"kind": "busy", "text": f"{doing}…"}
        status = {"kind": "error", "text": "Interrupted."}
        try:
            yield
            status = {"kind": "ready", "text": done}
        except MechkitError as error:
            status["text"] = str(error)
        except Exception as error:  # a user's metric may raise anything
            status["text"] = f"{type(error).__name__}: {error}"
        finally:
            self._status = status
