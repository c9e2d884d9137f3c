"""The study's figure: every condition's measures, and its accuracy step by step."""

from dataclasses import dataclass

import pandas as pd

from mechkit.results import Axis, Chart, Heatmap, Result


@dataclass(frozen=True, kw_only=True, eq=False)
class Figure(Result):
    """Made to be exported. `table` holds the measures, and `turns` every scored turn."""

    turns: pd.DataFrame

    def chart(self) -> Chart:
        steps = self.turns.pivot_table("correct", "condition", "step", sort=False)
        measures = self.table.pivot_table("score", "condition", "measure", sort=False, dropna=False)
        panels = [
            Heatmap(
                grid.to_numpy(dtype=float),
                x=Axis(ticks=list(grid.columns)),
                y=Axis(ticks=list(grid.index)),
                title=title,
                label="share of traces",
                scale="sequential",
                limits=(0, 1),
                text=grid.map(lambda share: "" if pd.isna(share) else f"{share:.2f}").to_numpy(),
            )
            for title, grid in (("Right at each step", steps), ("Measures", measures))
        ]
        caption = (
            f"{self.manifest['model']}: {self.turns['trace'].nunique()} traces of "
            f"{self.turns['group'].nunique()} cases. Regression and rigidity are faults, so lower "
            "is better."
        )
        return Chart(panels, "A rule over seven turns", caption)
