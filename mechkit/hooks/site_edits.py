"""Edits that name a site, and need no direction."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property, partial
from numbers import Real
from typing import Any
from uuid import uuid4

import numpy as np
import torch
from torch import Tensor

from mechkit.hooks.edits import Edit, Place
from mechkit.hooks.functions import Checked, check_parameters
from mechkit.hooks.model import HookedModel
from mechkit.hooks.request import Change, Function, Spot
from mechkit.hooks.sites import HEAD_SITES, STAGES, Layers, parse_layers, parse_sites
from mechkit.messages import MechkitError


@dataclass(frozen=True, eq=False, kw_only=True)
class SiteEdit(Edit):
    """A change at `site`, in `layer` or `layers`, by default of every token of the prompt.

    `head` or `unit` narrows it to some heads, or to some neurons or other columns. Each is written
    as layers are. The site is by default "head" with the one, "neuron" with the other, and else
    "resid_post".
    """

    layer: Layers | None = None
    head: Layers | None = None
    unit: Layers | None = None

    def __post_init__(self) -> None:
        kind = type(self).__name__
        if self.head is not None and self.unit is not None:
            raise MechkitError(f"Give {kind} a head or a unit, not both.")
        if self.layer is not None and self.layers is not None:
            raise MechkitError(f"Give {kind} layer or layers, not both.")
        usual = "head" if self.head is not None else "resid_post" if self.unit is None else "neuron"
        object.__setattr__(self, "site", usual if self.site is None else self.site)
        object.__setattr__(self, "at", "all" if self.at is None else self.at)
        super().__post_init__()
        for site, pinned in parse_sites(self.site or usual):
            if self.layer is self.layers is pinned is None and site != "final_norm":
                raise MechkitError(f'Say where {kind} goes, with layer=6 or layers="all".')
            if self.head is not None and site not in HEAD_SITES:
                raise MechkitError(f'"{site}" has no heads. Use site="head", or leave out head.')

    def places(self, model: HookedModel) -> Iterator[Place]:
        layers = self.layers if self.layer is None else self.layer
        for site, layer in model.cells(self.site or (), "all" if layers is None else layers):
            if self.head is not None:
                heads = model.head_columns(site, layer)
                for head in parse_layers(self.head, len(heads), "head"):
                    yield site, layer, heads[head]
            elif self.unit is not None:
                yield (
                    site,
                    layer,
                    tuple(parse_layers(self.unit, model.site_width(site, layer), "unit")),
                )
            else:
                yield site, layer, None

    def apart(self, model: HookedModel) -> list[Edit]:
        cells = dict.fromkeys((site, layer) for site, layer, _ in self.places(model))
        return [replace(self, site=site, layer=layer, layers=None) for site, layer in cells]

    def applying(self, function: Callable[..., Tensor], **changes: Any) -> "Apply":
        """Another function, in this edit's places."""
        names = ("site", "layer", "layers", "head", "unit", "at", "on", "whole")
        kept: dict[str, Any] = {name: getattr(self, name, False) for name in names}
        return Apply(function, reads=getattr(self, "reads", None), **kept | changes)


@dataclass(frozen=True, eq=False)
class Scale(SiteEdit):
    """Multiply the activation by `factor`. It is placed as `mk.Zero` is.

    Example:
        >>> plain = mk.capture(model, ["The cat"], layers=4)
        >>> halved = mk.capture(model, ["The cat"], layers=4, edits=mk.Scale(0.5, layer=4))
        >>> bool(abs(2 * halved.get() - plain.get()).max() < 0.001)
        True
    """

    factor: float

    def __post_init__(self) -> None:
        if not isinstance(self.factor, Real) or not np.isfinite(self.factor):
            raise MechkitError(f"Scale takes a number first, such as 0.5, not {self.factor!r}.")
        super().__post_init__()

    @cached_property
    def _change(self) -> Change:
        return Function(partial(torch.mul, other=float(self.factor)))


@dataclass(frozen=True, eq=False)
class Zero(SiteEdit):
    """Set the activation to zero: at `site`, in `layer` or `layers`, by default at every token.

    `head` or `unit` narrows it to some heads, or to some neurons or experts. The site is by
    default "head" with the one, "neuron" with the other, and else "resid_post".

    Example:
        >>> off = mk.Zero(layer=4, head=0)
        >>> heads = mk.capture(model, ["The cat"], site="head", layers=4, edits=off).get()
        >>> bool(heads[:, :64].any()), bool(heads[:, 64:].any())
        (False, True)
    """

    @cached_property
    def _change(self) -> Change:
        return Function(torch.zeros_like)


@dataclass(frozen=True, eq=False)
class Apply(SiteEdit):
    """Replace the activation by `function(x)`. Both are float32 tensors `[token, width]`.

    `x` is one prompt's edited tokens, in order. `whole=False` is quicker, and is your promise that
    the function treats each token alone and keeps nothing: `x` then holds tokens of many prompts.
    A cache made under it is used again only if it has a `name`, which is your promise that the
    same name means the same function.

    `reads` lists earlier sites, each with its layer. The function is then called as
    `function(x, first, second, ...)`, with the same tokens' values there, after any edit.

    Notes:
        With several heads, it is called for each. An edit of one token keeps every shortcut, as
        `reads` does. One of several tokens shares no work between prompts, and on generated tokens
        reruns the sequence at each step. With functions at several sites, each prompt runs alone,
        so one may keep a value for a later one.

        It is refused if it returns another shape or NaN; if under `whole=False` it is seen to mix
        tokens; or if it leaves torch where a gradient is needed. A saved result does not hold it.

    Example:
        >>> cut = mk.Apply(lambda x: x.clamp(min=0), layer=4)
        >>> float(mk.capture(model, ["The cat"], layers=4, edits=cut).get().min())
        0.0
        >>> skip = mk.Apply(lambda x, early: early, layer=4, reads=[("resid_post", 1)])
        >>> acts = mk.capture(model, ["The cat"], layers=[1, 4], edits=skip)
        >>> bool((acts.get(layer=4) == acts.get(layer=1)).all())
        True
    """

    function: Callable[..., Tensor] | None = field(default=None, metadata={"saved": False})
    _: KW_ONLY
    whole: bool = True
    name: str | None = None
    reads: Sequence[Spot] | None = None

    def __post_init__(self) -> None:
        if self.function is not None and not callable(self.function):
            raise MechkitError("Apply takes a function first, such as lambda x: x.clamp(min=0).")
        if self.reads is not None:
            object.__setattr__(self, "reads", _parse_reads(self.reads) or None)
        if self.function is not None:
            names = ("x", *(f"{site}_{layer}" for site, layer in self.reads or ()))
            check_parameters(self.function, names, f'The function "{self.label}"')
        super().__post_init__()

    def places(self, model: HookedModel) -> Iterator[Place]:
        for site, layer, columns in super().places(model):
            for read, its_layer in self.reads or ():
                model.cells(read, its_layer)
                if (its_layer, STAGES[read]) >= (layer, STAGES[site]):
                    raise MechkitError(
                        f"This Apply changes {site} in layer {layer}, and {read} in layer "
                        f"{its_layer} is not computed before that. Read an earlier site."
                    )
            yield site, layer, columns

    @property
    def label(self) -> str:
        return self.name or getattr(self.function, "__name__", "function").strip("<>")

    @cached_property
    def _change(self) -> Change:
        if self.function is None:
            raise MechkitError(
                "This Apply has no function. Give it one; a saved result holds no code."
            )
        checked = Checked(self.function, f'The function "{self.label}"', tried=self.whole)
        return Function(checked, self.whole, tuple(self.reads or ()))

    def describe(self) -> dict[str, Any]:
        # What a function does may change between two calls, so an unnamed one matches nothing.
        return super().describe() | {"function": self.name or f"{self.label} {uuid4().hex}"}


def _parse_reads(reads: Any) -> list[Spot]:
    try:
        spots = [(*parse_sites(site)[0], operator.index(layer)) for site, layer in reads]
    except (TypeError, ValueError):
        spots = [("", None, -1)]
    if any(layer < 0 or pinned not in (None, layer) for _, pinned, layer in spots):
        raise MechkitError(
            'reads lists pairs of a site and a layer that counts from 0, as [("resid_post", 1)] '
            f"does. This is {reads!r:.60}."
        )
    return [(site, layer) for site, _, layer in spots]


def may_change(edits: Sequence[Edit]) -> bool:
    """Whether these edits might do something else the next time that they are used."""
    return any(isinstance(edit, Apply) and edit.name is None for edit in edits)
