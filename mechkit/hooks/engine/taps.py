"""A chunk's writes and reads, applied at their sites while the model runs.

Every token that a chunk computes has a *place*, and a forward pass covers a run of places. That is
all these classes know of the layout. Writes of one kind at one site become a single indexed
operation, however many requests they come from, so the device never waits for the host.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechkit.hooks.backends.architecture import Architecture
from mechkit.hooks.backends.pattern import Keys, Pattern
from mechkit.hooks.engine.planner import Job
from mechkit.hooks.request import Activation, Function, Spot, Valued, Write
from mechkit.messages import MechkitError

Flat = Float[Tensor, "token width"]
Through = Callable[[Flat], Flat] | None
Place = Callable[[int, int], int]  # a job's index and a position, to a place


class _Targets:
    """Pairs of a place and a slot, of which each forward pass takes those in its run."""

    def __init__(self) -> None:
        self.pairs: list[tuple[int, int]] = []
        self.served: Counter[int] = Counter()

    def seal(self, device: torch.device) -> None:
        pairs = np.array(sorted(self.pairs), dtype=np.int64).reshape(-1, 2)
        self.places = pairs[:, 0]
        self._pairs = torch.from_numpy(pairs.T.copy()).to(device)
        self._latest: dict[Hashable, tuple[Tensor, Tensor]] = {}  # for a reader's later layers

    def within(self, x: Flat, first: int, layer: int) -> tuple[Tensor, Tensor] | None:
        low, high = self.places.searchsorted((first, first + len(x)))
        if low == high:
            return None
        self.served[layer] += high - low
        if (key := (first, high, x.device)) not in self._latest:
            places, slots = self._pairs[:, low:high].to(x.device)
            self._latest = {key: (places - first if first else places, slots)}
        return self._latest[key]


class _Writer(_Targets):
    """Writes that differ only in their places and values; a slot is a row of their values."""

    def __init__(self, like: Write) -> None:
        super().__init__()
        self.like = like
        self._tables: list[Tensor] = []
        self._offsets: dict[int, int] = {}
        self._rows = 0

    def add(self, write: Write, targets: Sequence[tuple[int, int]]) -> None:
        """`targets` pairs a place with its number among the write's positions."""
        first = step = 0
        if isinstance(write.change, Valued):
            value = write.change.value
            if id(value) not in self._offsets:
                self._offsets[id(value)] = self._rows
                self._tables.append(value if value.ndim == 2 else value[None])
                self._rows += self._tables[-1].shape[0]
            first, step = self._offsets[id(value)], value.ndim - 1
        self.pairs += [(place, first + step * nth) for place, nth in targets]

    def seal(self, device: torch.device) -> None:
        super().seal(device)
        fields = [*vars(self.like.change).values()]
        fields[:1] = [torch.cat(self._tables)] if self._tables else fields[:1]
        self._fields = [v.to(device, torch.float32) if torch.is_tensor(v) else v for v in fields]

    def apply(self, x: Flat, first: int, earlier: Mapping[Spot, Flat]) -> Flat:
        if not (found := self.within(x, first, self.like.layer)):
            return x
        (rows, slots), columns = found, self.like.index
        fields = [v.to(x.device) if torch.is_tensor(v) else v for v in self._fields]
        fields[:1] = [fields[0].index_select(0, slots)] if self._tables else fields[:1]
        if self.like.reads:
            shown = (earlier[spot] for spot in self.like.reads)
            fields[-1] = [v[rows.to(v.device)].to(x.device, torch.float32) for v in shown]
        if isinstance(columns, slice):
            old = x[:, columns].index_select(0, rows)
        else:
            rows = rows[:, None]
            old = x[rows, columns]
        # Half precision leaves enough of a projected-out component for a probe to find.
        x[rows, columns] = self.like.change.operation(old.float(), *fields).to(x.dtype)
        return x


class _Reader(_Targets):
    """Reads of one site at some layers. Each slot sums the places that are paired with it."""

    def __init__(self, layers: tuple[int, ...], through: Through = None) -> None:
        super().__init__()
        self.layers, self._through = layers, through
        self.slots = 0
        self._sums: Tensor | None = None

    def add(self, places: Sequence[int], mean: bool) -> slice:
        first = self.slots
        self.pairs += [(place, first + (0 if mean else i)) for i, place in enumerate(places)]
        self.slots += 1 if mean else len(places)
        return slice(first, self.slots)

    def take(self, x: Flat, first: int, layer: int, nth: int) -> None:
        if found := self.within(x, first, layer):
            rows, slots = found
            values = x.index_select(0, rows).float()
            values = values if self._through is None else self._through(values)
            if self._sums is None:
                self._sums = values.new_zeros(len(self.layers), self.slots, values.shape[-1])
            device = self._sums.device
            self._sums[nth].index_add_(0, slots.to(device), values.to(device))

    def drain(self) -> Float[Tensor, "layer slot width"]:
        values, self._sums = self.values(), None
        return values

    def values(self) -> Float[Tensor, "layer slot width"]:
        assert self._sums is not None
        if len(self.pairs) == self.slots:
            return self._sums
        counts = torch.bincount(self._pairs[1]).to(self._sums.device)
        return self._sums / counts[:, None]


class Taps:
    """Everything that a chunk writes and reads. `exit` is the site that vocabulary reads need."""

    def __init__(
        self, architecture: Architecture, jobs: Sequence[Job], place: Place, exit: str
    ) -> None:
        self.architecture = architecture
        self.first = 0  # the place of the first token in the current forward pass
        self.keys: Keys | None = None  # its keys, if a row holds more than one prompt
        self._writers: dict[tuple[str, int], list[_Writer]] = defaultdict(list)
        self._readers: dict[tuple[str, int], list[tuple[_Reader, int]]] = defaultdict(list)
        # What a function reads, as the current forward pass left it.
        self._earlier: dict[Spot, Any] = {s: None for j in jobs for w in j.writes for s in w.reads}
        self._gather_writes(jobs, place)
        self._gather_reads(jobs, place, exit)
        for targets in dict.fromkeys(targets for _, _, targets in self._all()):
            targets.seal(architecture.device)

    def _gather_writes(self, jobs: Sequence[Job], place: Place) -> None:
        writers: dict[tuple[int, Hashable], _Writer] = {}
        done: dict[Hashable, set[int]] = defaultdict(set)  # places that jobs share are written once
        for index, job in enumerate(jobs):
            reach, placed = range(job.first_edit, len(job.tokens)), {}
            earlier: dict[Spot, list[tuple[int, int]]] = {}
            for write in job.writes:
                change, spot = write.change, (write.site, write.layer)
                kind: Any = (change, index if write.whole else None)
                if isinstance(change, Valued):
                    kind = (type(change), *[*vars(change).values()][1:])
                if write.positions not in placed:
                    numbered = enumerate(write.positions)
                    placed[write.positions] = [
                        (place(index, p), n) for n, p in numbered if p in reach
                    ]
                for turn, targets in _by_turn(
                    placed[write.positions], earlier.setdefault(spot, [])
                ):
                    taken = done[spot, turn]
                    if fresh := [target for target in targets if target[0] not in taken]:
                        taken.update(dict(fresh))
                        if (key := (turn, (*spot, kind, write.columns))) not in writers:
                            writers[key] = _Writer(write)
                        writers[key].add(write, fresh)
        for _, writer in sorted(writers.items(), key=lambda item: item[0][0]):
            self._writers[writer.like.site, writer.like.layer].append(writer)

    def _gather_reads(self, jobs: Sequence[Job], place: Place, exit: str) -> None:
        readers: dict[tuple[str, tuple[int, ...], Through], _Reader] = {}
        exits: dict[int, int] = {}  # a token that several reads share is unembedded once
        self.where: list[list[tuple[_Reader, slice] | list[int]]] = []
        for index, job in enumerate(jobs):
            self.where.append([])
            for read in job.request.reads:
                places = [place(index, position) for position in read.positions]
                if isinstance(read, Activation):
                    if (key := (read.site, read.layers, read.through)) not in readers:
                        readers[key] = _Reader(read.layers, read.through)
                    reader = readers[key]
                    self.where[-1].append((reader, reader.add(places, read.mean)))
                else:
                    self.where[-1].append([exits.setdefault(p, len(exits)) for p in places])
        self.exit = _Reader((self.architecture.n_layers - 1,))
        self.exit.add(list(exits), mean=False)
        listed = [(site, reader) for (site, *_), reader in readers.items()]
        for site, reader in [*listed, (exit, self.exit)] if exits else listed:
            for nth, layer in enumerate(reader.layers):
                self._readers[site, layer].append((reader, nth))

    def _all(self) -> Iterator[tuple[str, int, _Targets]]:
        for (site, layer), writers in self._writers.items():
            yield from ((site, layer, writer) for writer in writers)
        for (site, layer), readers in self._readers.items():
            yield from ((site, layer, reader) for reader, _ in readers)

    def touches(self, site: str, layer: int) -> bool:
        return any((site, layer) in some for some in (self._writers, self._readers, self._earlier))

    def places_read(self, layer: int) -> np.ndarray:
        """Every place that is read, or shown to a function, somewhere in `layer`, in order."""
        lists = [r.places for (_, at), rs in self._readers.items() if at == layer for r, _ in rs]
        writers = (w for (_, at), ws in self._writers.items() if at == layer for w in ws)
        lists += [w.places for w in writers if isinstance(w.like.change, Function)]
        return np.unique(np.concatenate(lists))

    def visit(self, site: str, layer: int, x: Tensor) -> Tensor:
        """Apply a site's writes to `x`, then its reads. `x` itself is never changed."""
        writers = self._writers.get((site, layer), ())
        flat = x.flatten(0, -2).clone() if writers else x.flatten(0, -2)
        for writer in writers:
            flat = writer.apply(flat, self.first, self._earlier)
        if (site, layer) in self._earlier:
            self._earlier[site, layer] = flat.clone()  # the model may go on to change it in place
        for reader, nth in self._readers.get((site, layer), ()):
            reader.take(flat, self.first, layer, nth)
        return flat.view(x.shape) if writers else x

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Hook the sites in use."""
        spots = {(site, layer) for site, layer, _ in self._all() if site != "logits"}
        spots.update(self._earlier)
        for layer in [layer for site, layer in spots if site == "resid_mid"]:
            spots |= {("resid_pre", layer), ("attn_out", layer)}
        with ExitStack() as stack:
            for site, layer in spots:
                if site != "resid_mid":
                    point = self.architecture.points[site][layer]
                    if isinstance(point, Pattern):
                        point = replace(point, keys=self.keys)
                    stack.enter_context(point.watch(partial(self._hook, site, layer)))
            yield

    def _hook(self, site: str, layer: int, x: Tensor) -> Tensor:
        scale = self.architecture.branch_scale if site in ("attn_out", "mlp_out") else 1.0
        added = x if scale == 1 else x * scale
        new = self.visit(site, layer, added)
        if site == "resid_pre":
            self._residual = new
        elif site == "attn_out" and self.touches("resid_mid", layer):
            # resid_mid is a local variable of the block: it is reached through what attention adds.
            middle = self._residual.reshape(new.shape).to(new.device) + new
            new = new + (self.visit("resid_mid", layer, middle) - middle)
        return new if scale == 1 else x + (new - added) / scale

    def drain(self) -> list[list[Tensor]]:
        """Each job's activations `[position, width]`, of one layer. The next pass reads afresh."""
        where: Any = self.where
        found = {
            reader: reader.drain()[0].cpu() for reader in {r for place in where for r, _ in place}
        }
        return [[found[reader][slots] for reader, slots in place] for place in where]

    def check_served(self) -> None:
        """Refuse a result in which a hook fired too seldom or too often, and count afresh."""
        for site, layer, targets in self._all():
            if targets.served.pop(layer, 0) != len(targets.pairs):
                raise MechkitError(
                    f"The hook at {site}, layer {layer} did not fire once for each token, so the "
                    "result would be wrong. Choose another site, or load the model uncompiled."
                )


def _by_turn(
    targets: list[tuple[int, int]], earlier: list[tuple[int, int]]
) -> Iterable[tuple[int, list[tuple[int, int]]]]:
    """Writes to one place keep their order: a target's turn is how many `earlier` ones had it."""
    found: dict[int, list[tuple[int, int]]] = {0: targets}
    if earlier or len(dict(targets)) < len(targets):
        found, counts = defaultdict(list), Counter(place for place, _ in earlier)
        for target in targets:
            found[counts[target[0]]].append(target)
            counts[target[0]] += 1
    earlier += targets
    return found.items()
