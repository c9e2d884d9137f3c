"""The activations that edits would meet."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mechkit.data import Prompt
from mechkit.hooks import Edit, HookedModel
from mechkit.hooks.request import Activation, Request
from mechkit.runtime.progress import progress

TOKENS_A_ROW = 16  # of an edit on many tokens, how many go into its mean and covariance

Place = tuple[str, int, tuple[str, ...]]  # site, layer and the names of positions


@dataclass(frozen=True)
class EditInputs:
    """What any of `edits`, each at one site and layer, meets in `prompts`. It is read lazily."""

    model: HookedModel
    prompts: Sequence[Prompt]
    edits: Sequence[Edit]

    def __getitem__(self, edit: Edit) -> np.ndarray:
        """`[token, width]`."""
        return self._vectors[self.place(edit)]

    def by_prompt(self, edit: Edit) -> Iterator[tuple[np.ndarray, ...]]:
        """For each prompt, those of its vectors, and then those of any spot that the edit reads."""
        counts = [len(_sampled(prompt, self.place(edit)[2])) for prompt in self.prompts]
        parts = (np.split(self._vectors[p], np.cumsum(counts)[:-1]) for p in self._places(edit))
        return zip(*parts, strict=True)

    def _places(self, edit: Edit) -> list[Place]:
        own = self.place(edit)
        return [own, *((site, layer, own[2]) for site, layer in getattr(edit, "reads", None) or ())]

    def place(self, edit: Edit) -> Place:
        unplaced = "decision" if self.prompts[0].answers else "last"
        site, layer, _ = next(iter(edit.places(self.model)))
        return site, layer, tuple(edit.positions or [unplaced])

    @cached_property
    def _vectors(self) -> dict[Place, np.ndarray]:
        def read(prompt: Prompt, site: str, layer: int, names: Sequence[str]) -> Activation:
            return Activation(site, (layer,), _sampled(prompt, names))

        places = list(dict.fromkeys(place for edit in self.edits for place in self._places(edit)))
        requests = [
            Request(prompt.stem, reads=tuple(read(prompt, *place) for place in places))
            for prompt in self.prompts
        ]
        by_place = zip(places, *read_all(self.model, requests), strict=True)
        return {place: np.concatenate([row[0] for row in rows]) for place, *rows in by_place}


def _sampled(prompt: Prompt, names: Sequence[str]) -> tuple[int, ...]:
    at = sorted({position for name in names for position in prompt.positions(name)})
    if at[0] == 0 and len(at) > 1:
        del at[0]  # its norm is often many times the others', and would be all that is measured
    return tuple(at[:: -len(at) // TOKENS_A_ROW][::-1])


def read_all(model: HookedModel, requests: list[Request]) -> Iterator[list[np.ndarray]]:
    with progress("Fitting", len(requests)) as advance:
        for answers in model.run(requests):
            advance(1)
            yield [answer.numpy() for answer in answers]
