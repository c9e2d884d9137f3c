"""Check a judge or a scorer against a person: a blind sheet goes out, and labels come back."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from mechkit.data import TableLike, find_column, has_column, read_table
from mechkit.data.tables import label_key
from mechkit.grading.grade import CHECKS, Grades
from mechkit.messages import MechkitError, check_seed, notice, suggest
from mechkit.results import Axis, Bars, Chart, Result, Series, new_manifest, text_table
from mechkit.results.text import csv_bytes
from mechkit.results.verbs import verb
from mechkit.runtime.files import replace_file

TRUTH = {"yes": "yes", "y": "yes", "1": "yes", "no": "no", "n": "no", "0": "no"}
NO_LABEL = ("", "unsure", "?")


@dataclass(frozen=True, kw_only=True, eq=False)
class Calibration(Result):
    """For each score: rows `labelled`, of those the scorer `abstained` on, and over the other `n`
    the `agreement` (with a Wilson interval) and Cohen's `kappa`. `rows` has every comparison."""

    kind: ClassVar[str] = "calibration"
    rows: pd.DataFrame

    def chart(self) -> Chart:
        table = self.table
        series = Series(y=table["agreement"], low=table["low"], high=table["high"])
        share = Axis("agreement", limits=(0, 1))
        bars = Bars([series], x=Axis(ticks=list(table["metric"])), y=share)
        return Chart([bars], "Agreement with blind labels", "Bars show 95% Wilson intervals.")

    def _summary(self) -> str:
        given = self.rows[self.rows["scored"] != ""]
        differing = given[given["label"] != given["scored"]]
        listed = f"\n\nDisagreements:\n{text_table(differing, rows=10)}" if len(differing) else ""
        return text_table(self.table) + listed


@verb()
def write_sheet(grades: Grades, file: str | Path, *, size: int = 20, seed: int = 0) -> None:
    """Write a CSV of distinct responses to label blind, in random order, for `mk.calibrate`.

    It has a blank column for each score. It shows neither conditions nor scores, and its ids say
    nothing of either.

    Args:
        grades: From `mk.grade`.
        file: Where to write it.
        size: The most responses in it.
        seed: Of their choice and order.

    Notes:
        An id follows a response's text, so one sheet can check several judges. An existing sheet is
        never overwritten.

    Example:
        >>> grades = mk.grade({"response": ["Paris.", "Lyon."]}, {"right": "contains:Paris"})
        >>> mk.write_sheet(grades, "sheet.csv")
        >>> list(mk.read_table("sheet.csv").columns)
        ['id', 'asked', 'cleaned', 'right']
    """
    check_sheet(file)
    if size < 1:
        raise MechkitError(f"A sheet needs at least one row, not {size}.")
    cases = _cases(grades)
    sample = cases.sample(min(size, len(cases)), random_state=check_seed(seed, bits=32))
    sheet = sample[["asked", "cleaned"]].reset_index().assign(**dict.fromkeys(_scores(grades), ""))
    replace_file(Path(file), csv_bytes(sheet))


def check_sheet(file: str | Path) -> None:
    """Refuse, before the work starts, a place where a sheet cannot go."""
    if Path(file).exists():
        raise MechkitError(f"{file} exists and may hold labels. Name another file.")
    if Path(file).suffix.lower() != ".csv" or not Path(file).parent.is_dir():
        raise MechkitError(f"Cannot write {file}. Name a .csv file in a folder that exists.")


@verb()
def calibrate(grades: Grades, labels: TableLike) -> Calibration:
    """Measure how well automatic scores of responses agree with the labels in a filled sheet.

    Args:
        grades: From `mk.grade`.
        labels: The sheet of `mk.write_sheet`, filled in, as a file or a table. Blank and `unsure`
            cells are left out.

    Example:
        >>> grades = mk.grade({"response": ["Paris.", "Lyon."]}, {"right": "contains:Paris"})
        >>> mk.write_sheet(grades, "sheet.csv")
        >>> sheet = mk.read_table("sheet.csv")
        >>> sheet["right"] = ["yes" if said == "Paris." else "no" for said in sheet["cleaned"]]
        >>> rows = mk.calibrate(grades, sheet).rows
        >>> (rows["label"] == rows["scored"]).tolist()
        [True, True]
    """
    sheet, cases, scores = read_table(labels), _cases(grades), _scores(grades)
    ids = [label_key(cell) for cell in sheet[find_column(sheet, "id")]]
    for number, key in enumerate(ids, start=1):
        if key not in cases.index or key in ids[: number - 1]:
            raise MechkitError(
                f'Row {number} of the sheet has the id "{key}", which is repeated or is not of '
                "these outputs. Use a sheet written from them, with its id column as it was."
            )
    if absent := [name for name in scores if not has_column(sheet, name)]:
        notice(f"The sheet has no column for {', '.join(absent)}.")
    rows = [
        (key, name, label, _spelled(cases.at[key, name]), cases.at[key, "cleaned"])
        for name in scores
        if name not in absent
        for key, label in zip(ids, _labels(sheet, name, scores[name]), strict=True)
        if label
    ]
    if not rows:
        raise MechkitError(f"The sheet holds no labels. Fill in {', '.join(scores)}.")
    compared = pd.DataFrame(rows, columns=["id", "metric", "label", "scored", "cleaned"])
    table = pd.DataFrame(
        {"metric": name, **_agreement(part)}
        for name, part in compared.groupby("metric", sort=False)
    )
    manifest = new_manifest("calibrate", sheet=sheet.attrs.get("source"), grades=grades.manifest)
    return Calibration(table=table, rows=compared, manifest=manifest)


def _cases(grades: Grades) -> pd.DataFrame:
    """Each distinct response, by an id that outlives a change of judge or of row order."""
    table = grades.table
    texts = (repr(case).encode() for case in zip(table["asked"], table["cleaned"], strict=True))
    # The letter keeps a spreadsheet from reading an id as a number.
    ids = pd.Index(["r" + hashlib.sha256(text).hexdigest()[:12] for text in texts], name="id")
    return table.set_axis(ids)[~ids.duplicated()].sort_index()


def _scores(grades: Grades) -> dict[str, dict[str, str]]:
    """The scores that a person can label, each with the spellings that its labels may have."""
    scores, metrics = {}, list(grades.metrics["metric"])
    for name in grades.scores:
        cells = grades.table[name]
        categories = [m.removeprefix(f"{name}=") for m in metrics if m.startswith(f"{name}=")]
        if categories and "." not in name:
            scores[name] = {label_key(category): category for category in categories}
        elif name not in CHECKS and cells.dtype.kind == "f" and cells.dropna().isin([0, 1]).all():
            scores[name] = TRUTH
    if not scores:
        raise MechkitError("There is nothing to label. Grade with a judge or a yes-or-no scorer.")
    return scores


def _labels(sheet: pd.DataFrame, name: str, spellings: dict[str, str]) -> list[str]:
    keys = [label_key(cell) for cell in sheet[find_column(sheet, name)]]
    for number, key in enumerate(keys, start=1):
        if key not in spellings and key not in NO_LABEL:
            options = suggest(key, dict.fromkeys(spellings.values()))
            raise MechkitError(f'Row {number} of the sheet labels {name} "{key}". {options}')
    return [spellings.get(key, "") for key in keys]


def _spelled(score: float | str) -> str:
    return score if isinstance(score, str) else {1.0: "yes", 0.0: "no"}.get(score, "")


def _agreement(compared: pd.DataFrame) -> dict[str, Any]:
    from scipy.stats import binomtest

    both = compared[compared["scored"] != ""]
    counts = {"labelled": len(compared), "abstained": len(compared) - len(both), "n": len(both)}
    if both.empty:
        return counts | dict.fromkeys(["agreement", "low", "high", "kappa"], np.nan)
    test = binomtest(int((both["label"] == both["scored"]).sum()), len(both))
    low, high = test.proportion_ci(method="wilson")
    shares = (both[side].value_counts(normalize=True) for side in ("label", "scored"))
    chance = pd.Series.mul(*shares).sum()
    kappa = (test.statistic - chance) / (1 - chance) if chance < 1 else np.nan
    return counts | {"agreement": test.statistic, "low": low, "high": high, "kappa": kappa}
