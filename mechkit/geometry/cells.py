"""Which arrays of a cache a measure reads, and which row each of their vectors is from."""

from typing import Any

import numpy as np
import pandas as pd

from mechkit.cache.activations import Activations
from mechkit.cache.layout import CellKey
from mechkit.data import Prompt, group_column, group_ids, tell_framings
from mechkit.data.outliers import outsized
from mechkit.data.positions import check_same_mean
from mechkit.data.spelling import Speller
from mechkit.data.texts import corrupt_texts
from mechkit.messages import MechkitError

Position = str | int | None


def stack_of(acts: Activations, site: str | None, position: Position) -> list[CellKey]:
    """The cells of one site and position, from the first captured layer to the last."""
    if not len(acts):
        raise MechkitError("The activations have no rows. Select some.")
    layer = next((cell for cell in acts.cells if cell[0] == site), acts.cells[0])[1]
    site, _, position = acts.cell(site, layer, position)
    return sorted(cell for cell in acts.cells if (cell[0], cell[2]) == (site, position))


def shared_stack(a: Activations, b: Activations, site: str | None, at: Position) -> list[CellKey]:
    """The cells that both conditions hold."""
    tell_framings(a.manifest, b.manifest)
    first, second = stack_of(a, site, at), stack_of(b, site, at)
    check_same_mean((first[0][2], a.manifest), (second[0][2], b.manifest))
    if shared := [cell for cell in first if cell in second]:
        return shared
    raise MechkitError(
        f"The conditions share no layer: one holds {place_of(first)}, the other "
        f"{place_of(second)}. Capture both at the same site, layers and position."
    )


def check_paired(a: Activations, at_a: str, b: Activations, at_b: str) -> None:
    """Refuse activations whose vectors cannot be matched one to one."""
    first, second = a.offsets(at_a), b.offsets(at_b)
    if not np.array_equal(first, second):
        raise MechkitError(
            f"Vectors are compared row by row, but {first[-1]:,} in {len(a):,} rows do not line up "
            f"with {second[-1]:,} in {len(b):,}. Capture the same rows, at one position in each."
        )


def rows_of(acts: Activations, position: str) -> np.ndarray:
    """The row of each vector: a ragged position gives a row several."""
    return np.repeat(np.arange(len(acts)), np.diff(acts.offsets(position)))


def tokens_of(acts: Activations, at: str, tokenizer: Any) -> dict[str, Any]:
    """Each vector's `position` in its row, and its `token`. A span's place is not on record."""
    spell, positions, texts = Speller(tokenizer), list[Any](), list[str]()
    for row, count in enumerate(np.diff(acts.offsets(at))):
        prompt = Prompt(tuple(acts.tokens[row]))
        prompt = prompt if acts.responses is None else prompt.extended(acts.responses[row])
        try:
            own: Any = prompt.positions(at) if prompt.tokens else ()
        except (MechkitError, KeyError):
            own = ()
        spelled = spell(prompt.tokens)
        positions += own or [None] * count
        texts += [spelled[position] for position in own] or [""] * count
    return {"position": pd.array(positions, dtype="Int64"), "token": texts}


def usual_tokens(acts: Activations, cells: list[CellKey]) -> np.ndarray:
    """Which vectors count. Of every token, not those that dwarf the rest in any of the layers."""
    usual = np.ones(acts.offsets(cells[0][2])[-1], dtype=bool)
    for cell in cells if cells[0][2] == "all" else ():
        usual &= ~outsized(np.linalg.norm(acts.get(*cell), axis=1))
    return usual


def left_out(*masks: np.ndarray) -> str:
    """For a caption, from what `usual_tokens` gave."""
    count = sum(int((~mask).sum()) for mask in masks)
    return f" Tokens of an outsized norm are left out: {count:,}." if count else ""


def groups_of(conditions: list[Activations], group: str | None) -> np.ndarray:
    """The group of each row of each condition in turn. An item keeps its group in all of them."""
    table = pd.concat([acts.rows for acts in conditions], join="inner", ignore_index=True)
    texts = [text for acts in conditions for text in acts.texts]
    return group_ids(table, group_column(table, group), texts, corrupt_texts(table))


def place_of(cells: list[CellKey]) -> str:
    site, first, position = cells[0]
    last = cells[-1][1]
    some = f"{len(cells)} of the " if len(cells) <= last - first else ""
    layers = f"{some}layers {first} to {last}" if len(cells) > 1 else f"layer {first}"
    return f"{site}, {layers}, position {position}"
