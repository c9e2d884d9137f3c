"""How alike layers are, and how alike directions are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd

from mechkit.cache.activations import Activations
from mechkit.cache.layout import CellKey
from mechkit.data import tell_framings
from mechkit.data.positions import check_same_mean
from mechkit.geometry.cells import (
    Position,
    check_paired,
    left_out,
    place_of,
    stack_of,
    usual_tokens,
)
from mechkit.messages import MechkitError, check_seed, choose, notice
from mechkit.results import Axis, Chart, Direction, Heatmap, Result, new_manifest, text_table
from mechkit.results.models import model_name, other_model
from mechkit.results.verbs import verb

METHODS = {
    "cka": "Linear CKA, which is high even for unrelated layers when rows are few",
    "debiased_cka": "Linear CKA by the unbiased estimator, which is near 0 for unrelated layers",
    "rsa": "Spearman correlation between the rows' correlation distances",
}
LARGEST_PRINTED = 10


@dataclass(frozen=True, kw_only=True, eq=False)
class Similarity(Result):
    """`values[a, b]`, and the same in `table` with columns a, b and the method's name."""

    kind: ClassVar[str] = "similarity"
    values: np.ndarray
    method: str
    caption: str

    @property
    def _names(self) -> tuple[list, list]:
        return self.table["a"].unique().tolist(), self.table["b"].unique().tolist()

    def _summary(self) -> str:
        grid = pd.DataFrame(self.values, *self._names)
        rows, columns = (-(-size // LARGEST_PRINTED) for size in grid.shape)
        shown = grid.iloc[::rows, ::columns].rename(columns=str).reset_index(names="a \\ b")
        return f"{text_table(shown)}\n{self.caption}"

    def chart(self) -> Chart:
        of = "direction" if self.method == "cosine" else "layer"
        signed = self.method in ("cosine", "rsa")
        small = max(self.values.shape) <= LARGEST_PRINTED
        heatmap = Heatmap(
            self.values,
            y=Axis(f"{of} (a)", ticks=self._names[0]),
            x=Axis(f"{of} (b)", ticks=self._names[1]),
            label=self.method,
            scale="diverging" if signed else "sequential",
            limits=(-1 if signed else 0, 1),
            text=np.char.mod("%.2f", self.values) if small else None,
        )
        return Chart([heatmap], f"Similarity of {of}s", self.caption)


@verb()
def similarity(
    acts_a: Activations,
    acts_b: Activations | None = None,
    *,
    method: str = "cka",
    site: str | None = None,
    position: Position = None,
    max_rows: int = 2000,
    seed: int = 0,
) -> Similarity:
    """Compare each layer of `acts_a` with each of `acts_b`, or of itself, by CKA or RSA.

    A layer whose rows are all equal gives NaN.

    Args:
        acts_a: From `mk.capture` or `mk.open`, with at least 4 rows.
        acts_b: The same rows, which may be from a model of another width. By default, `acts_a`.
        method: "cka" (linear), "debiased_cka" or "rsa".
        site: Which captured site, if there are several.
        position: Which captured position, if there are several.
        max_rows: A layer is held as a value for each pair of rows, so beyond this many a sample
            is used.
        seed: Of that sample.

    Notes:
        RSA is Spearman's correlation between the rows' correlation distances. At 2,000 rows a layer
        takes 8 MB.

    Example:
        >>> from mechkit import geometry
        >>> acts = mk.capture(model, ["A cat", "A dog", "To run", "So blue"], layers=[0, 4])
        >>> geometry.similarity(acts).values.diagonal().round(2).tolist()
        [1.0, 1.0]
    """
    choose(method, METHODS, "method")
    check_seed(seed)
    other = acts_a if acts_b is None else acts_b
    if not other_model(acts_a.model, other.model):
        tell_framings(acts_a.manifest, other.manifest)
    cells_a, cells_b = stack_of(acts_a, site, position), stack_of(other, site, position)
    check_same_mean((cells_a[0][2], acts_a.manifest), (cells_b[0][2], other.manifest))
    check_paired(acts_a, cells_a[0][2], other, cells_b[0][2])
    if acts_a.texts != other.texts and sorted(acts_a.texts) == sorted(other.texts):
        raise MechkitError("The two hold the same texts in another order. Put them in one order.")
    usual = usual_tokens(acts_a, cells_a)
    if acts_b is not None:
        usual &= usual_tokens(acts_b, cells_b)
    count = int(usual.sum())
    if min(count, max_rows) < 4:
        raise MechkitError(f"Similarity needs at least 4 rows, not {min(count, max_rows)}.")
    if count > max_rows:
        notice(f"Similarity uses a sample of {max_rows:,} of {count:,} vectors; see max_rows.")
    sample = np.random.default_rng(seed).permutation(np.flatnonzero(usual))[:max_rows]

    def signatures(acts: Activations, cells: list[CellKey]) -> np.ndarray:
        return np.stack([_signature(acts.get(*cell)[sample], method) for cell in cells])

    first = signatures(acts_a, cells_a)
    values = first @ (first if acts_b is None else signatures(acts_b, cells_b)).T
    sources = f"a: {model_name(acts_a.model)}, {place_of(cells_a)}; b: " + (
        "the same" if acts_b is None else f"{model_name(other.model)}, {place_of(cells_b)}"
    )
    return Similarity(
        table=_tidy(values, [c[1] for c in cells_a], [c[1] for c in cells_b], method),
        manifest=new_manifest(
            "similarity",
            activations=[acts_a.manifest, other.manifest],
            cells=[cells_a, cells_b],
            method=method,
            max_rows=max_rows,
            seed=seed,
        ),
        values=values,
        method=method,
        caption=f"{METHODS[method]}. {sources}; {len(sample):,} vectors.{left_out(usual)}",
    )


def _signature(vectors: np.ndarray, method: str) -> np.ndarray:
    """A unit vector, such that the dot product of two layers' is their similarity."""
    count = len(vectors)
    upper = np.triu_indices(count, 1)
    x = vectors - vectors.mean(axis=0, dtype=float)
    if not x.any():
        return np.full(len(upper[0]) + count * (method == "cka"), np.nan, dtype=np.float32)
    if method == "rsa":
        ranks = pd.Series(np.corrcoef(vectors)[upper]).rank().to_numpy()
        flat = ranks - ranks.mean()
    elif method == "cka":
        gram = x @ x.T
        flat = np.r_[gram[upper], gram.diagonal() / np.sqrt(2)]
    else:  # U-centring: a row's product with itself, which is what inflates CKA, is left out
        gram = x @ x.T
        np.fill_diagonal(gram, 0)
        means = gram.sum(axis=0) / (count - 2)
        flat = (gram - means - means[:, None] + means.sum() / (count - 1))[upper]
    return (flat / np.linalg.norm(flat)).astype(np.float32)


@verb()
def cosines(directions: Sequence[Direction] | Mapping[str, Direction]) -> Similarity:
    """The cosine between each two directions of one model.

    Args:
        directions: Two or more, such as those of `mk.direction`. A mapping gives them names.

    Example:
        >>> from mechkit import geometry
        >>> good, bad = (mk.capture(model, [text], layers=4) for text in ("So good", "So bad"))
        >>> up = mk.direction(good, bad)
        >>> geometry.cosines({"up": up, "down": -up}).values.round(2).tolist()
        [[1.0, -1.0], [-1.0, 1.0]]
    """
    if not isinstance(directions, Mapping):
        directions = {f"{i}: {d.method}, layer {d.layer}": d for i, d in enumerate(directions)}
    if len(directions) < 2:
        raise MechkitError("A cosine is between two directions. Give at least two.")
    name, first = max(directions.items(), key=lambda named: "weights" in named[1].model)
    for other, direction in directions.items():
        unshared = {first.site, direction.site} & {"head", "neuron"}
        apart = unshared and (first.site, first.layer) != (direction.site, direction.layer)
        resized = first.unit.size != direction.unit.size
        if apart or resized or other_model(first.model, direction.model):
            raise MechkitError(
                f'"{name}" and "{other}" are from another model or space each, so their '
                "dimensions do not correspond. Compare their activations with similarity."
            )
    units = np.array([direction.unit for direction in directions.values()], dtype=float)
    values, names = (units @ units.T).clip(-1, 1), list(directions)
    manifests = {name: direction.manifest for name, direction in directions.items()}
    return Similarity(
        table=_tidy(values, names, names, "cosine"),
        manifest=new_manifest("cosines", directions=manifests),
        values=values,
        method="cosine",
        caption=(
            f"Cosines in {model_name(first.model)}. Between random directions of width "
            f"{units.shape[1]} they have a standard deviation of {units.shape[1] ** -0.5:.3f}."
        ),
    )


def _tidy(values: np.ndarray, a: list, b: list, method: str) -> pd.DataFrame:
    index = pd.MultiIndex.from_product([a, b], names=["a", "b"])
    return pd.DataFrame({method: values.ravel()}, index).reset_index()
