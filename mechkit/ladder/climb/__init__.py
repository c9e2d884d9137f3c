"""Each rung's evidence, gathered from a model and handed to that rung's rule in `rungs`."""

import sys
from collections.abc import Callable

from mechkit.ladder.climb import behavior, mechanism, representation, specificity
from mechkit.ladder.climb.study_run import StudyRun
from mechkit.ladder.rungs.verdict import NAMES, Rung


def climb(run: StudyRun, replica: StudyRun | None = None) -> tuple[Rung, ...]:
    """Every rung that the study asks for, whatever became of those below it."""
    gatherers: tuple[Callable[[StudyRun], Rung], ...] = (
        behavior.effect,
        behavior.controls,
        representation.correlation,
        lambda own: representation.generalization(own, replica),
        mechanism.intervention,
        specificity.specificity,
    )
    rungs = []
    for number, (name, gather) in enumerate(zip(NAMES, gatherers, strict=True), start=1):
        if number in run.study.rungs:
            print(f"Rung {number} of {len(NAMES)}: {name}", file=sys.stderr, flush=True)
            rungs.append(gather(run).beside(warnings=run.steps.notices.take()))
        elif not run.loaded.subject.behaves and number not in (3, 4):
            rungs.append(
                Rung(number, "not_run", "It needs answers. Give verbalizers for the labels.")
            )
        else:
            rungs.append(Rung(number, "not_run", "It is not among the rungs that were asked for."))
    return tuple(rungs)
