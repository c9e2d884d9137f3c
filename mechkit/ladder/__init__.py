"""The evidence ladder: one study file in, six verdicts and a report out.

`study_file`, `material` and `plan` read and check a study. `climb` gathers each rung's evidence
from a `Lab`, whose `steps` are saved. `rungs` decides, and `report` and `page` tell.
"""

from mechkit.ladder._run import run
from mechkit.ladder.report import Report
from mechkit.ladder.side_effect import SideEffect

__all__ = ["Report", "SideEffect", "run"]
