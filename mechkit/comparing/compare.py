"""`mk.compare`: the paired difference of two results on the same items."""

import numpy as np
import pandas as pd

from mechkit.comparing.result import Comparison
from mechkit.messages import MechkitError, check_seed, choose, counted, notice
from mechkit.results import Result
from mechkit.results.result import Paired
from mechkit.results.verbs import verb
from mechkit.stats import LEVEL, holm, loss_bounds, sign_flip, sign_flip_map
from mechkit.stats.bootstrap import ratio_interval
from mechkit.stats.groups import group_sums, merged_groups

CELLS_AT_ONCE = 512
NOT_OF_THE_ITEM = ("group", "row", "pair")  # a result numbers these for itself


@verb("Results")
def compare(a: Result, b: Result, *, on: str | None = None, seed: int = 0) -> Comparison:
    """Subtract one result from another on the same items, with an interval and a test by group.

    Args:
        a: Scores, a patching map, an edge map or a faithfulness result.
        b: Another of that kind, such as under another prompt, edit or model. It is subtracted.
        on: The columns that say which item is which, as A,B. By default, all that both have.
        seed: Of the resampling.

    Notes:
        `p` is two-sided, from flipping the signs of groups. `p_adjusted` corrects by the maximum
        over a map, and by Holm's method over unlike metrics. A difference in accuracy has Tango's
        interval, which stays open where nothing flips. A share of a gap is a ratio, so its test is
        of the ratio's linear approximation. Items that only one result has are left out; so then
        are D and M, since what remains need not be whole pairs.

    Example:
        >>> plain, primed = (mk.score(model, "ioi", prefix=text) for text in ("", "Later, "))
        >>> mk.compare(primed, plain).table.columns.tolist()[:7]
        ['metric', 'a', 'b', 'difference', 'low', 'high', 'p']
    """
    check_seed(seed)
    first, second = _paired(a), _paired(b)
    if (a.kind, first.unit, [*first.labels]) != (b.kind, second.unit, [*second.labels]):
        raise MechkitError(
            f"These are not alike: {_described(a, first)}, and {_described(b, second)}. Make both "
            "with the same verb, metric and cells."
        )
    rows_a, rows_b = _same_items(first.items, second.items, on)
    cells_a, cells_b = _matched(first.labels, second.labels)
    kept = _hold_on(first, rows_a, cells_a) & _hold_on(second, rows_b, cells_b)
    if not kept.all():
        names = " and ".join(first.labels.iloc[cells_a[~kept], 0])
        notice(f"{names} need every item, and are left out. Score the same table both times.")
    cells_a, cells_b = cells_a[kept], cells_b[kept]
    if not len(cells_a):
        raise MechkitError("These results have no metric, cell or edge in common.")
    values_a, values_b = first.values[rows_a][:, cells_a], second.values[rows_b][:, cells_b]
    both = ~np.isnan(values_a + values_b)
    (mean_a, terms_a), (mean_b, terms_b) = (
        _linearized(values, scale, both)
        for values, scale in ((values_a, first.scale[rows_a]), (values_b, second.scale[rows_b]))
    )
    groups = merged_groups([first.groups[rows_a], second.groups[rows_b]])
    table = first.labels.iloc[cells_a].reset_index(drop=True)
    table = table.assign(a=mean_a, b=mean_b, difference=mean_a - mean_b)
    tests = _tests(terms_a - terms_b, both, groups, seed, one_unit=bool(first.unit))
    for cell in [] if first.unit else range(len(table)):
        ours, theirs = (values[both[:, cell], cell] for values in (values_a, values_b))
        if len(ours) and np.isin([ours, theirs], (0, 1)).all():  # a bootstrap could give [0, 0]
            bounds = loss_bounds(ours, theirs, groups[both[:, cell]], level=LEVEL / 2)
            tests["low"][cell], tests["high"][cell] = bounds
    return Comparison(
        table=table.assign(**tests),
        manifest={"a": a.manifest, "b": b.manifest},
        unit=first.unit,
        items=len(groups),
        groups=len(set(groups)),
    )


def _paired(result: Result) -> Paired:
    if not hasattr(result, "paired"):
        raise MechkitError(
            f"A {type(result).__name__} has no value for each item. Compare two results of score, "
            "patch, patch_edges or faithfulness."
        )
    return result.paired()


def _described(result: Result, paired: Paired) -> str:
    return f"a {type(result).__name__} of {paired.unit or 'metrics'} by {', '.join(paired.labels)}"


def _same_items(a: pd.DataFrame, b: pd.DataFrame, on: str | None) -> tuple[np.ndarray, np.ndarray]:
    shared = [column for column in a if column in b]
    columns = [column for column in shared if column not in NOT_OF_THE_ITEM]
    if on:
        columns = [choose(name.strip(), shared, "shared column") for name in on.split(",")]
    rows_a, rows_b = _matched(a[columns], b[columns]) if columns else (np.array([]),) * 2
    if not len(rows_a):
        apart = [c for c in columns if {*map(str, a[c])} != {*map(str, b[c])}]
        raise MechkitError(
            "These results have no item in common: they differ in "
            f"{', '.join(apart) or 'every row'}. "
            "Run both on one table, or name with on= the columns that say which item is which."
        )
    if len(rows_a) < max(len(a), len(b)):
        notice(
            f"Only the {counted(len(rows_a), 'item')} that both have are compared, of {len(a):,} "
            f"and {len(b):,}."
        )
    return rows_a, rows_b


def _hold_on(paired: Paired, rows: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Which of these quantities can be had from these rows alone."""
    return ~np.isin(cells, paired.of_all_items) | (len(rows) == len(paired.items))


def _matched(a: pd.DataFrame, b: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """The equal rows of two tables. Rows that repeat are matched in their order."""

    def keyed(table: pd.DataFrame) -> pd.DataFrame:
        keys = pd.Series([str([*map(str, row)]) for row in table.itertuples(index=False)])
        return pd.DataFrame({"key": keys, "repeat": keys.groupby(keys).cumcount()}).reset_index()

    both = keyed(a).merge(keyed(b), on=["key", "repeat"])
    return both["index_x"].to_numpy(), both["index_y"].to_numpy()


def _linearized(
    values: np.ndarray, scale: np.ndarray, known: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A ratio of sums, and for each item a term that varies as it does and averages to it."""
    above, below = np.where(known, values, 0), known * scale[:, None]
    with np.errstate(invalid="ignore", divide="ignore"):
        ratio = above.sum(axis=0) / below.sum(axis=0)
        terms = ratio + (above - ratio * below) * known.sum(axis=0) / below.sum(axis=0)
    return ratio, np.where(known, np.nan_to_num(terms), 0)


def _tests(
    terms: np.ndarray, known: np.ndarray, groups: np.ndarray, seed: int, *, one_unit: bool
) -> dict[str, np.ndarray]:
    """Cells in one unit are corrected by their maximum, and unlike metrics by Holm's method."""
    sums, counts = group_sums(terms, groups), group_sums(known, groups)
    blocks = np.array_split(np.arange(terms.shape[1]), 1 + terms.shape[1] // CELLS_AT_ONCE)
    low, high = np.hstack([ratio_interval(sums[:, b], counts[:, b], seed=seed) for b in blocks])
    if one_unit:
        p, adjusted = sign_flip_map(terms, groups, seed=seed)
    else:
        p = np.array([sign_flip(column, groups, seed=seed) for column in terms.T])
        adjusted = holm(p)
    unknown = np.where(known.any(axis=0), 0, np.nan)
    return {"low": low, "high": high, "p": p + unknown, "p_adjusted": adjusted + unknown}
