"""A sparse autoencoder in its place in a model."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Unpack

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from mechkit.data.task import corpus_of
from mechkit.hooks.loading import load
from mechkit.hooks.model import HookedModel
from mechkit.hooks.site_edits import Apply
from mechkit.hooks.sites import Layers, parse_layers
from mechkit.messages import MechkitError, notice
from mechkit.options import Framing
from mechkit.results import Direction
from mechkit.results.verbs import verb
from mechkit.sae import fit
from mechkit.sae.coder import Coder
from mechkit.sae.placed import PlacedCoder
from mechkit.sae.training import Conversion

At = str | int | Sequence[str | int]
Rewrite = Callable[[Coder, Tensor], Tensor]


@dataclass
class _ModelState:
    """What a dictionary has learned from models. The first settles the conversion for good."""

    conversion: Conversion | None = None
    coder: Coder | None = None
    models: set[tuple[str, str | None]] = field(default_factory=set)


@dataclass(frozen=True, eq=False, repr=False)
class Dictionary(PlacedCoder):
    """What `mk.load_sae` returns. Give it as `site=` to read or patch its features."""

    _state: _ModelState = field(default_factory=_ModelState, init=False)

    def __repr__(self) -> str:
        return (
            f"<Dictionary {self.name}: {self.n_features:,} {self.stored.architecture} features of "
            f"{self.site}, layer {self.layer}>"
        )

    @property
    def coder(self) -> Coder:
        """Its arithmetic, on the activations of the model that it has met."""
        if self._state.coder is None and self.training.needs_a_model():
            raise MechkitError(
                f"{self.name} was trained on processed activations, and what that changes depends "
                "on the model. Call sae.check(model) first."
            )
        return self._state.coder or self.stored

    def encode(self, activations: ArrayLike) -> np.ndarray:
        """The features `[..., feature]` of a site's activations `[..., width]`."""
        x = torch.as_tensor(activations, dtype=torch.float32, device="cpu").detach()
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
        words = "splice with its error" if error else "splice"
        return self._apply(words, partial(_splice, error), at, on)

    @verb()
    def check(
        self,
        model: Any,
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
        """
        self._check_place(model := load(model))
        texts, text, framing = corpus_of(texts, text, framing, model.tokenizer)
        found, conversion = self._measure(
            model, fit.tokenized(model, self, texts, text, limit, framing), loss=True
        )
        usable = self._placed_by_hand or not found.warnings
        if usable and (self._state.conversion or conversion).agrees_with(conversion):
            self.settle(conversion)
            self._state.models.add(_identity(model))
        return found

    def first_use(self, model: HookedModel, prompts: Iterable[Sequence[int]] = ()) -> Conversion:
        """Work out how it reads `model`, and refuse one that it does not describe."""
        self._check_place(model)
        if self._state.conversion and _identity(model) in self._state.models:
            return self._state.conversion
        found, conversion = self._measure(model, fit.brief(model, self, prompts), loss=False)
        for fault in found.warnings:
            if not self._placed_by_hand:
                raise MechkitError(
                    f'{fault} To use it as it is, give load_sae site="{self.site}" and '
                    f"layer={self.layer}."
                )
            notice(fault)
        self.settle(conversion)
        self._state.models.add(_identity(model))
        return conversion

    def settle(self, conversion: Conversion) -> None:
        """Keep what `first_use` found, here or on a worker. Its edits and results rely on it."""
        if self._state.conversion is None:
            self._state.conversion, self._state.coder = conversion, conversion.of(self.stored)
        elif not self._state.conversion.agrees_with(conversion):
            raise MechkitError(
                f"{self.name} is in use with a model whose activations it centres, shifts or "
                "scales in another way. Call load_sae again for this one."
            )

    @property
    def _placed_by_hand(self) -> bool:
        return {"site", "layer"} <= self.given

    def _measure(
        self, model: HookedModel, texts: list[fit.Tokens], *, loss: bool
    ) -> tuple[fit.DictionaryFit, Conversion]:
        conversion = self.training.conversion(model, self.site, self.layer)
        if "center" in self.given:
            conversion = replace(conversion, center=self.stored.center)
        return fit.measure(model, self, conversion, texts, loss=loss)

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
        return self.described_as(self.coder)

    def _check_place(self, model: HookedModel) -> None:
        model.cells(self.site, self.layer)
        if (
            self.training.sublayer
            and "site" not in self.given
            and "Norm" in type(model._architecture.points[self.site][self.layer].module).__name__
        ):
            raise MechkitError(
                f"{self.name} reads a sublayer's output before the norm that {model.name} applies "
                f"to it, and {self.site} lies after that norm. Use a dictionary of another site."
            )
        self._check_width(
            model.site_width(self.site, self.layer), f"{self.site} of {model.name} has"
        )

    def _check_width(self, width: int, whose: str) -> None:
        if width != (expected := self.stored.decoder.shape[1]):
            made = f" It was trained on {self.trained_on}." if self.trained_on else ""
            raise MechkitError(
                f"{whose} width {width:,}, and the dictionary {self.name} reads "
                f"{expected:,}.{made} Load the model that it was trained on, or give load_sae "
                "another site."
            )

    def _edit(self, verb: str, features: Layers, change: Callable, at: At, on: str) -> Apply:
        chosen = parse_layers(features, self.n_features, "feature")
        words = (
            f"{verb} {'features' if len(chosen) > 1 else 'feature'} {','.join(map(str, chosen))} of"
        )
        return self._apply(words, partial(change_features, chosen, change), at, on)

    def _apply(self, words: str, function: Rewrite, at: At, on: str) -> Apply:
        name = f"{words} {self.name} ({self.stored.checksum})"
        through = _Through(self, function)
        return Apply(
            through, site=self.site, layer=self.layer, at=at, on=on, name=name, whole=False
        )


@dataclass(frozen=True)
class _Through:
    """An edit's function, by which `check_edits` finds the dictionary."""

    dictionary: Dictionary
    function: Rewrite

    def __call__(self, x: Tensor) -> Tensor:
        return self.function(self.dictionary.coder, x)

    def first_use(self, model: HookedModel) -> None:
        self.dictionary.first_use(model)


def _identity(model: HookedModel) -> tuple[str, str | None]:
    described = model.describe()
    return described["weights"], described.get("processing")


def change_features(features: list[int], change: Callable, coder: Coder, x: Tensor) -> Tensor:
    """`x` with some features' activations sent through `change`, and its error term kept."""
    before = coder.encode(x)[:, features]
    return x + ((change(before) - before) * coder.stretch(x)) @ coder.on(x.device).decoder[features]


def _splice(error: bool, coder: Coder, x: Tensor) -> Tensor:
    rebuilt = coder.rebuild(x, coder.encode(x))
    return rebuilt + (x - rebuilt) if error else rebuilt
