"""What all edits share, and what those along a direction do."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from numbers import Real
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from mechkit.data import GENERATED, parse_positions
from mechkit.hooks.backends.checksums import digest
from mechkit.hooks.model import HookedModel
from mechkit.hooks.request import Change, Columns
from mechkit.hooks.sites import Layers, parse_layers, parse_sites
from mechkit.messages import MechkitError, choose
from mechkit.results import Direction
from mechkit.results.text import saved_fields

MOST_LISTED = 2**20  # more than any model has, so that range(10**9) is refused and not listed
_LISTS = ("at", "site", "layer", "layers", "head", "unit")


Place = tuple[str, int, Columns]  # a site, a layer and a part of the width


@dataclass(frozen=True, eq=False, kw_only=True)
class Edit:
    """A change to the activations.

    `at` names the prompt's positions. `on` is "prompt", "generated" (every token after the prompt,
    a scored answer's too) or "both". It is made at each `site` named, in each of `layers`.
    """

    at: str | int | Sequence[str | int] | None = None
    on: str = "prompt"
    site: str | Sequence[str] | None = None
    layers: Layers | None = None

    def __post_init__(self) -> None:
        choose(self.on, ("prompt", "generated", "both"), 'value of "on"')
        for name, value in saved_fields(self).items():
            if name in _LISTS and isinstance(value, Iterable) and not isinstance(value, str):
                # A generator can be read only once, and a range cannot be saved.
                some = islice(value, MOST_LISTED)
                object.__setattr__(
                    self, name, [v.item() if hasattr(v, "item") else v for v in some]
                )
        if self.site is not None:
            parse_sites(self.site)
        if any(name in GENERATED for name in self.positions):
            raise MechkitError(
                'An edit reaches a response through on="generated". For a direction found there, '
                'give that or on="both", or a position in the prompt such as at="last".'
            )

    @cached_property
    def positions(self) -> list[str]:
        """The names of the prompt's positions that are edited."""
        return [] if self.on == "generated" else parse_positions(self._at)

    @property
    def _at(self) -> Any:
        return self.at

    def parts(self) -> list["Edit"]:
        """The same change as edits that have one vector each. `as_edits` hands on only those."""
        return [self]

    def places(self, model: HookedModel) -> Iterable[Place]:
        """Everywhere in `model` that the change is made."""
        raise NotImplementedError

    def apart(self, model: HookedModel) -> list["Edit"]:
        """The same change as several edits, each at one site and layer."""
        raise NotImplementedError

    def change(self, row: int) -> Change:
        """What is done to the activations of a table's `row`."""
        return self._change

    @property
    def _change(self) -> Change:
        raise NotImplementedError

    def describe(self) -> dict[str, Any]:
        """The edit, for a manifest or a fingerprint."""
        given = {name: value for name, value in saved_fields(self).items() if value is not None}
        return {"edit": type(self).__name__, **given, "at": self.positions}


@dataclass(frozen=True, eq=False)
class DirectedEdit(Edit):
    """A change along a direction: by default, at the site, layer and position of its finding."""

    direction: Direction

    def __post_init__(self) -> None:
        object.__setattr__(self, "direction", placed(self.direction))
        for name in ("strength", "value", "low", "high"):
            amount = getattr(self, name, 0)
            if not isinstance(amount, Real) and (amount is not None or name == "strength"):
                self._keep_number(name, amount)
        super().__post_init__()
        if self.parts() == [self] and not all(x.isfinite().all() for x in _tensors(self.change(0))):
            raise MechkitError(
                f"This {type(self).__name__} holds NaN or infinity. Check its values."
            )

    def parts(self) -> list[Edit]:
        if not self.direction.layers:
            return [self]
        return [replace(self, direction=one, layers=None) for one in self._by_layer(self.direction)]

    def _by_layer(self, direction: Direction) -> list[Direction]:
        """Of a direction with a vector for each layer, `layers` chooses some."""
        layers: Iterable[int] = direction.layers
        if self.layers is not None and str(self.layers) != "all":
            layers = parse_layers(self.layers, direction.model.get("layers", max(layers) + 1))
        return [direction.at(layer) for layer in layers]

    def _keep_number(self, name: str, amount: Any) -> None:
        """Hold the field `name`, which may have come as an array of one number, as a float."""
        if getattr(amount, "ndim", None) != 0:
            raise MechkitError(
                f"The {name} of {type(self).__name__} is one number, not {amount!r:.60}. "
                "To choose among several, give them to mk.steer as strength=."
            )
        object.__setattr__(self, name, float(amount))

    def _keep_array(self, name: str, shape: str, axes: int) -> None:
        """Hold the field `name`, which may have come as a list or a tensor, as a checked array."""
        width = placed(self.direction).vector.shape[-1]
        wanted = f"{type(self).__name__} needs `{name}` of shape {shape}, with width {width}"
        try:
            values = _as_array(getattr(self, name))
        except (TypeError, ValueError):
            raise MechkitError(f"{wanted}. Give an array of numbers.") from None
        if values.ndim != axes or values.shape[-1] != width or not values.size:
            raise MechkitError(f"{wanted}, and got {list(values.shape)}.")
        if not np.isfinite(values).all():
            raise MechkitError(f"`{name}` holds NaN or infinity. Check its values.")
        object.__setattr__(self, name, values)

    @property
    def _at(self) -> Any:
        if self.at is not None:
            return self.at
        position = self.direction.position
        return "all" if position in GENERATED and self.on == "both" else position

    def places(self, model: HookedModel) -> list[Place]:
        direction = self.direction
        if self.site is None and self.layers is None:
            # The final norm follows every layer, whichever of them its direction names.
            return [
                (
                    direction.site,
                    (-1 if direction.site == "final_norm" else direction.layer) % model.n_layers,
                    None,
                )
            ]
        layers = direction.layer if self.layers is None else self.layers
        return [
            (site, layer, None) for site, layer in model.cells(self.site or direction.site, layers)
        ]

    def apart(self, model: HookedModel) -> list[Edit]:
        if self.site is None and self.layers is None:
            return [self]
        moved = (replace(self.direction, site=site, layer=n) for site, n, _ in self.places(model))
        return [replace(self, direction=move, site=None, layers=None) for move in moved]

    def describe(self) -> dict[str, Any]:
        values = saved_fields(self)
        direction = values.pop("direction")
        for name in ("site", "layers", "low", "high", "others"):  # caches' descriptions lack these
            if values.get(name) is None or name == "others":
                values.pop(name, None)
        arrays = {name: v for name, v in values.items() if isinstance(v, np.ndarray | Tensor)}
        content = [
            np.asarray(v, np.float32).tobytes().hex() for v in (direction.vector, *arrays.values())
        ]
        return {
            "edit": type(self).__name__,
            **{name: getattr(direction, name) for name in ("site", "layer", "method")},
            **{name: value for name, value in values.items() if name not in arrays},
            "at": self.positions,
            "values": digest(content),
        }


def placed(direction: Direction) -> Direction:
    """`direction` with its site under mechkit's name, where it has one of TransformerLens's."""
    if not isinstance(direction, Direction):
        raise MechkitError(
            "An edit needs a Direction, from mk.direction or a sweep's .direction(); "
            f"this is a {type(direction).__name__}."
        )
    (site, layer), *others = parse_sites(direction.site)
    if others:
        raise MechkitError(f'A direction lies at one site, not at "{direction.site}". Choose one.')
    if layer not in (None, direction.layer):
        raise MechkitError(
            f'"{direction.site}" is in layer {layer}, and the direction says layer '
            f"{direction.layer}. Make them agree."
        )
    return direction if site == direction.site else replace(direction, site=site)


def _as_array(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        return values.detach().float().cpu().numpy()
    if isinstance(values, list | tuple) and any(isinstance(part, Tensor) for part in values):
        return np.stack([_as_array(part) for part in values])
    array = np.asarray(values)
    return array if array.dtype.kind == "f" else array.astype(np.float32)


def as_tensor(values: ArrayLike) -> Tensor:
    return torch.tensor(np.asarray(values), dtype=torch.float32, device="cpu")


def _tensors(change: Change) -> list[Tensor]:
    return [part for part in vars(change).values() if isinstance(part, Tensor)]
