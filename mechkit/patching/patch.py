"""`mk.patch`: a map of what each layer, token or head carries."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pandas as pd

from mechkit.data.spelling import Speller
from mechkit.data.task import TaskLike
from mechkit.hooks import HookedModel
from mechkit.hooks.request import Put, Write
from mechkit.hooks.sites import HEAD_SITES, Layers, parse_sites
from mechkit.interchange.attribution import AttributionPatching
from mechkit.interchange.effects import Effects
from mechkit.interchange.experiment import Experiment, Sweeper, pairs_checkpoint
from mechkit.interchange.grid import BY, Grid, Where, checked_cells, make_grid
from mechkit.interchange.patcher import Method, Patcher, Patches, Raw, exact
from mechkit.interchange.trial import Cell, Trial
from mechkit.messages import MechkitError, choose, notice
from mechkit.metrics.built_in import MetricLike
from mechkit.metrics.measurement import Values
from mechkit.options import PatchOptions
from mechkit.patching.features import feature_map
from mechkit.patching.paths import Paths, parse_receivers
from mechkit.patching.result import PatchMap, UnitMap
from mechkit.results.verbs import verb
from mechkit.runtime.memory import free_memory
from mechkit.sae.dictionary import Dictionary
from mechkit.sae.files import as_dictionary

COMPLETE_WITHIN = 0.1


@verb("Patching and circuits")
def patch(
    model: HookedModel | str,
    pairs: TaskLike,
    *,
    site: str | Dictionary = "resid_pre",
    by: str | None = None,
    layers: Layers = "all",
    heads: Layers = "all",
    units: Layers = "all",
    at: Where = None,
    window: int = 1,
    corruption: str = "pair",
    metric: MetricLike | Sequence[MetricLike] = "logit_diff",
    method: str = "exact",
    steps: int = 1,
    confirm: int = 0,
    to: str | Sequence[str] = "logits",
    control: int = 3,
    checkpoint: str | Path | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    **options: Unpack[PatchOptions],
) -> PatchMap:
    """Map by activation patching how much of clean minus corrupt each layer, token or head carries.

    Each cell of the map is patched in turn.

    Args:
        site: What is patched: one of `model.sites`, or a dictionary from `mk.load_sae`.
        by: position, head, span, "head,position", "head,span", layer, or unit for single neurons.
            By default, head for a site that has heads and otherwise position. With a dictionary
            as the site, feature.
        metric: logit_diff, margin, probability, log_probability, token_sets, kl, loss or a
            function; or several.
        mode: "denoise" puts clean values into the corrupted run, and "noise" the reverse. By
            default denoise, unless the corruption is mean or zero.
        seed: Of a built-in task, the choice of donors, the noise and the resampling.

    Notes:
        A cell is named `(layer, position)`, `(layer, head)`, `(layer, "S2")` and so on. By span,
        the rest are `last` and `other`, and `S1+1` is the token after a span. Chosen heads or
        positions that have no axis are patched together. A `window` is centred on its layer. A map
        has at most 100,000 cells. `edits` cannot go with `donors`, nor an edit of the residual with
        a path.

        - Corruptions. "resample" takes the clean prompt of a row from another group. "noise" adds
          Gaussian noise to the embeddings of the first span, one draw for each pair. "mean" and
          "zero" ablate, and an effect of 1 is then what ablating the site everywhere does, so two
          sites are not on one scale. For the mean, a shared start is averaged in place, and other
          tokens by their distance from the end.
        - `donors` must be of the same weights and prompt format, and but for "mean" must hold the
          donors' prompts. A path also needs `attn_out` or `mlp_out` in it, and integrated gradients
          `resid_pre` at layer 0. `corrupt_model` runs in one process.
        - Metrics but `margin` and `loss` read where the answers part, so a start that they share
          counts as prompt. Answers that also differ after that are read whole by `logit_diff` and
          `probability`; attribution, a path to the logits, circuits and subspaces refuse them. A
          success beats the wrong answer, by `margin` or `token_sets` if measured and else by logit;
          with no wrong answer it is the likeliest token. Clean may lie below corrupt only on `kl`,
          or on a function of yours if the answer wins more often on clean prompts.
        - Lengths. Positions are the clean prompt's, and a start that a pair shares stays in place.
          `align="spans"` matches spans by name, and the stretches between them from their ends;
          give a span's other words in a column such as `corrupt_subject`. A token with no
          counterpart is not patched. Among pairs of several lengths, positions count from the end,
          and a cell rests on the `pairs` that reach it. A `pattern` needs prompts of one length.
        - `p` flips the sign of each group's change: all patterns up to 12 groups, and 4,095 beyond.
          `p_adjusted` is a step-down maximum (Westfall and Young 1993). Flips assume symmetry, so
          one loud, skewed cell would pass too often; each must pass a studentized bootstrap too, at
          0.05 for `p` and 0.01 for `p_adjusted`. By unit, only the 512 largest have bootstrap
          intervals, and the rest Student's.
        - There is no mismatched control for an ablation or a single group, and with "resample" it
          needs denoising and a third group. Under attribution it is estimated too.
        - Attribution takes no window on the residual, `kl` in noising needs `steps`, and a function
          must return a tensor. With `steps` and an ablation, each layer goes from the ablated value
          to its own, and its estimates should sum to its whole ablation, which is checked. So
          `site="resid_pre", layers=0` attributes the input tokens.
        - A path starts at `head`, `attn_out`, `mlp_out` or `neuron`. Under grouped-query attention,
          k and v are numbered by their own, fewer heads. On a path map, `.patch` gives the effect
          by all paths.

    Example:
        >>> from mechkit import patching
        >>> found = mk.patch(model, patching.ioi(2), site="head", layers=9, at="last", control=0)
        >>> found.values.shape, int(found.values.argmax())  # head 9.9 is a name mover
        ((1, 12), 9)
    """
    dictionary, receivers = as_dictionary(site), parse_receivers(to)
    choose(method, ("exact", "attribution", "path"), "method")
    if (method != "attribution" and (steps != 1 or confirm)) or (method != "path" and receivers):
        raise MechkitError('steps and confirm go with method="attribution", and to with "path".')
    if dictionary or by == "feature":
        unused = (by or "feature", heads, window, method)
        if dictionary is None or unused != ("feature", "all", 1, "exact"):
            raise MechkitError(
                'by="feature" goes with a dictionary as the site, and patches each one exactly. '
                "It takes no heads, window or method."
            )
        by, site, layers = "feature", dictionary.site, dictionary.own_layer(layers)
    assert isinstance(site, str)
    by = by or ("head" if parse_sites(site)[0][0] in HEAD_SITES else "position")
    by = choose(by.lower().replace(" ", ""), (*BY, "feature"), 'value of "by"')
    experiment = Experiment.of(model, pairs, metric, {**options, "corruption": corruption})
    if "span" in by and experiment.setup.spans:
        experiment = replace(experiment, setup=replace(experiment.setup, align="spans"))
    patcher = experiment.patcher(dictionary=dictionary)
    model, setup, made = experiment.model, patcher.setup, patcher.pairs
    part: dict[str, Any] = {"layers": layers, "heads": heads, "units": units}
    grid = make_grid(model, made.pairs, site=site, by=by, at=at, window=window, **part)
    _check_memory(patcher, grid)
    if setup.corrupt_model and (workers or scheduler or steps > 1):
        raise MechkitError("Two models run in this process, without steps. Leave those out.")
    run: Method = exact
    if method == "attribution":
        run = estimate = AttributionPatching(steps)
        estimate.check(patcher, grid.site, window)
    elif method == "path":
        run = paths = Paths(tuple(checked_cells(model, made.pairs, receivers)))
        paths.check(patcher, grid.site, window)
    made.items.join.run(model)

    patches = [grid.cells(entry) for entry in grid.entries()]
    first = next(filter(None, patches))  # where layers differ in their heads, some are empty
    settings: dict[str, Any] = {"site": grid.site, "by": by, "at": at, "window": window}
    settings |= {"method": method, "steps": steps, "confirm": confirm, "to": to, "control": control}
    identity = [settings, dictionary and dictionary.stored.checksum]
    saved = pairs_checkpoint(checkpoint, patcher, first[0], cells=patches, settings=identity)
    sweeper = Sweeper(patcher, workers, scheduler, saved)
    if dictionary:
        return feature_map(patcher, dictionary, grid, partial(_sweep, sweeper), control=control > 0)
    raw = _sweep(sweeper, patches, run)
    effects = Effects.of(raw, setup.metric, made.groups, mode=setup.mode, seed=setup.seed)
    sizes = abs(effects.shown.values)
    largest = [i for i in np.argsort(-sizes, kind="stable") if sizes[i] > 0]
    extras = {}
    if confirm > 0 and largest:
        extras["exact"] = _some(patcher, patches, largest[:confirm])
    if control > 0 and largest and patcher.can_mismatch(first):
        # An estimate from a stranger's donors would be too far from its own run to be trusted.
        how: Any = {"method": exact if method == "attribution" else run, "mismatched": True}
        extras["mismatched"] = _some(patcher, patches, largest[:control], **how)
    longest = max(made.pairs, key=lambda pair: len(pair.clean.stem))
    again = {**options, "edits": setup.edits, "corrupt_model": setup.corrupt_model}
    again |= {**settings, **part, "corruption": corruption}
    if (
        steps > 1
        and setup.ablates
        and (at, str(heads), str(units), window) == (None, "all", "all", 1)
    ):
        _check_completeness(patcher, grid, effects)
    return (UnitMap if by == "unit" else PatchMap)(
        table=pd.DataFrame(),
        manifest=patcher.describe("patch", **settings, labelled_by=longest.index),
        grid=grid,
        **PatchMap.fields_of(patcher, raw, method),
        tokens=Speller(model.tokenizer)(longest.clean.stem),
        extras=extras,
        noise_floor=_noise_floor(patcher, grid),
        _remake=partial(patch, model, pairs=made.task, **again),
    ).with_metric(setup.metric)


def _check_memory(patcher: Patcher, grid: Grid) -> None:
    pairs = patcher.pairs.pairs
    longest = max(len(pair.clean.stem) for pair in pairs)
    donors = 2 * longest * len(grid.axes["layer"]) * patcher.model.site_width(grid.site)
    results = 16 * len(pairs) * np.prod(grid.shape) * (1 + len(patcher.setup.metrics))
    if (need := 4 * (donors + results)) > (free := free_memory()):
        raise MechkitError(
            f"This map needs about {need / 2**30:,.1f} GiB of memory, and {free / 2**30:,.1f} are "
            "free. Use fewer pairs, or ask for a part of it with layers, heads or at."
        )


def _sweep(sweeper: Sweeper, patches: Patches, method: Method) -> Raw:
    """Only exact patches cost no more for being run a few at a time."""
    rows = range(len(sweeper.patcher.pairs.pairs))
    count = len(patches) if method is exact else None
    return sweeper.run("Patching", partial(_shard, patches, method), rows, count)


def _shard(patches: Patches, method: Method, patcher: Patcher, rows: list[int], some: slice) -> Raw:
    return patcher.sweep(patches[some], method=method, only=rows)


def _some(patcher: Patcher, patches: Patches, chosen: list[int], **how: Any) -> Raw:
    """Some of the patches run again in another way, with NaN for the rest."""
    return patcher.sweep([patches[index] for index in chosen], **how).among(chosen, len(patches))


def _check_completeness(patcher: Patcher, grid: Grid, effects: Effects) -> None:
    """Integrated gradients from an ablation sum to that of the whole layer, given enough steps."""
    layers, setup = grid.axes["layer"], patcher.setup
    raw = patcher.sweep([[Cell(grid.site, layer)] for layer in layers])
    whole = Effects.of(raw, setup.metric, effects.groups, mode=setup.mode, seed=setup.seed).moved
    sums = np.nansum(effects.moved.reshape(*whole.shape, -1), axis=-1).mean(0)
    whole = whole.mean(0)
    worst = int(abs(sums - whole).argmax())
    if abs(sums - whole)[worst] > COMPLETE_WITHIN * abs(whole).max():
        notice(
            f"In layer {layers[worst]} the estimates sum to {sums[worst]:.3g}, and ablating it "
            f"whole moves the metric by {whole[worst]:.3g}. More steps bring them closer, unless a "
            'norm makes a jump at zero: then use corruption="mean", or exact patches.'
        )


def _noise_floor(patcher: Patcher, grid: Grid) -> dict[str, float]:
    """Half precision drifts with the shape of a batch. A self-patch shows by how much."""
    if patcher.model.dtype.itemsize >= 4:
        return {}
    spot = (grid.site, grid.axes["layer"][0])

    def self_patch(patcher: Patcher, trials: list[Trial], _: Patches) -> list[Values]:
        writes = ([(Write(*spot, t.places(0), Put(t.own[spot])),)] for t in trials)
        return patcher.evaluate(trials, writes)

    raw = patcher.sweep(
        [[Cell(*spot)]], method=self_patch, only=range(min(8, len(patcher.pairs.pairs)))
    )
    base = raw.corrupt if patcher.setup.denoises else raw.clean
    return {n: float(abs(raw.patched[n][:, 0] - base[n]).max()) for n in patcher.setup.metrics}
