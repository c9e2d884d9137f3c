"""The result of `mk.transfer`."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd

from mechkit.messages import counted
from mechkit.probes.learner import unconverged_warning
from mechkit.probes.permutations import beats_permutations
from mechkit.probes.target import METRICS, Target
from mechkit.results import Axis, Chart, Heatmap, Result, text_table
from mechkit.stats import LEVEL, Check, Judged, Verdict

MOST_PRINTED = 8


@dataclass(frozen=True, kw_only=True, eq=False)
class Transfer(Result, Judged):
    """How a probe fitted on `train` scores on the held-out groups of `test`, for each pair.

    `p` is NaN for a pair that cannot be tested. `p_adjusted` is corrected for the whole matrix.
    """

    kind: ClassVar[str] = "transfer"
    target: Target
    predictions: np.ndarray  # [train, test, output, row], out of fold; NaN past a source's rows
    n_groups: int
    untestable: str | None
    unconverged: int

    @property
    def values(self) -> np.ndarray:
        """The scores as `[train, test]`."""
        return self._grid("score").to_numpy()

    def _summary(self) -> str:
        if len(self.table["test"].unique()) > MOST_PRINTED:
            away = self.table[self.table["train"] != self.table["test"]].groupby(
                "train", sort=False
            )
            shown = (
                away["score"].agg(["min", "median", "max"]).add_suffix(" elsewhere").reset_index()
            )
        else:
            shown = self.table[["train", "test", "layer", "score", "low", "high", "p_adjusted"]]
        table = text_table(shown.rename(columns={"score": self.target.metric}))
        return "\n".join([self._setting(), "", table, str(self.verdict)])

    def chart(self) -> Chart:
        scores, noun = self._grid("score"), self.manifest["across"] or ""
        printed = np.char.mod("%.2f", self.values) if scores.shape[1] <= MOST_PRINTED else None
        heatmap = Heatmap(
            self.values,
            x=Axis(f"scored on {noun}".strip(), ticks=list(scores.columns)),
            y=Axis(f"fitted on {noun}".strip(), ticks=list(scores.index)),
            label=f"held-out {METRICS[self.target.metric]}",
            center=self.target.chance,
            # R² has no floor, and one bad transfer would wash out every other colour.
            limits=(0, 1) if self.target.classes else (-1, 1),
            marks=self._grid("p_adjusted").to_numpy() <= LEVEL,
            low=self._grid("low").to_numpy(),
            high=self._grid("high").to_numpy(),
            text=printed,
        )
        caption = [self._setting(), f"Dots mark corrected p ≤ {LEVEL}.", *self.warnings]
        return Chart(
            [heatmap], f"Transfer of a probe for {self.target.describe()}", " ".join(caption)
        )

    def _grid(self, column: str) -> pd.DataFrame:
        grid = self.table.pivot(index="train", columns="test", values=column)
        return grid.reindex(index=self.table["train"].unique(), columns=self.table["test"].unique())

    def _setting(self) -> str:
        settings = self.manifest
        models = dict.fromkeys(
            model["name"] for model in settings["models"].values() if "name" in model
        )
        where = f" in {' and '.join(models)}" if models else ""
        aligned = ", aligned" if settings["align"] else ""
        return (
            f"Probe ({settings['probe']}) for {self.target.describe()}{where}{aligned}: "
            f"{counted(self.n_groups, 'group')}, each scored by a probe that never saw it."
        )

    @property
    def verdict(self) -> Verdict:
        """That each probe works on every other source. All must pass, so no p is corrected."""
        away = self.table[self.table["train"] != self.table["test"]]
        if not len(away) or away["p"].isna().all():
            return Verdict.not_testable(self.untestable or "No other source has both labels.")
        tested = away.dropna(subset="p")
        worst = next(tested.sort_values(["p", "score"], ascending=[False, True]).itertuples())
        case = (
            f'from "{worst.train}" to "{worst.test}", {METRICS[self.target.metric]} '
            f"{worst.score:.2f} [{worst.low:.2f}, {worst.high:.2f}] (p = {worst.p:.2g})."
        )
        checks = [
            beats_permutations(
                worst.p,
                tested["score"][tested["p"] > LEVEL].min(),
                self.n_groups,
                yes=f"Each transfer beats probes of permuted labels. The weakest is {case}",
                no=f"Not every transfer beats probes of permuted labels: {case}",
            )
        ]
        if len(tested) < len(away):
            why = f"Not every pair can be tested. {self.untestable or ''}".strip()
            checks.append(Check("design", "undecided", why))
        return Verdict(tuple(checks))

    @property
    def warnings(self) -> list[str]:
        inverted = self.table[(self.table["high"] < 0.5) & bool(self.target.classes)]
        pairs = [f'from "{row.train}" to "{row.test}"' for row in inverted.itertuples()]
        more = f" and {len(pairs) - 3} more" if len(pairs) > 3 else ""
        said = f"The probe is inverted, clearly below 0.5, {', '.join(pairs[:3])}{more}."
        return ([said] if pairs else []) + unconverged_warning(self.unconverged)
