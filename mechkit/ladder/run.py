"""`mk.run`: from a study file to its report."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from mechkit.ladder.report.result import Report
from mechkit.ladder.study.file import IN_MEMORY, STUDIES, blame, read_study, study_from, study_path
from mechkit.messages import collecting_notices
from mechkit.options import Loading
from mechkit.results.verbs import verb


@verb()
def run(
    study: str | Path | Mapping[str, Any] | None = None,
    *,
    out: str | Path | None = None,
    rungs: str | int | Sequence[int] | None = None,
    model: Any = None,
    revision: str | None = None,
    **loading: Unpack[Loading],
) -> Report:
    """Test a study file's hypothesis rung by rung, from behavior to mechanism, and report on it.

    Every step of this evidence ladder is saved in `out`, with the report. A step that `out` holds
    already, made from the same inputs, is not done again.

    Args:
        study: A study file or its folder; or a dict of the same keys, whose `items` may be a
            DataFrame. By default, the starter study.
        out: The folder to save in. By default, `runs/` and the study's name.
        rungs: The rungs to run, in place of the study's.
        model: Whatever `mk.load` takes, in place of the study's.
        revision: A branch, tag or commit of that model.

    Notes:
        Each subfolder of `out` is a step: a saved result, with a `step.json` that says what it was
        made from. A step is reused while the weights, tokens, settings, seed and version of mechkit
        stay the same, and the model's numbers on one of the study's prompts. `steps` in the
        manifest lists the current ones. Their pages load the run's one `plotly.min.js`; for a page
        to send on its own, export it.

        - Rungs 1 and 2: `scores.*`, or `replies.*` and `outcome*`; then `swap.*`, `responses.*`,
          `grades`, `sampled_*` and `unclear.*`.
        - Rungs 3 and 4: `activations.*.h5`, `generated.*.h5`, `probe*`, `references`, `decode.*`,
          `unseen.*`, `carried.*` and `second.*`.
        - Rungs 5 and 6: `intervention`, `link.*` and `battery.*`.

        For the link, the probe is fitted again on the tune half, and added at its own layer at the
        median of the study's strengths. It and its 39 controls move the activations as little as
        they can in units of their own spread, since raw weights lie mostly along the dimensions
        that vary least, and miss a true link far more often.

        With an `outcome`, an item on which a judge abstains is left out of rungs 1 and 2, is a
        failure for the probes, and counts as unchanged at rung 5. Words quoted from the target's
        prompt are scored, and draw a warning. For a concept, of two edits that flip as many
        answers, the larger sum of tanh(margin / 5) wins.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("items.csv").write_text("prompt,answer,wrong\\nup:,down,up\\nold:,new,old")
        >>> _ = Path("study.yaml").write_text('''
        ... model: openai-community/gpt2
        ... items: items.csv
        ... conditions:
        ...   opposites: {role: target, prefix: "hot: cold, big: small, "}
        ...   unrelated: {role: control, prefix: "hot: table, big: river, "}
        ... ''')
        >>> report = mk.run("study.yaml", model=model, rungs=1)
        >>> report.height  # two items are too few to test even the first rung
        0
    """
    if isinstance(study, Mapping):
        named = {"model": getattr(model, "name", str(model))} if model is not None else {}
        path, declared = IN_MEMORY, study_from(named | dict(study), rungs=rungs)
    else:
        path = study_path(STUDIES / "starter" if study is None else study)
        declared = read_study(path, rungs=rungs)
    if model is None:
        model, revision = declared.model, revision or declared.revision
    name = path.resolve().parent.name if path.stem == "study" and path != IN_MEMORY else path.stem
    folder = Path("runs", name) if out is None else Path(out).expanduser()

    # Opening a saved report imports this file, so whatever needs torch waits until here.
    from mechkit.hooks import load
    from mechkit.ladder.climb import climb
    from mechkit.ladder.climb.models import open_models
    from mechkit.ladder.climb.report import make_report
    from mechkit.ladder.climb.steps import open_steps
    from mechkit.ladder.climb.study_run import StudyRun
    from mechkit.ladder.study.cost import announce_cost
    from mechkit.ladder.study.items import load_study
    from mechkit.ladder.study.plan import plan_study

    with collecting_notices() as notices:
        loaded = load_study(path, declared)
        opened: Callable[..., Any] = partial(load, **loading)
        hooked = None if isinstance(model, str | Path) else opened(model, revision=revision)
        plan, second = plan_study(loaded, hooked or str(model), revision)
        with open_steps(folder) as steps:
            models = open_models(loaded, hooked or opened(model, revision=revision), opened)
            first = StudyRun(models, plan, steps, opened)
            with blame(path, "probe.site"):
                first.model.cells(declared.probe.site)
            replica = None
            if second:
                models = dict.fromkeys(models, opened(declared.replicate))
                replica = StudyRun(models, second, steps, opened, "second.")
            announce_cost(plan, first.models[declared.host])
            report = make_report(first, climb(first, replica, notices), replica)
            report.save(folder)
    return report
