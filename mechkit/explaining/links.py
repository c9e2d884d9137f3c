"""The edges of one prompt's graph: what one node adds to the residual, as another reads it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor

from mechkit.explaining.nodes import PromptRuns, TracedNode, Units
from mechkit.hooks.linear import OUTPUT
from mechkit.hooks.request import Activation, Request, Shift, Spot, Write
from mechkit.hooks.sites import STAGES

ATTENDING = ("head", "attn_out")  # the sites that read other tokens' residuals too


class Cut(NamedTuple):
    """An edge, and its target's value without it."""

    source: int
    target: int
    value: Tensor


def written_by(runs: PromptRuns, nodes: Sequence[TracedNode]) -> list[Tensor]:
    """What the residual loses at once when each node is ablated."""
    by_units: dict[Units, list[TracedNode]] = defaultdict(list)
    for node in nodes:
        by_units[node.units].append(node)
    found: dict[TracedNode, Tensor] = {}
    for units, some in by_units.items():
        spot = OUTPUT.get(units.site, units.site), units.layer
        changed = _values_under(runs, spot, [(runs.ablating([n]), (n.position,)) for n in some])
        found |= {
            n: runs.clean(spot)[n.position] - x[0] for n, x in zip(some, changed, strict=True)
        }
    return [found[node] for node in nodes]


def edges_of(
    runs: PromptRuns, nodes: Sequence[TracedNode], written: Sequence[Tensor], count: int
) -> pd.DataFrame:
    """The `count` largest by their estimate, with each node's largest in and out, all ablated.

    The last of `nodes` is the output, and an edge names its ends by their numbers among them.
    """
    cuts = list(_cuts(runs, nodes, written))
    slopes = runs.slopes({nodes[cut.target].units for cut in cuts}) if cuts else {}

    def estimate(cut: Cut) -> float:
        node = nodes[cut.target]
        return float((runs.value(node) - cut.value) @ slopes[node.units][node.position, node.unit])

    table = pd.DataFrame(
        [(cut.source, cut.target, estimate(cut)) for cut in cuts],
        columns=["source", "target", "estimate"],
    ).sort_values("estimate", key=abs, ascending=False, kind="stable")
    largest = np.arange(len(table)) < count
    table = table[largest | ~table["source"].duplicated() | ~table["target"].duplicated()]
    sets = [runs.setting({nodes[cuts[n].target]: cuts[n].value}) for n in table.index]
    table = table.assign(effect=runs.baseline - runs.measure(sets, "Ablating edges"))
    return table.sort_values("effect", key=abs, ascending=False, kind="stable", ignore_index=True)


def _cuts(
    runs: PromptRuns, nodes: Sequence[TracedNode], written: Sequence[Tensor]
) -> Iterator[Cut]:
    """Each target's layer is run once for each source, on a residual that lacks what that wrote."""
    for units in dict.fromkeys(node.units for node in nodes if node.units.name != "token"):
        targets = [index for index, node in enumerate(nodes) if node.units is units]
        read = _reads(units, "resid_mid" in runs.model.sites)
        reached = {
            source: [t for t in targets if _reaches(node.position, nodes[t])]
            for source, node in enumerate(nodes[:-1])
            if node.units is not units and node.units.order <= (read[1], STAGES[read[0]])
        }
        reached = {source: some for source, some in reached.items() if some}
        gains = {source: runs.model.carried(nodes[source].units.spot, read) for source in reached}
        asked = [
            (
                (Write(*read, (nodes[source].position,), Shift(-gains[source] * written[source])),),
                tuple(nodes[target].position for target in some),
            )
            for source, some in reached.items()
        ]
        for (source, some), x in zip(
            reached.items(), _values_under(runs, units.spot, asked), strict=True
        ):
            for target, values in zip(some, units.values(x), strict=True):
                yield Cut(source, target, values[nodes[target].unit].clone())


def _reads(units: Units, sequential: bool) -> Spot:
    """The residual from which these units are computed."""
    if units.site.startswith("resid"):
        return units.spot
    return "resid_mid" if sequential and units.site not in ATTENDING else "resid_pre", units.layer


def _reaches(position: int, target: TracedNode) -> bool:
    return position == target.position or (
        target.units.site in ATTENDING and position < target.position
    )


def _values_under(
    runs: PromptRuns, spot: Spot, asked: Sequence[tuple[tuple[Write, ...], tuple[int, ...]]]
) -> Iterator[Tensor]:
    """For each set of writes, the spot's values at some positions."""
    requests = (
        Request(runs.prompt.stem, writes, (Activation(spot[0], spot[1:], positions),))
        for writes, positions in asked
    )
    return (x[0] for (x,) in runs.model.run(requests, remember=True))
