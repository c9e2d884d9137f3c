"""A vector that knows where in which model it belongs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from mechkit.data.splits import nothing_seen
from mechkit.figures.chart import Axis, Chart, Scatter, Series
from mechkit.messages import MechkitError
from mechkit.results.manifest import new_manifest
from mechkit.results.models import model_name
from mechkit.results.result import Result


@dataclass(frozen=True, kw_only=True, eq=False)
class Direction(Result):
    """A vector at its natural length, which an edit's `strength` multiplies.

    One that has several `layers` holds a vector for each, and an edit along it falls at them all.
    """

    kind: ClassVar[str] = "direction"
    vector: np.ndarray  # float32 [width], read-only; with `layers`, [layer, width]
    site: str
    layer: int
    position: str
    model: dict[str, Any]  # empty where the model is not known
    method: str
    seen: np.ndarray = field(default_factory=nothing_seen)  # digests of the rows that it came from
    toward_model: dict[str, Any] | None = None  # of one between two models, the other
    home_layer: int | None = None  # where it was found, if it may have been moved since
    layers: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        self.vector.flags.writeable = False

    @classmethod
    def of(
        cls,
        vector: ArrayLike,
        *,
        layer: int | Sequence[int],
        site: str = "resid_post",
        position: str | int = "last",
        model: dict[str, Any] | None = None,
        method: str = "given",
        **settings: Any,
    ) -> "Direction":
        """Place `vector` in a model, or a row of it at each of several layers.

        Further `settings` are recorded in the manifest.
        """
        try:
            values = np.asarray(vector, dtype=np.float32).copy()
        except (TypeError, ValueError, RuntimeError) as error:
            raise MechkitError(
                f"A direction is an array of numbers ({error}). "
                "For a tensor, pass tensor.detach().float().cpu()."
            ) from None
        layers = tuple(map(int, layer)) if isinstance(layer, Iterable) else ()
        if (
            values.shape[:-1] != (len(set(layers)),) * bool(layers)
            or not values.ndim
            or not values.size
        ):
            raise MechkitError(
                "A direction is one vector [width], or one for each of several layers, and not of "
                f"shape {values.shape}."
            )
        first = int(np.ravel(layer)[0])
        if not np.isfinite(values).all():
            raise MechkitError("The direction holds NaN or infinity. Check what it was made from.")
        place: dict[str, Any] = {
            "site": site,
            "layer": first,
            "position": str(position),
            "model": model or {},
            "method": method,
        }
        width = values.shape[-1]
        table = pd.DataFrame({"dimension": np.arange(values.size) % width, "value": values.ravel()})
        return cls(
            table=table.assign(layer=np.repeat(layers, width)) if layers else table,
            manifest=new_manifest("direction", **place, **settings),
            vector=values,
            home_layer=first,
            layers=layers,
            **place,
        )

    @property
    def norm(self) -> float:
        """The natural length."""
        if self.layers:
            raise MechkitError(
                f"This direction has a vector for each of {len(self.layers)} layers, and one is "
                "needed here. Choose it with .at(layer)."
            )
        return float(np.linalg.norm(self.vector.astype(np.float64)))

    @property
    def unit(self) -> np.ndarray:
        """The vector at length one."""
        if not self.norm:
            raise MechkitError(
                f"The direction at {self._place} is zero, so it points nowhere. "
                "Choose a place where the activations that it compares differ."
            )
        return (self.vector.astype(np.float64) / self.norm).astype(np.float32)

    def at(self, layer: int) -> "Direction":
        """Its vector for one of its layers."""
        layers = self.layers or (self.layer,)
        if layer not in layers:
            raise MechkitError(
                f"This direction has no layer {layer}. It has {', '.join(map(str, layers))}."
            )
        vector = self.vector.reshape(len(layers), -1)[layers.index(layer)]
        one = replace(self, layer=layer, layers=()).with_vector(vector)
        return replace(one, manifest=self.manifest | {"layer": layer})

    def with_vector(self, vector: ArrayLike, *, method: str | None = None) -> "Direction":
        """Another vector for the same place in the same model."""
        other = Direction.of(
            vector,
            site=self.site,
            layer=self.layers or self.layer,
            position=self.position,
            model=self.model,
            method=method or self.method,
        )
        return replace(other, seen=self.seen, toward_model=self.toward_model)

    def __neg__(self) -> "Direction":
        return self.with_vector(-self.vector, method=f"negated {self.method}")

    @property
    def _place(self) -> str:
        layers = (
            f"layers {', '.join(map(str, self.layers))}" if self.layers else f"layer {self.layer}"
        )
        return f"{self.site}, {layers}, position {self.position}"

    def _summary(self) -> str:
        whose = f" of {model_name(self.model)}"
        if toward := self.toward_model:
            whose = f", between two models, from {model_name(self.model)} to {model_name(toward)}"
        length = "" if self.layers else f", length {self.norm:.4g}"
        return (
            f"Direction ({self.method}) at {self._place}{whose}: "
            f"width {self.vector.shape[-1]}{length}."
        )

    def chart(self) -> Chart:
        points = Scatter([Series(y=self.vector)], x=Axis("dimension"), y=Axis("value"))
        if self.layers:
            lengths = Series(x=self.layers, y=np.linalg.norm(self.vector, axis=1))
            points = Scatter([lengths], x=Axis("layer"), y=Axis("length"))
        return Chart([points], "Direction", self.summary())
