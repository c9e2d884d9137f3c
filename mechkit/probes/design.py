"""From rows and a question to everything that is the same for every cell: folds and relabelings."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from mechkit.cache.activations import Activations
from mechkit.data import group_ids, has_column, label_key, labels, select_rows
from mechkit.data.texts import corrupt_texts
from mechkit.messages import MechkitError
from mechkit.probes.learner import Learner
from mechkit.probes.metrics import row_scores
from mechkit.probes.permutations import permute, too_alike
from mechkit.probes.sources import Column, column_of
from mechkit.probes.splits import Fold, deal, nest, outer_folds
from mechkit.probes.target import NotTestable, Target, read_target
from mechkit.stats import LEVEL, mean_interval
from mechkit.stats.bounds import wilson

MOST_FOLDS = 20
# A group's labels count twice: where it is scored, and in the probes that score the others. Near
# chance that doubles a score's variance. Ignored, it would leave a 95% interval covering 82% of
# nulls, and let a probe beat a baseline that it only restates 12% of the time.
INFLATION = 2.0

Columns = Column | Mapping[str, Column]  # the same for every source, or one for each by name


@dataclass(frozen=True, kw_only=True)
class Question:
    """What is predicted, from which rows, and what must not cross a split."""

    label: Columns | None
    group: Columns | None = None
    within: Columns | None = None
    holdout: Columns | None = None
    where: str | Sequence[str] = ()
    positive: object = None
    continuous: bool | None = None
    folds: int = 5

    def __post_init__(self) -> None:
        if not 3 <= self.folds <= MOST_FOLDS:
            raise MechkitError(
                f"`folds` is {self.folds}. Choosing inside folds takes at least 3, and a fit for "
                f"each two of them, so at most {MOST_FOLDS}."
            )

    def with_default_group(self, sources: Iterable[Activations], *more: object) -> "Question":
        """A column called group is used unasked, unless it plays another part, or one of `more`."""
        parts = (self.label, self.within, self.holdout, *more)
        taken = any(isinstance(part, str) and label_key(part) == "group" for part in parts)
        if self.group is None and not taken and all(has_column(a.rows, "group") for a in sources):
            return replace(self, group="group")
        return self

    def rows(self, acts: Activations) -> np.ndarray:
        """The numbers of the rows that `where` keeps."""
        if not len(acts):
            raise NotTestable("The activations have no rows. Select some.")
        return np.flatnonzero(select_rows(acts.rows, self.where))

    def describe(self) -> dict[str, Any]:
        """For a manifest, which names columns and holds no row's values."""
        roles = {role: vars(self)[role] for role in ("label", "group", "within", "holdout")}
        named = {k: v if isinstance(v, str | None) else "(given)" for k, v in roles.items()}
        return {**vars(self), **named}


@dataclass(frozen=True, kw_only=True, eq=False)
class Design:
    """The rows of one or more sources, stacked. Every array ends in the axis `row`."""

    target: Target
    labelings: np.ndarray  # [run, row]: the observed labels, then their permutations
    groups: np.ndarray
    levels: np.ndarray  # of `within`; each has its own probe
    level_names: tuple[str, ...]
    families: np.ndarray | None  # names, of `holdout`
    centers: np.ndarray  # the mean label of the row's level in its source
    kept: Sequence[np.ndarray]  # for each source, its rows that `where` keeps
    hands: list[np.ndarray]
    outer: list[tuple[np.ndarray, np.ndarray]]

    def rows(self, source: int) -> slice:
        """Where a source lies in the stack."""
        start = sum(map(len, self.kept[:source]))
        return slice(start, start + len(self.kept[source]))

    def splits(self, source: int = 0) -> list[Fold]:
        """The splits that train on one source."""
        mask = np.zeros(len(self.groups), dtype=bool)
        mask[self.rows(source)] = True
        return nest(self.outer, self.hands, self.levels, mask)

    @property
    def folds(self) -> np.ndarray:
        """The fold that holds each row out."""
        return np.argmax([held for _, held in self.outer], axis=0)

    def row_scores(self, predictions: np.ndarray, rows: Any = slice(None)) -> np.ndarray:
        """The score of `predictions[output, row]`, which cover `rows`, as a value for each."""
        probes = self.folds * len(self.level_names) + self.levels
        truth = self.target.encode(self.labelings[0, rows])
        return row_scores(predictions, truth, self.centers[rows], probes[rows])

    def estimate(self, scores: np.ndarray, seed: int, rows: Any = slice(None)) -> dict[str, Any]:
        """Row scores `[row, ...]` as the columns score, low and high."""
        floor = 0 if self.target.classes else None
        score, ends = scores.mean(0), mean_interval(scores, self.groups[rows], seed=seed)
        low, high = (score + (end - score) * INFLATION**0.5 for end in ends)
        if self.target.classes and (rarer := self._rarer_class(rows)):
            # Resampling cannot doubt an AUC of 1, however few the groups that it rests on.
            at_least = wilson(np.clip(score, 0, 1), rarer)
            low, high = np.minimum(low, at_least[0]), np.maximum(high, at_least[1])
        values = np.clip([score, low, high], floor, 1)
        return dict(zip(("score", "low", "high"), values, strict=True))

    def _rarer_class(self, rows: Any) -> int:
        """How many groups have the class that fewest have."""
        return pd.Series(self.groups[rows]).groupby(self.labelings[0, rows]).nunique().min()

    def too_alike(self, rows: Any = slice(None)) -> bool:
        return too_alike(self.labelings[:, rows], binary=len(self.target.classes) == 2)

    def untestable(self, rows: Any = slice(None)) -> str | None:
        """Why no p could reach the level, whatever the activations hold."""
        if (count := len(self.labelings) - 1) < (needed := round(1 / LEVEL) - 1):
            if not count:
                return "No permutation test was asked for."
            return f"{count} permutations cannot give a p of {LEVEL}. Ask for at least {needed}."
        if not self.too_alike(rows):
            return None
        if self.families is not None:
            return (
                "Too few distinct permutations keep each label in its family. Where the family "
                "decides the label, the family is the unit: name it as `group`, not as `holdout`."
            )
        return "Too few distinct permutations keep the groups whole. Add groups of each class."


def plan(
    sources: Mapping[str, Activations],
    kept: Sequence[np.ndarray],
    question: Question,
    learner: Learner,
) -> Design:
    """Read the columns of the `kept` rows, refuse what cannot be scored, and draw the splits."""
    label = question.label
    if label is None:
        label = default_label([acts.rows for acts in sources.values()])
    asked = {
        "label": label,
        "group": question.group,
        "within": question.within,
        "holdout": question.holdout,
    }
    tables = {role: _stack(sources, kept, c, role) for role, c in asked.items() if c is not None}
    try:
        column = tables["label"]
        target, values = read_target(
            column, column.columns[0], positive=question.positive, continuous=question.continuous
        )
        named = {role: labels(t, t.columns[0]) for role, t in tables.items() if role != "label"}
    except MechkitError as error:
        if not question.where:
            raise
        raise type(error)(f"{error} Only the rows that `where` keeps are counted.") from None
    learner.check(target)

    groups = _groups(list(sources.values()), kept, named.get("group"))
    level_names, levels = np.unique(named.get("within", [""] * len(values)), return_inverse=True)
    families = np.unique(named.get("holdout", [""] * len(values)), return_inverse=True)[1]
    _check_counts(target, values, groups, question.folds)
    if "holdout" in named and not families.any():
        raise NotTestable(
            f'`holdout` needs two families, and every row is "{named["holdout"][0]}".'
        )

    homes = np.repeat(np.arange(len(kept)), list(map(len, kept))) * len(level_names) + levels
    strata = homes * (families.max() + 1) + families
    hands = deal(groups, question.folds, learner.seed)
    design = Design(
        target=target,
        labelings=permute(values, groups, strata, count=learner.permutations, seed=learner.seed),
        groups=groups,
        levels=levels,
        level_names=tuple(map(str, level_names)),
        families=named.get("holdout"),
        centers=pd.Series(values).groupby(homes).transform("mean").to_numpy(),
        kept=kept,
        hands=hands,
        outer=outer_folds(groups, hands, families if families.any() else None, learner.seed),
    )
    blocks = [homes, design.folds] if target.classes else [homes]
    if pd.Series(values).groupby(blocks).nunique().max() < 2:
        raise NotTestable(
            f"No probe would be scored on two values of {target.name}: the fold, the `within` "
            "level or the `holdout` family decides it. Add rows where they differ."
        )
    return design


def default_label(tables: Sequence[pd.DataFrame]) -> str:
    """Which text a row is, where several were given; or else a column called label."""
    for name in ("which", "label"):
        if all(has_column(table, name) for table in tables):
            return name
    raise MechkitError("Name the `label` to predict: a column, or a value for each row.")


def _stack(
    sources: Mapping[str, Activations], kept: Sequence[np.ndarray], column: Columns, role: str
) -> pd.DataFrame:
    if isinstance(column, Mapping) and set(column) != set(sources):
        raise MechkitError(f"Give `{role}` for each source by name: {', '.join(sources)}.")
    parts = [
        column_of(acts, column[name] if isinstance(column, Mapping) else column, role).iloc[rows]
        for (name, acts), rows in zip(sources.items(), kept, strict=True)
    ]
    return pd.concat([part.set_axis(parts[0].columns, axis=1) for part in parts], ignore_index=True)


def _groups(
    sources: list[Activations], kept: Sequence[np.ndarray], names: np.ndarray | None
) -> np.ndarray:
    """An item is one group in every source: by its name, its text, or its row of one table."""
    texts, corrupt, origins = [], [], []
    for acts, rows in zip(sources, kept, strict=True):
        table = next(
            i for i, other in enumerate(sources) if other is acts or other.rows.equals(acts.rows)
        )
        source_rows = (
            labels(acts.rows, "source_row")
            if has_column(acts.rows, "source_row")
            else range(len(acts))
        )
        texts += [acts.texts[row] for row in rows]
        others = corrupt_texts(acts.rows) or acts.texts
        corrupt += [others[row] for row in rows]
        origins += [f"{table} {source_rows[row]}" for row in rows]
    keys = pd.DataFrame({"source_row": origins, "name": names})
    groups = group_ids(keys, None if names is None else "name", texts, corrupt)
    if names is None and not any(texts) and groups.max() + 1 == len(kept[0]) == len(groups):
        # Nothing names these rows. Numbering them by content keeps the folds free of their order.
        content = sources[0].get(*sources[0].cells[-1])
        if len(content) == len(sources[0]):
            return np.argsort(np.lexsort(content[kept[0], :8].T))
    return groups


def _check_counts(target: Target, values: np.ndarray, groups: np.ndarray, folds: int) -> None:
    if (count := groups.max() + 1) < folds:
        raise NotTestable(
            f"There are {count} groups, too few for {folds} folds. Rows that share a group or a "
            "text count once. Add items, or group by a finer column."
        )
    for index, name in enumerate(target.classes):
        if len(np.unique(groups[values == index])) < 2:
            raise NotTestable(
                f'Only one group has {target.name} = "{name}", so no probe can both learn it and '
                "be scored on it. Add groups of that class, or drop it with `where`."
            )
