"""The evidence ladder: one study file in, six verdicts and a report out.

`study` reads and checks a study. `climb` gathers each rung's evidence from a model, in steps that
are saved. `rungs` decides, and `report` tells.
"""

from mechkit.ladder.report.result import Report
from mechkit.ladder.report.side_effect import SideEffect
from mechkit.ladder.running import run
from mechkit.ladder.study.file import read_study

__all__ = ["Report", "SideEffect", "read_study", "run"]
