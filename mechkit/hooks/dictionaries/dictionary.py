"""A sparse autoencoder in its place in a model."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Unpack

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from mechkit.data import Framing
from mechkit.data.keywords import FRAMING, spelled_out
from mechkit.hooks.dictionaries import fit
from mechkit.hooks.dictionaries.coder import Coder
from mechkit.hooks.loading import load
from mechkit.hooks.model import HookedModel
from mechkit.hooks.site_edits import Apply
from mechkit.hooks.sites import Layers, parse_layers
from mechkit.messages import MechkitError, notice
from mechkit.results import Direction

At = str | int | Sequence[str | int]


@dataclass(frozen=True, eq=False, repr=False)
class Dictionary:
    """What `mk.load_sae` returns. Give it as `site=` to read or patch its features."""

    name: str
    site: str
    layer: int
    coder: Coder
    trained_on: str | None = None  # the model that its file names
    before_norm: bool = (
        False  # it was trained on a sublayer's own output, before any norm that follows
    )
    _checked: set[str] = field(default_factory=set, init=False)

    def __repr__(self) -> str:
        return (
            f"<Dictionary {self.name}: {self.n_features:,} {self.coder.architecture} features of "
            f"{self.site}, layer {self.layer}>"
        )

    @property
    def n_features(self) -> int:
        """How many features it has."""
        return len(self.coder.decoder)

    def encode(self, activations: ArrayLike) -> np.ndarray:
        """The features `[..., feature]` of a site's activations `[..., width]`."""
        x = torch.as_tensor(activations, dtype=torch.float32).detach()
        self._check_width(x.shape[-1], "These activations have")
        return self.coder.encode(x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], -1).cpu().numpy()

    def direction(self, feature: int) -> Direction:
        """A feature's row of the decoder, for any edit: what one unit of its activation adds."""
        (index,) = parse_layers([feature], self.n_features, "feature")
        vector, method = (
            self.coder.decoder[index] / self.coder.scale,
            f"feature {index} of {self.name}",
        )
        return Direction.of(vector, site=self.site, layer=self.layer, position="all", method=method)

    def add(self, features: Layers, amount: float, *, at: At = "all", on: str = "prompt") -> Apply:
        """An edit that adds `amount` to some features' activations, and keeps the error term."""
        return self._edit(
            f"add {amount:g} to", features, partial(torch.add, other=float(amount)), at, on
        )

    def clamp(self, features: Layers, value: float, *, at: At = "all", on: str = "prompt") -> Apply:
        """An edit that sets some features' activations to `value`, and keeps the error term."""
        return self._edit(
            f"clamp at {value:g}",
            features,
            partial(torch.full_like, fill_value=float(value)),
            at,
            on,
        )

    def ablate(self, features: Layers, *, at: At = "all", on: str = "prompt") -> Apply:
        """An edit that sets some features' activations to zero, and keeps the error term."""
        return self._edit("ablate", features, torch.zeros_like, at, on)

    def splice(self, *, error: bool = False, at: At = "all", on: str = "prompt") -> Apply:
        """An edit that replaces the site by what its features rebuild, with the `error` or not."""
        return self._apply(
            f"splice{' with its error' * error}", partial(_splice, self.coder, error), at, on
        )

    @spelled_out(FRAMING)
    def check(
        self,
        model: HookedModel | str,
        texts: Any = None,
        *,
        text: str | None = None,
        limit: int = 20_000,
        **framing: Unpack[Framing],
    ) -> fit.DictionaryFit:
        """How well it fits a model: variance explained, features a token and loss recovered.

        Args:
            model: A model from `mk.load`, or its name.
            texts: As for `mk.top_examples`. By default, a few built-in sentences.
            text: A column or a template.
            limit: About how many tokens are read.
            framing: How a text becomes a prompt, such as `bos=True`.
        """
        self._check_place(model := load(model))
        return fit.measure(model, self, fit.tokenized(model, texts, text, limit, framing))

    def first_use(self, model: HookedModel, prompts: Iterable[Sequence[int]] = ()) -> None:
        """Refuse a model that it cannot read, and the first time say so if it fits badly."""
        self._check_place(model)
        if (known := model.describe()["weights"]) not in self._checked:
            self._checked.add(known)
            for warning in fit.measure(model, self, fit.brief(model, prompts), loss=False).warnings:
                notice(warning)

    def own_layer(self, layers: Layers | None) -> int:
        """Its layer, if the `layers` that a verb was also given say nothing else."""
        if str(layers) not in ("all", "None", str(self.layer), f"[{self.layer}]"):
            raise MechkitError(
                f"The dictionary reads layer {self.layer}. Leave out the layer here; to move the "
                "dictionary, give load_sae one."
            )
        return self.layer

    def describe(self) -> dict[str, Any]:
        """For a manifest."""
        own = {name: getattr(self, name) for name in ("name", "site", "layer", "n_features")}
        return own | {"architecture": self.coder.architecture, "checksum": self.coder.checksum}

    def _check_place(self, model: HookedModel) -> None:
        model.cells(self.site, self.layer)
        if (
            self.before_norm
            and "Norm" in type(model._anatomy.points[self.site][self.layer].module).__name__
        ):
            raise MechkitError(
                f"{self.name} reads a sublayer's output before the norm that {model.name} applies "
                f"to it, and {self.site} lies after that norm. Use a dictionary of another site."
            )
        self._check_width(model.site_width(self.site), f"{self.site} of {model.name} has")

    def _check_width(self, width: int, whose: str) -> None:
        if width != (own := self.coder.decoder.shape[1]):
            made = f" It was trained on {self.trained_on}." * bool(self.trained_on)
            raise MechkitError(
                f"{whose} width {width:,}, and the dictionary {self.name} reads {own:,}.{made} "
                "Load the model that it was trained on, or give load_sae another site."
            )

    def _edit(self, verb: str, features: Layers, change: Callable, at: At, on: str) -> Apply:
        chosen = parse_layers(features, self.n_features, "feature")
        words = f"{verb} feature{'s' * (len(chosen) > 1)} {','.join(map(str, chosen))} of"
        return self._apply(words, partial(_change, self.coder, chosen, change), at, on)

    def _apply(self, words: str, function: Callable[[Tensor], Tensor], at: At, on: str) -> Apply:
        name = f"{words} {self.name} ({self.coder.checksum})"
        return Apply(
            _Through(self, function), site=self.site, layer=self.layer, at=at, on=on, name=name
        )


@dataclass(frozen=True)
class _Through:
    """An edit's function, by which `check_edits` finds the dictionary."""

    dictionary: Dictionary
    function: Callable[[Tensor], Tensor]

    def __call__(self, x: Tensor) -> Tensor:
        return self.function(x)

    def first_use(self, model: HookedModel) -> None:
        self.dictionary.first_use(model)


def _change(coder: Coder, features: list[int], change: Callable, x: Tensor) -> Tensor:
    before = coder.encode(x)[:, features]
    return x + ((change(before) - before) * coder.stretch(x)) @ coder.on(x.device).decoder[features]


def _splice(coder: Coder, error: bool, x: Tensor) -> Tensor:
    rebuilt = coder.rebuild(x, coder.encode(x))
    return rebuilt + (x - rebuilt) if error else rebuilt
