"""What is read from each token: some units of a site, the size of some heads, or a direction."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice, tee
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechkit.data import Content, Prompter
from mechkit.data.corpus import Window
from mechkit.hooks import Add, HookedModel, check_edits
from mechkit.hooks.request import Activation, Request
from mechkit.hooks.sites import HEAD_SITES, Layers, parse_layers, parse_sites
from mechkit.messages import MechkitError
from mechkit.results import Direction
from mechkit.sae.dictionary import Dictionary
from mechkit.sae.files import as_dictionary
from mechkit.sae.framing import as_trained

Texts = Iterator[tuple[int, Content]]  # each with its row


@dataclass(frozen=True, eq=False)
class TokenReader:
    """`through` turns a site's `[token, width]` into `[token, unit]`, on the model's device."""

    site: str
    layer: int
    through: Callable[[Tensor], Tensor] | None
    what: str  # a unit is a "neuron", a "head", a "direction" and so on
    measure: str  # what its values are
    units: list[int] = field(default_factory=lambda: [0])
    direction: Direction | None = None
    framing: Mapping[str, Any] = field(default_factory=dict)  # that it was fitted under
    dictionary: Dictionary | None = None

    def describe(self) -> dict[str, Any]:
        """For a manifest."""
        described = {name: getattr(self, name) for name in ("site", "layer", "what", "measure")}
        return described | ({"dictionary": self.dictionary.describe()} if self.dictionary else {})

    def framed(
        self, model: HookedModel, texts: Texts, framing: Mapping[str, Any]
    ) -> tuple[Texts, Prompter]:
        """The texts, and what frames them as in its fit, but for what `framing` says."""
        first = list(islice(texts, 1))
        framing = as_trained(
            {**self.framing, **framing},
            model.tokenizer,
            [content for _, content in first],
            dictionary=self.dictionary,
        )
        return chain(first, texts), Prompter(model.tokenizer, **framing)

    def read(
        self, model: HookedModel, windows: Iterable[Window]
    ) -> Iterator[tuple[Window, Float[Tensor, "token unit"]]]:
        """Lazily, so that only a few windows are held at once."""
        return read_together(model, [self], windows)

    def request(self, length: int) -> Activation:
        positions = tuple(range(length))
        return Activation(self.site, (self.layer,), positions, False, self.through, len(self.units))


def read_together(
    model: HookedModel, readers: Sequence[TokenReader], windows: Iterable[Window]
) -> Iterator[tuple[Window, Float[Tensor, "token unit"]]]:
    """The units of several readers side by side, from one run of each window."""
    asked, kept = tee(windows)
    requests = (
        Request(w.tokens, reads=tuple(reader.request(len(w.tokens)) for reader in readers))
        for w in asked
    )
    for parts, window in zip(model.run(requests), kept, strict=True):
        values = (torch.cat(parts, dim=-1) if len(parts) > 1 else parts[0])[0]
        # A finite sum settles it quickly. An infinite one may be only an overflow.
        if not (values.sum().isfinite() or values.isfinite().all()):
            raise MechkitError(
                f"Row {window.row + 1} gives NaN or infinity. Use float32 or bfloat16."
            )
        yield window, values


def of_units(model: HookedModel, site: Any, layer: int | None, units: Layers) -> TokenReader:
    """Neurons or other columns of a site. Where the site has heads, the units are those."""
    if (sae := as_dictionary(site)) is not None:
        layer, chosen = sae.own_layer(layer), parse_layers(units, sae.n_features, "feature")
        sae.first_use(model)
        features = lambda x: sae.coder.encode(x)[:, chosen]  # noqa: E731
        return TokenReader(
            sae.site, layer, features, "feature", "activation", chosen, dictionary=sae
        )
    name, named_layer = parse_sites(site)[0]
    if layer is None and named_layer is None and name != "final_norm":
        raise MechkitError("Say which layer to read, as in layer=6.")
    (site, layer), *others = model.cells(site, 0 if layer is None else layer)
    if others or site == "pattern":
        raise MechkitError("Name one site and one layer. For attention, use mk.attention.")
    if site in HEAD_SITES:
        count = len(model.head_columns(site, layer))
        chosen = parse_layers(units, count, "head")
        sizes = partial(_head_sizes, count, chosen)
        return TokenReader(
            site, layer, sizes, "head", f"norm of {site.replace('head', 'output')}", chosen
        )
    what = {"neuron": "neuron", "router": "expert"}.get(site, "dimension")
    chosen = parse_layers(units, width := model.site_width(site, layer), what)
    columns = None if len(chosen) == width else lambda x: x[:, chosen]
    return TokenReader(site, layer, columns, what, "activation", chosen)


def of_source(model: HookedModel, source: Any) -> TokenReader:
    """A direction, or whatever has a `token_reader`, such as a probe."""
    if hasattr(source, "token_reader"):
        return source.token_reader(model)
    if not isinstance(source, Direction):
        raise MechkitError(
            f"Tokens are read along a direction or by a probe, and this is a "
            f"{type(source).__name__}. For a vector, use mk.Direction.of(vector, layer=...)."
        )
    check_edits(model, [edit := Add(source, at="all")])
    ((site, layer, _),), unit = edit.places(model), torch.tensor(source.unit, device="cpu")[:, None]
    along = lambda x: x @ unit.to(x)  # noqa: E731
    return TokenReader(site, layer, along, "direction", "projection", direction=source)


def unit_name(described: Mapping[str, Any], unit: int | None) -> str:
    """Such as "Neuron 3 of layer 6", from what `TokenReader.describe` gave."""
    what, site = described["what"], described["site"]
    name = what.capitalize() + (f" {unit}" if what not in ("direction", "probe") else "")
    return f"{name} {'of' if what == site else f'at {site},'} layer {described['layer']}"


def _head_sizes(count: int, chosen: list[int], x: Tensor) -> Tensor:
    return x.unflatten(1, (count, -1))[:, chosen].norm(dim=-1)
