"""The study's figure: every condition's measures, and its accuracy step by step."""

import pandas as pd

from mechkit.scripting import Axis, Chart, Heatmap


def chart(measures: pd.DataFrame, turns: pd.DataFrame, model: str) -> Chart:
    grids = {
        "Right at each step": turns.pivot_table("correct", "condition", "step", sort=False),
        "Measures": measures.pivot_table("score", "condition", "measure", sort=False, dropna=False),
    }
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
        for title, grid in grids.items()
    ]
    caption = (
        f"{model}: {turns['trace'].nunique()} traces of {turns['group'].nunique()} cases. "
        "Regression and rigidity are faults, so lower is better."
    )
    return Chart(panels, "A rule over seven turns", caption)
