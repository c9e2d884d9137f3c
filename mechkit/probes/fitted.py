"""Putting a sweep's probes to use: as directions, and on new activations or text."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Unpack

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from mechkit.cache.activations import Activations
from mechkit.cache.layout import FEATURE, CellKey, check_same_quantity
from mechkit.data import GENERATED, parse_positions
from mechkit.data.positions import meaning_of
from mechkit.data.splits import nothing_seen
from mechkit.data.task import Task, TaskLike
from mechkit.messages import MechkitError, choose
from mechkit.options import Framing, InheritedFraming
from mechkit.probes.readings import Readings, check_model, read
from mechkit.probes.readout import Readout
from mechkit.probes.sources import as_activations
from mechkit.probes.target import Target, find_level
from mechkit.probes.token_reader import reader_of
from mechkit.results import Direction, Result
from mechkit.results.verbs import verb


@dataclass(frozen=True, eq=False)
class CellProbes:
    """A cell's probe for each `within` level, fitted on all its rows."""

    readouts: tuple[Readout, ...]
    gaps: np.ndarray  # [level, output]: the natural length of each direction


@dataclass(frozen=True, kw_only=True, eq=False)
class FittedProbes(Result):
    """A probe for each cell of `table`, and what it was fitted on."""

    target: Target
    levels: tuple[str, ...]
    probes: tuple[CellProbes, ...]  # one for each row of `table`
    model: dict[str, Any]
    capture: dict[str, Any]  # what the activations said of themselves: framing, positions and so on
    by_token: bool = False  # whether each token had a label of its own
    seen: np.ndarray = field(default_factory=nothing_seen)  # digests of the rows

    def features(self, *, level: object = None) -> pd.DataFrame:
        """The dimensions or dictionary features that the best probe uses, and their weights."""
        weights = self.find(None, None, None)[1].readouts[self._level(level)].weights
        outputs, used = np.nonzero(weights[: len(self.target.outputs)])
        columns = np.array(self.target.outputs)[outputs], used, weights[outputs, used]
        table = pd.DataFrame(dict(zip(("toward", "feature", "weight"), columns, strict=True)))
        return table.sort_values("weight", key=abs, ascending=False, ignore_index=True)

    def direction(
        self,
        *,
        site: str | None = None,
        layer: int | None = None,
        position: str | int | None = None,
        level: object = None,
        toward: object = None,
    ) -> Direction:
        """The probe's weights at the best cell, or the best that matches, as a direction.

        It points to the positive class, or `toward` the one named, and is as long as the gap
        between that class and the rest. For a quantity it spans one standard deviation.
        With `within`, name the `level`.
        """
        cell, kept = self.find(site, layer, position)
        index, classes = self._level(level), self.target.classes
        if cell[0] == FEATURE:
            raise MechkitError(
                "This probe reads a dictionary. Take sae.direction of its .features()."
            )
        if kept.readouts[index].head is not None:
            raise MechkitError("An MLP probe has no one direction. Fit a ridge or logistic probe.")
        if toward is None and len(classes) > 2:
            raise MechkitError(f"Name the class to point `toward`: {', '.join(classes)}.")
        if toward is not None and not classes:
            raise MechkitError(
                f"{self.target.name} is a quantity, with no class to point `toward`."
            )
        aim = 1 if toward is None else find_level(toward, classes, "class")
        output, sign = (aim, 1) if len(classes) > 2 else (0, 2 * aim - 1)
        weights = kept.readouts[index].weights[output].astype(np.float64)
        length = sign * kept.gaps[index, output] / (np.linalg.norm(weights) or 1)
        goal = f'{self.target.name} = "{classes[aim]}"' if classes else f"more {self.target.name}"
        direction = Direction.of(
            weights * length,
            site=cell[0],
            layer=cell[1],
            position=meaning_of(cell[2], self.capture),
            model=self.model,
            method=f"{self.manifest['probe']} probe, toward {goal}",
        )
        return replace(direction, seen=self.seen)

    @verb()
    def predict(
        self,
        source: Activations | ArrayLike | TaskLike,
        *,
        model: Any = None,
        text: str | Sequence[str] | None = None,
        at: str | int | None = None,
        site: Any = None,
        layer: int | None = None,
        position: str | int | None = None,
        level: object = None,
        **framing: Unpack[InheritedFraming],
    ) -> Readings:
        """Score new activations or, given the `model`, new text, with the best cell's probe.

        `site`, `layer`, `position` and `level` pick another probe, as for `direction`. It reads
        where it was fitted unless `at` says otherwise: "all" scores every token. Text is framed
        as the training prompts were, but for the keywords given here. For a probe of a
        dictionary's features, give that dictionary as `site`.

        Args:
            source: Activations, or a table of new prompts.
            model: The model that reads those prompts.
            at: Where to read; "all" is every token.
            site: Use the probe of this site.
            layer: Use the probe of this layer.
            position: Use the probe of this position.
            level: Use the probe of this `within` level.
        """
        dictionary = site if hasattr(site, "n_features") else None
        cell, kept = self.find(None if dictionary else site, layer, position)
        readout = kept.readouts[self._level(level)]
        pooled = bool(readout.pool) and at is None
        place = (cell[0], cell[1], cell[2] if at is None else parse_positions(at)[0])
        if model is None:
            given: Any = source
            return read(as_activations(given), place, readout, self, pooled=pooled)
        from mechkit.cache.capture import capture
        from mechkit.hooks import load

        model = load(model)
        check_model(model.describe(), self.model)
        framed: Any = self.framing | (source.framing if isinstance(source, Task) else {}) | framing
        if at is None:
            place = (*cell[:2], meaning_of(cell[2], self.capture))
        if place[0] == FEATURE and not dictionary:
            raise MechkitError("This probe reads a dictionary's features. Give it as site=.")
        if place[2] in GENERATED:
            framed["response"] = self.capture.get("response")
        acts = capture(
            model,
            source,
            text=text,
            site=dictionary or place[0],
            layers=place[1],
            at=place[2],
            **framed,
        )
        return read(acts, place, readout, self, model.tokenizer, pooled=pooled)

    def token_reader(self, model: Any) -> Any:
        """The best cell's probe, as `mk.highlight` and `mk.top_examples` apply it to each token."""
        check_model(model.describe(), self.model)
        check_same_quantity(self.capture, {})
        if len(self.target.outputs) > 1 or len(self.levels) > 1:
            raise MechkitError(
                "This sweep has a value for each class or level, and a token takes one colour. "
                "Give one of its directions, such as sweep.direction(toward=...)."
            )
        (site, layer, _), kept = self.find(None, None, None)
        if len(kept.readouts[0].center) != model.site_width(site, layer):
            raise MechkitError(f"The probe is not as wide as {site} of {model.name}. Fit it there.")
        return reader_of(site, layer, kept.readouts[0], self.target.describe(), self.framing)

    @property
    def framing(self) -> dict[str, Any]:
        trained = self.capture.get("framing", {})
        return {name: value for name, value in trained.items() if name in Framing.__annotations__}

    def find(
        self, site: str | None, layer: int | None, position: str | int | None
    ) -> tuple[CellKey, CellProbes]:
        table = self.table
        if layer is not None and layer < 0:
            layer += self.model.get("layers", table["layer"].max() + 1)
        for axis, name in {"site": site, "layer": layer, "position": position}.items():
            if name is not None:
                held = table[axis].astype(str)
                table = table[held == choose(str(name), list(held.unique()), f"probed {axis}")]
        row = table.loc[table["score"].idxmax()]
        return (row["site"], int(row["layer"]), row["position"]), self.probes[row.name]

    def _level(self, level: object) -> int:
        if level is None and len(self.levels) > 1:
            raise MechkitError(
                f"Each `level` has its own probe. Name one: {', '.join(self.levels)}."
            )
        if level is not None and not self.levels:
            raise MechkitError("This probe was not fitted `within` levels. Drop `level`.")
        return 0 if level is None else find_level(level, self.levels, "level")
