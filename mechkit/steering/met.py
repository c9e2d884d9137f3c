"""The activations that edits would meet."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mechkit.data import Prompt
from mechkit.hooks import Edit, HookedModel
from mechkit.hooks.request import Activation, Request
from mechkit.messages import progress

TOKENS_A_ROW = 16  # of an edit on many tokens, how many go into its mean and covariance

Place = tuple[str, int, tuple[str, ...]]  # site, layer and the names of positions


@dataclass(frozen=True)
class Met:
    """What any of `edits` meets in `prompts`. All is read in one pass, and only if needed."""

    model: HookedModel
    prompts: Sequence[Prompt]
    edits: Sequence[Edit]

    def __getitem__(self, edit: Edit) -> np.ndarray:
        """`[token, width]`."""
        return self._vectors[self.place(edit)]

    def place(self, edit: Edit) -> Place:
        ((site, layer),) = self.model.cells(edit.direction.site, edit.direction.layer)
        return site, layer, tuple(edit.positions or ["decision"])

    @cached_property
    def _vectors(self) -> dict[Place, np.ndarray]:
        def read(prompt: Prompt, site: str, layer: int, names: Sequence[str]) -> Activation:
            at = sorted({position for name in names for position in prompt.positions(name)})
            return Activation(site, (layer,), tuple(at[:: -len(at) // TOKENS_A_ROW][::-1]))

        places = list(dict.fromkeys(map(self.place, self.edits)))
        requests = [
            Request(prompt.stem, reads=tuple(read(prompt, *place) for place in places))
            for prompt in self.prompts
        ]
        by_place = zip(places, *read_all(self.model, requests), strict=True)
        return {place: np.concatenate([row[0] for row in rows]) for place, *rows in by_place}


def read_all(model: HookedModel, requests: list[Request]) -> Iterator[list[np.ndarray]]:
    with progress("Fitting", len(requests)) as advance:
        for answers in model.run(requests):
            advance(1)
            yield [answer.numpy() for answer in answers]
