"""Runs patches on pairs, and keeps their baselines and donors from one call to the next."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, product
from typing import Any

import numpy as np
import torch

from mechkit.hooks import HookedModel
from mechkit.hooks.request import Activation, Put, Request, Spot, Write
from mechkit.hooks.site_edits import may_change
from mechkit.interchange import donors
from mechkit.interchange.alignment import counterparts
from mechkit.interchange.pairs import Pair, Pairs
from mechkit.interchange.setup import Setup
from mechkit.interchange.success import TOP, Success
from mechkit.interchange.trial import Cell, Run, Trial
from mechkit.messages import MechkitError
from mechkit.metrics.built_in import TopTokens
from mechkit.metrics.measurement import Measurement, Values, need_one_token, references
from mechkit.results import new_manifest

FLOATS_HELD = 2**27  # of donors, for the pairs that are worked on together
TOKENS_HELD = 2048

Patches = Sequence[Sequence[Cell]]  # the cells of each patch are patched together
Asked = tuple[HookedModel, Request]
Method = Callable[["Patcher", list[Trial], Patches], list[Values]]


@dataclass(frozen=True, eq=False)
class Raw:
    """Each pair's values, by name: [pair, patch] when patched, and [pair] for the two baselines."""

    patched: dict[str, np.ndarray]  # NaN where a pair has no such token
    clean: dict[str, np.ndarray]
    corrupt: dict[str, np.ndarray]

    @classmethod
    def of(cls, trial: Trial, values: Values) -> "Raw":
        """One pair's row."""
        patched = {name: value.float().numpy()[None].copy() for name, value in values.items()}
        ends = ({n: v[[i]].float().numpy() for n, v in trial.baselines.items()} for i in (0, 1))
        return cls(patched, *ends)

    def among(self, places: Sequence[int] | np.ndarray, count: int) -> "Raw":
        """These patches at `places` among `count`, with NaN for the rest."""
        patched = {n: np.full((len(x), count), np.nan, np.float32) for n, x in self.patched.items()}
        for name, values in self.patched.items():
            patched[name][:, places] = values
        return replace(self, patched=patched)

    def arrays(self) -> dict[str, np.ndarray]:
        """As a checkpoint keeps it."""
        return {f"{run}/{n}": x for run, values in vars(self).items() for n, x in values.items()}

    @classmethod
    def of_arrays(cls, arrays: dict[str, np.ndarray]) -> "Raw":
        runs: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
        for key, array in arrays.items():
            run, name = key.split("/", 1)
            runs[run][name] = array
        return cls(**runs)

    @classmethod
    def beside(cls, parts: Sequence["Raw"]) -> "Raw":
        """The same pairs, with the patches of all `parts`."""
        patched = {n: np.hstack([part.patched[n] for part in parts]) for n in parts[0].patched}
        return replace(parts[0], patched=patched)

    @classmethod
    def joined(cls, parts: Sequence["Raw"]) -> "Raw":
        """The same patches, with the pairs of all `parts`."""
        each = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*({n: np.concatenate([d[n] for d in run]) for n in run[0]} for run in each))


def exact(patcher: "Patcher", trials: list[Trial], patches: Patches) -> list[Values]:
    """Run each patch."""
    return patcher.evaluate(trials, (trial.each_writes(patcher.model, patches) for trial in trials))


def unpatched(patcher: "Patcher", trials: list[Trial], _: Patches) -> list[Values]:
    """Run nothing but the baselines."""
    return patcher.evaluate(trials, ([()] for _ in trials))


class Patcher:
    def __init__(self, model: HookedModel, pairs: Pairs, setup: Setup, *, top: int = 0) -> None:
        self.pairs, self.setup, self.top = pairs, setup, top
        self.models = model, setup.corrupt_model or model  # of the clean and the corrupted run
        self.model: HookedModel = self.models[setup.denoises]  # the one that is patched
        self._donor_cache = None if setup.donors is None else donors.DonorCache(setup.donors)
        self._epochs: list[int] = []  # of the models, when what is kept here was computed
        self._trials: dict[tuple[tuple[int, ...], bool, tuple[str, ...]], list[Trial]] = {}

    def sweep(
        self,
        patches: Patches,
        *,
        method: Method = exact,
        mismatched: bool = False,
        only: Iterable[int] | None = None,
    ) -> Raw:
        """Apply each patch to each pair, or to those in `only`."""
        spots = sorted({(cell.site, cell.layer) for cells in patches for cell in cells})
        parts = []
        for trials in self.batches(spots, mismatched=mismatched, only=only):
            for trial, values in zip(trials, method(self, trials, patches), strict=True):
                parts.append(Raw.of(trial, values))
                absent = [not trial.reaches(cells) for cells in patches]
                for value in parts[-1].patched.values():
                    value[0, absent] = np.nan
        return Raw.joined(parts)

    def batches(
        self, spots: list[Spot], *, mismatched: bool = False, only: Iterable[int] | None = None
    ) -> Iterator[list[Trial]]:
        """As many pairs at a time as fit, with their baselines and their values at `spots`."""
        for model in self.models:
            model.fit_patterns(self.pairs.longest)
        self._follow_model()
        sites = tuple(sorted({site for site, _ in spots}))
        if "pattern" in sites:
            self._check_patterns()
        for chunk in self._chunks(range(len(self.pairs.pairs)) if only is None else only, spots):
            key = (tuple(chunk), mismatched, sites if self.setup.ablates else ())
            if key not in self._trials:
                self._trials = {k: v for k, v in self._trials.items() if k[0] == key[0]}
                self._trials[key] = self._begin(chunk, mismatched, spots)
            self.fetch(self._trials[key], [*spots, *self.routers])
            yield self._trials[key]

    @cached_property
    def routers(self) -> list[Spot]:
        """Those that keep the base run's weights under a patch."""
        if self.setup.routing == "free":
            return []
        self.need_one_token("frozen routing")
        return [("router", layer) for layer in self.model.layers_of("router")]

    def need_one_token(self, what: str) -> None:
        """Refuse answers that `what`, which reads one position, could read only a part of."""
        examples = (pair.example for pair in self.pairs.pairs)
        need_one_token(self.model, examples, self.setup.metrics.values(), what)

    def describe(
        self, verb: str, rows: np.ndarray | slice = slice(None), /, **more: Any
    ) -> dict[str, Any]:
        """The manifest of a result on these `rows`."""
        task, groups = self.pairs.task, self.pairs.groups[rows]
        return new_manifest(
            verb,
            model=self.models[0].describe(),
            **{"clean": task.text, "corrupt": task.corrupt, "group": task.group},
            **{"answer": task.answer, "wrong": task.wrong},
            **self.setup.describe() | more,
            framing=self.pairs.items.prompter.describe(),
            pairs=len(groups),
            groups=len(set(groups)),
        )

    def decoded_prompts(self) -> list[str]:
        return [self.model.tokenizer.decode(pair.clean.stem) for pair in self.pairs.pairs]

    def refresh(self) -> None:
        """Look for changes to the models."""
        for model in dict.fromkeys(self.models):
            model.refresh()

    @property
    def current(self) -> bool:
        """Whether what was computed here still holds, as far as the last look can tell."""
        same = self._epochs == [model.epoch for model in self.models]
        return same and not may_change(self.setup.edits)

    def prepare(self, cells: Sequence[Cell]) -> None:
        """Run the baselines and donors that patches of `cells` will need, if all can be kept."""

        spots = [(cell.site, cell.layer) for cell in cells]
        if len(list(self._chunks(range(len(self.pairs.pairs)), spots))) == 1:
            for mismatched in {False, self.can_mismatch(cells)}:
                self.sweep([cells], method=unpatched, mismatched=mismatched)

    def patched_tokens(self, pair: Pair) -> int:
        """How many of a pair's tokens a patch can change."""
        self._follow_model()
        return len(self._trial(pair, False).live)

    def can_mismatch(self, cells: Iterable[Cell]) -> bool:
        """Whether other pairs have donors of their own that fit these cells."""
        fits = all(cell.site != "pattern" for cell in cells) or len(self._lengths) == 1
        return fits and self.pairs.partners is not None and not self.setup.ablates

    @cached_property
    def _lengths(self) -> set[int]:
        return {len(p.stem) for pair in self.pairs.pairs for p in (pair.clean, pair.corrupt)}

    def _check_patterns(self) -> None:
        """A pattern has a column for each key, so it fits only a prompt of its own length."""
        uneven = any(len(pair.clean.stem) != len(pair.corrupt.stem) for pair in self.pairs.pairs)
        if uneven or (self.setup.corruption == "mean" and len(self._lengths) > 1):
            raise MechkitError(
                "An attention pattern fits only a prompt of its own length, and these prompts "
                'differ in length. Even them out, or patch site="head".'
            )

    def evaluate(
        self, trials: list[Trial], writes: Iterable[Sequence[tuple[Write, ...]]]
    ) -> list[Values]:
        """The metrics of each trial's base run under each of its sets of writes."""
        plans = list(zip(trials, writes, strict=True))
        answered = self.model.run(
            (
                request
                for trial, sets in plans
                for patches in filter(None, sets)
                for request in trial.measurement.requests(
                    trial.base.prompt, trial.base.writes + trial.holding(self.routers, patches)
                )
            ),
            remember=True,
        )
        found = []
        for trial, sets in plans:
            base = [int(self.setup.denoises)] * len(sets)
            found.append({name: value[base] for name, value in trial.baselines.items()})
            if ran := [index for index, patches in enumerate(sets) if patches]:
                for name, value in trial.measurement.take(answered, len(ran)).items():
                    found[-1][name][ran] = value
        return found

    def fetch(
        self, trials: list[Trial], spots: Iterable[Spot], also: Sequence[Asked] = ()
    ) -> Iterator[tuple[torch.Tensor, ...]]:
        """See that each trial holds the base's and the donor's values at `spots`.

        Returns the answers to `also`, which share these runs where they have the same tokens.
        """
        missing = sorted(
            {s for s in spots for trial in trials if trial.live and s not in trial.own}
        )
        wanted = [
            (site, run)
            for site, spots in groupby(missing, lambda spot: spot[0])
            for run in self.model.alike(site, [layer for _, layer in spots])
        ]
        asked = []
        for trial in trials:
            if trial.live and missing:
                asked.append((trial.own, trial.base, trial.places(0)))
                if trial.donor and (self._donor_cache is None or trial.donor.writes):
                    asked.append((trial.given, trial.donor, trial.places(1)))
                else:
                    trial.given |= {
                        (site, layer): self._stored(trial, (site, layer), run)
                        for site, run in wanted
                        for layer in run
                    }
        requests = [
            (run.model, Request(run.prompt.stem, run.writes, reads))
            for _, run, at in asked
            for reads in [tuple(Activation(*spot, at) for spot in wanted)]
        ]
        answered = _answered([*requests, *also])
        for (held, _, _), answers in zip(asked, answered, strict=False):
            held.update(zip(missing, (x for by_layer in answers for x in by_layer), strict=True))
        return answered

    def _stored(self, trial: Trial, spot: Spot, beside: tuple[int, ...]) -> torch.Tensor:
        site, length = spot[0], len(trial.pair.clean.stem)
        if trial.donor and self._donor_cache:
            return self._donor_cache.of(trial.donor.prompt.stem, *spot)[list(trial.places(1))]
        if self.setup.corruption == "zero":
            return torch.zeros(1, 1, device="cpu").expand(length, self.model.site_width(*spot))
        if spot not in self._means:
            self._means |= donors.means(
                self.model, self.pairs.pairs, self._donor_cache, site, beside
            )
        return self._means[spot].at(length)

    def _follow_model(self) -> None:
        """Begin afresh on first use, and whenever the model or an edit may have changed."""
        if not self.current:
            if self._donor_cache:
                self._donor_cache.check(self.model)
            self._trials = {}
            self._means: dict[Spot, donors.Mean] = {}
            pairs, setup = self.pairs.pairs, self.setup
            self._noise: list[tuple[Write, ...]] = [()] * len(pairs)
            if setup.corruption == "noise":
                drawn = donors.noise(self.model, pairs, setup.spans[0], setup.noise, setup.seed)
                self._noise = [(write,) for write in drawn]
            self._epochs = [model.epoch for model in self.models]

    def _chunks(self, indices: Iterable[int], spots: list[Spot]) -> Iterator[list[int]]:
        per_token = sum(self.model.site_width(site) for site, _ in spots)
        room = min(TOKENS_HELD, FLOATS_HELD // per_token)
        chunk: list[int] = []
        held = 0
        for index in indices:
            length = 2 * len(self.pairs.pairs[index].clean.stem)
            if chunk and held + length > room:
                yield chunk
                chunk, held = [], 0
            chunk.append(index)
            held += length
        yield chunk

    def _runs(self, pair: Pair) -> list[tuple[Run, dict[int, int]]]:
        """The base run and the donor's, each with where the clean positions lie in it."""
        writes, unmoved = (
            self._noise[pair.index] + pair.corrupt_writes,
            {p: p for p in pair.matched},
        )
        clean = Run(self.models[0], pair.clean, pair.clean_writes), unmoved
        corrupt = Run(self.models[1], pair.corrupt, writes), pair.matched
        return [corrupt, clean] if self.setup.denoises else [clean, corrupt]

    def _trial(self, pair: Pair, mismatched: bool) -> Trial:
        partners = self.pairs.partners
        giver = self.pairs.pairs[partners[pair.index]] if mismatched and partners else pair
        (base, into), (donor, out_of) = self._runs(pair)[0], self._runs(giver)[1]
        sources = {p: p for p in into} if giver is pair else counterparts(pair.clean, giver.clean)
        links = {p: (into[p], out_of[sources[p]]) for p in into if sources.get(p) in out_of}
        metrics = [*self.setup.metrics.values(), Success.beside(self.setup.metrics)]
        if self.top:
            metrics.append(TopTokens(TOP, self.top))
        measurement = Measurement(pair.example, tuple(metrics))
        return Trial(pair, base, None if self.setup.ablates else donor, links, measurement)

    def _begin(self, chunk: list[int], mismatched: bool, spots: list[Spot]) -> list[Trial]:
        """Trials with their baselines. An ablation's corrupted run has each whole site ablated."""
        model, other = self.models
        trials = [self._trial(self.pairs.pairs[index], mismatched) for index in chunk]
        compared = any(metric.needs_reference for metric in self.setup.metrics.values())
        if compared or not self.pairs.task.has_answers:
            runs = [(trial.pair.clean, trial.pair.clean_writes) for trial in trials]
            for trial, reference in zip(trials, references(model, runs), strict=True):
                example = replace(trial.pair.example, reference=reference)
                trial.measurement = Measurement(example, trial.measurement.metrics)
        everywhere = model.cells(sorted(dict(spots))) if self.setup.ablates else []
        self.fetch(trials, everywhere)
        requests: list[Asked] = []
        for trial in trials:
            pair = trial.pair
            ablated = (Write(*spot, trial.places(0), Put(trial.given[spot])) for spot in everywhere)
            requests += product([model], trial.measurement.requests(pair.clean, pair.clean_writes))
            writes = (*self._noise[pair.index], *pair.corrupt_writes, *ablated)
            requests += product([other], trial.measurement.requests(pair.corrupt, writes))
        answered = self.fetch(trials, spots, requests)
        for trial in trials:
            trial.baselines = trial.measurement.take(answered, 2)
        return trials


def _answered(asked: Sequence[Asked]) -> Iterator[tuple[torch.Tensor, ...]]:
    """Each request's answers, in order. Each model is given its own as one stream."""
    streams = {
        model: model.run([request for owner, request in asked if owner is model], remember=True)
        for model in {model for model, _ in asked}
    }
    return (next(streams[model]) for model, _ in asked)
