"""The nodes of one prompt's graph, and runs of the prompt in which some are changed."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechkit.hooks import HookedModel
from mechkit.hooks.linear import OUTPUT
from mechkit.hooks.request import Activation, Function, Put, Request, Shift, Spot, Write
from mechkit.hooks.sites import ATTENTION_SITES, STAGES
from mechkit.messages import MechkitError
from mechkit.metrics.gradients import GradientRun, metric_gradients
from mechkit.metrics.measurement import Measurement
from mechkit.runtime.progress import progress
from mechkit.sae.dictionary import Dictionary, change_features

ByUnit = Float[Tensor, "token unit size"]
Writes = tuple[Write, ...]


@dataclass(frozen=True, eq=False)
class Units:
    """The `count` equal slices of a site in one layer: its neurons, its heads, or the whole."""

    name: str  # neuron, head or feature; or token or output, at the graph's two ends
    site: str
    layer: int
    count: int = 1

    @property
    def spot(self) -> Spot:
        return self.site, self.layer

    @property
    def order(self) -> tuple[int, int]:
        return (-1, 0) if self.name == "token" else (self.layer, STAGES[self.site])

    def values(self, x: Tensor) -> ByUnit:
        return x.unflatten(1, (self.count, -1))

    def slopes(self, x: Tensor, gradient: Tensor) -> ByUnit:
        """From the gradient at the site, that in `values`."""
        return self.values(gradient)

    def held(self, x: Tensor) -> Tensor:
        """The part of `x` that all the units together make up."""
        return x

    def write(
        self, position: int, units: Sequence[int], values: Float[Tensor, "unit size"]
    ) -> Write:
        size = values.shape[1]
        ranges = [range(unit * size, (unit + 1) * size) for unit in units]
        columns = ranges[0] if len(ranges) == 1 else tuple(c for some in ranges for c in some)
        return Write(*self.spot, (position,), Put(values.flatten()), columns)


@dataclass(frozen=True, eq=False, kw_only=True)
class FeatureUnits(Units):
    """A dictionary's features. Changing one keeps the others, and the error term."""

    dictionary: Dictionary

    def values(self, x: Tensor) -> ByUnit:
        return self.dictionary.coder.encode(x)[..., None]

    def slopes(self, x: Tensor, gradient: Tensor) -> ByUnit:
        coder = self.dictionary.coder
        return (gradient * coder.stretch(x) @ coder.decoder.T)[..., None]

    def held(self, x: Tensor) -> Tensor:
        coder = self.dictionary.coder
        return (coder.encode(x) * coder.stretch(x)) @ coder.decoder

    def write(
        self, position: int, units: Sequence[int], values: Float[Tensor, "unit size"]
    ) -> Write:
        put = partial(change_features, list(units), values[:, 0].to, self.dictionary.coder)
        return Write(*self.spot, (position,), Function(put))


class TracedNode(NamedTuple):
    units: Units
    position: int
    unit: int = 0


def units_of(model: HookedModel, dictionaries: Sequence[Dictionary]) -> list[Units]:
    """Every layer's heads and neurons, where the model has them, and each dictionary's features."""
    found = [
        Units(
            site,
            site,
            layer,
            len(model.head_columns(site, layer))
            if site == "head"
            else model.site_width(site, layer),
        )
        for site in OUTPUT
        if {site, OUTPUT[site]} <= set(model.sites)
        for layer in model.layers_of(site)
    ]
    for one in dictionaries:
        if one.site in (*ATTENTION_SITES, "final_norm"):
            raise MechkitError(
                f"{one.name} reads {one.site}, which writes nothing to the residual."
            )
        if any(units.name == "feature" and units.layer == one.layer for units in found):
            raise MechkitError(f"Two dictionaries read layer {one.layer}. Give one for each layer.")
        found.append(FeatureUnits("feature", one.site, one.layer, one.n_features, dictionary=one))
    if not found:
        raise MechkitError(
            f"{model.name} has no heads or neurons that add to its residual. Use mk.patch, or give "
            "dictionaries."
        )
    return sorted(found, key=lambda units: units.order)


class PromptRuns:
    """One prompt and its metric. Nodes lie at `positions`."""

    def __init__(
        self, model: HookedModel, measurement: Measurement, positions: Sequence[int]
    ) -> None:
        self.model, self.measurement, self.positions = model, measurement, tuple(positions)
        self.prompt, self.metric = measurement.example.prompt, measurement.metrics[0].name
        self.every = tuple(range(len(self.prompt.stem)))
        self._clean: dict[Spot, Tensor] = {}
        self._values: dict[Units, Tensor] = {}

    def clean(self, spot: Spot) -> Float[Tensor, "token width"]:
        """The unchanged run at a spot. A site is read in many layers at once."""
        if spot not in self._clean:
            layers = next(run for run in self.model.alike(spot[0]) if spot[1] in run)
            read = Activation(spot[0], layers, self.every)
            ((by_layer,),) = self.model.run([Request(self.prompt.stem, (), (read,))], remember=True)
            self._clean |= {(spot[0], layer): x for layer, x in zip(layers, by_layer, strict=True)}
        return self._clean[spot]

    def values(self, units: Units) -> ByUnit:
        if units not in self._values:
            self._values[units] = units.values(self.clean(units.spot))
        return self._values[units]

    def value(self, node: TracedNode) -> Float[Tensor, "size"]:
        return self.values(node.units)[node.position, node.unit]

    def size(self, node: TracedNode) -> float:
        """A neuron's or a feature's activation, and the length of any other node's."""
        value = self.value(node)
        return float(value.norm() if len(value) > 1 else value)

    @cached_property
    def baseline(self) -> float:
        return float(self.measure([()])[0])

    def measure(self, runs: Sequence[Writes], label: str = "Ablating") -> np.ndarray:
        """The metric under each set of writes."""
        requests = (r for writes in runs for r in self.measurement.requests(self.prompt, writes))
        answered, found = self.model.run(requests, remember=True), []
        with progress(label, len(runs)) as advance:
            for _ in runs:
                found.append(float(self.measurement.take(answered, 1)[self.metric][0]))
                advance(1)
        return np.array(found)

    def setting(self, values: Mapping[TracedNode, Tensor]) -> Writes:
        together: dict[tuple[Units, int], list[TracedNode]] = defaultdict(list)
        for node in values:
            together[node.units, node.position].append(node)
        return tuple(
            units.write(position, [n.unit for n in nodes], torch.stack([values[n] for n in nodes]))
            for (units, position), nodes in together.items()
        )

    def ablating(self, nodes: Iterable[TracedNode]) -> Writes:
        return self.setting({node: 0 * self.value(node) for node in nodes})

    def restoring(self, nodes: Iterable[TracedNode]) -> Writes:
        return self.setting({node: self.value(node) for node in nodes})

    def estimates(self, kinds: Sequence[Units], steps: int) -> list[Float[Tensor, "token unit"]]:
        """Each node's integrated gradient, as its layer's units grow together from zero."""

        def run(units: Units, share: float) -> GradientRun:
            less = (share - 1) * units.held(self.clean(units.spot))[list(self.positions)]
            write = Write(*units.spot, self.positions, Shift(less))
            return GradientRun(
                self.measurement, self.prompt, (write,), [units.spot], self.positions
            )

        found, shares = [], (np.arange(steps) + 0.5) / steps
        with progress("Screening", len(kinds)) as advance:
            for units in kinds:  # one layer at a time, so that the layers below it are skipped
                slopes = metric_gradients(self.model, self.metric, [run(units, s) for s in shares])
                mean = torch.zeros_like(x := self.clean(units.spot))
                mean[list(self.positions)] = torch.stack([by[units.spot] for by, _ in slopes]).mean(
                    0
                )
                found.append((self.values(units) * units.slopes(x, mean)).sum(-1))
                advance(1)
        return found

    def slopes(self, kinds: Iterable[Units]) -> dict[Units, ByUnit]:
        """The metric's gradient in each node's value, in the unchanged run."""
        spots = list(dict.fromkeys(units.spot for units in kinds))
        run = GradientRun(self.measurement, self.prompt, (), spots, self.every)
        ((gradients, _),) = metric_gradients(self.model, self.metric, [run])
        return {u: u.slopes(self.clean(u.spot), gradients[u.spot]) for u in kinds}
