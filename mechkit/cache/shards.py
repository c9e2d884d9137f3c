"""The work that needs the model. It runs in this process or on a worker, a shard at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import block_diag, csr_array, vstack

from mechkit.cache.layout import CellKey, name_of
from mechkit.cache.precision import STORED, pack, unpack
from mechkit.cache.ragged import offsets_of
from mechkit.data import Prompt, is_mean
from mechkit.hooks import Edit, HookedModel, bind, check_edits
from mechkit.hooks.decoding import Decoding
from mechkit.hooks.request import Activation, Request
from mechkit.hooks.sites import Layers
from mechkit.hooks.workers import check_same_model
from mechkit.messages import MechkitError
from mechkit.sae.dictionary import Dictionary


@dataclass(frozen=True)
class Survey:
    """All that planning a capture needs to know of a model that may live elsewhere."""

    model: dict[str, Any]
    tokenizer: Any
    context: int | None
    layers: dict[str, tuple[int, ...]]  # by site, as are the next two
    widths: dict[str, int]
    dtypes: dict[str, str]
    heads: int


@dataclass(frozen=True)
class Shard:
    rows: range
    prompts: list[Prompt]


@dataclass(frozen=True)
class Captured:
    rows: range
    arrays: dict[CellKey, Any]  # dense, or for a dictionary sparse


def survey(model: HookedModel, asked: tuple[str | Sequence[str], Layers, Sequence[Edit]]) -> Survey:
    site, wanted, edits = asked
    model.fit_patterns(0)
    check_edits(model, edits)
    cells = model.cells(site, wanted)
    layers = {name: tuple(n for s, n in cells if s == name) for name, _ in cells}
    widths = {name: model.site_width(name, held) for name, held in layers.items()}
    described = model.describe()
    dtypes = dict.fromkeys(layers, "float32")
    if (dtype := described["dtype"]) in STORED and dtype != "float32":
        # Some half-precision models keep their residuals in float32, so look before narrowing.
        reads = tuple(Activation(name, held, (0, 1)) for name, held in layers.items())
        (samples,) = model.run([Request((5, 6), reads=reads)])
        for name, sample in zip(layers, samples, strict=True):
            if np.array_equal(unpack(pack(sample.numpy(), dtype)), sample.numpy()):
                dtypes[name] = dtype
    return Survey(described, model.tokenizer, model.context, layers, widths, dtypes, model.n_heads)


@dataclass(frozen=True)
class CaptureJob:
    """What is done to every shard."""

    model: dict[str, Any]
    edits: Sequence[Edit]
    layers: dict[str, tuple[int, ...]]
    positions: list[str]
    cells: dict[CellKey, tuple[int, str]]
    longest: int  # of all the prompts, in tokens
    dictionary: Dictionary | None = None  # whose features are kept, in place of its site

    def respond(
        self, model: HookedModel, shard: Shard, *, max_new_tokens: int
    ) -> list[tuple[int, ...]]:
        """Each row's greedy response, which is the same however the rows are divided."""
        check_same_model(model, self.model)
        model.fit_patterns(self.longest)
        requests = [
            Request(prompt.tokens, bind(model, self.edits, prompt, row=row))
            for row, prompt in zip(shard.rows, shard.prompts, strict=True)
        ]
        return model.generate(requests, Decoding(max_new_tokens))

    def read(
        self, model: HookedModel, shard: Shard, *, advance: Callable[[int], None] | None = None
    ) -> Captured:
        check_same_model(model, self.model)
        model.fit_patterns(self.longest)
        reads = [(site, at) for site in self.layers for at in self.positions]
        if self.dictionary:
            return self._features(self.dictionary, model, shard, reads, advance)
        starts = {
            at: offsets_of([1 if is_mean(at) else len(p.positions(at)) for p in shard.prompts])
            for at in self.positions
        }
        blocks = {}  # [layer, vector, width], so that each cell is one contiguous write
        for site, at in reads:
            width, dtype = self.cells[site, self.layers[site][0], at]
            shape = (len(self.layers[site]), starts[at][-1], width)
            blocks[site, at] = np.empty(shape, STORED[dtype])
        for i, answers in enumerate(model.run(self._requests(model, shard, reads))):
            for (site, at), answer in zip(reads, answers, strict=True):
                stored = self._narrowed(answer.numpy(), site, at, shard.rows[i])
                blocks[site, at][:, starts[at][i] : starts[at][i + 1]] = stored
            if advance:
                advance(1)
        arrays = {
            (site, layer, at): block[i]
            for (site, at), block in blocks.items()
            for i, layer in enumerate(self.layers[site])
        }
        return Captured(shard.rows, arrays)

    def _features(
        self,
        dictionary: Dictionary,
        model: HookedModel,
        shard: Shard,
        reads: list[tuple[str, str]],
        advance: Callable[[int], None] | None,
    ) -> Captured:
        """A mean is that of the tokens' features."""
        answered, arrays = list(model.run(self._requests(model, shard, reads))), {}
        for (site, at), cell, by_row in zip(
            reads, self.cells, zip(*answered, strict=True), strict=True
        ):
            for row, values in zip(shard.rows, by_row, strict=True):
                self._check_finite(values.numpy(), site, at, row)
            x = torch.cat([values[0] for values in by_row]).to(model.device)
            arrays[cell] = vstack(
                [_compressed(dictionary.coder.encode(some)) for some in x.split(512)], "csr"
            )
            if is_mean(at):
                weights = [np.ones((1, values.shape[1]), np.float32) for values in by_row]
                arrays[cell] = csr_array(block_diag([w / w.sum() for w in weights])) @ arrays[cell]
        if advance:
            advance(len(shard.rows))
        return Captured(shard.rows, arrays)

    def _requests(
        self, model: HookedModel, shard: Shard, reads: list[tuple[str, str]]
    ) -> Iterator[Request]:
        for row, prompt in zip(shard.rows, shard.prompts, strict=True):
            tokens = prompt.stem
            writes = tuple(
                replace(write, positions=tuple(p for p in write.positions if p < len(tokens)))
                for write in bind(model, self.edits, prompt, row=row)
            )
            asked = (
                Activation(
                    site,
                    self.layers[site],
                    prompt.positions(at),
                    is_mean(at) and not self.dictionary,
                )
                for site, at in reads
            )
            yield Request(tokens, writes, tuple(asked))

    def _check_finite(self, values: NDArray[np.float32], site: str, at: str, row: int) -> None:
        finite = np.isfinite(values).all(axis=(1, 2))
        cell = (site, self.layers[site][finite.argmin()], at)
        if not finite.all():
            raise MechkitError(
                f"Row {row + 1} gives NaN or infinity at {name_of(cell)}, which is never stored. "
                "Load the model in bfloat16 or float32, weaken any edit, or leave the row out."
            )

    def _narrowed(self, values: NDArray[np.float32], site: str, at: str, row: int) -> NDArray:
        """One row's [layer, position, width] in its stored format, which must lose nothing."""
        self._check_finite(values, site, at, row)
        stored = pack(values, dtype := self.cells[site, self.layers[site][0], at][1])
        if stored is not values and not np.array_equal(unpack(stored), values):
            raise MechkitError(
                f"Row {row + 1} has values at {site} that {dtype} cannot hold, though the model "
                "runs in it. Load the model in float32."
            )
        return stored


def _compressed(features: torch.Tensor) -> csr_array:
    flat = features.cpu().numpy().ravel()
    places = np.flatnonzero(flat != 0)
    starts = places.searchsorted(np.arange(len(features) + 1) * features.shape[1])
    indices = (part.astype(np.int32) for part in (places % features.shape[1], starts))
    return csr_array((flat[places], *indices), tuple(features.shape))
