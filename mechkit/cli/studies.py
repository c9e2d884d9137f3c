"""The commands for studies, and those for saved results."""

import sys
from collections.abc import Sequence
from pathlib import Path
from shlex import quote
from typing import Any

import mechkit as mk
from mechkit.cli.commands import command
from mechkit.cli.output import Output
from mechkit.cli.values import Loader
from mechkit.messages import MechkitError


@command("Studies")
def run(
    study: Path | None = None,
    *,
    model: Loader,
    output: Output,
    out: Path | None = None,
    rungs: str | None = None,
) -> None:
    """Climb the evidence ladder: how far is a claim about a prompt supported?

    Args:
        study: A study file or its folder. By default, the starter study.
        out: The study's folder. By default, runs/NAME.
        rungs: Such as 1,2, in place of the study's.
    """
    output.deliver(report := mk.run(study, out=out, rungs=rungs, **model.keywords))
    steps, redone = len(report.manifest["steps"]), len(report.manifest["redone"])
    reused = f" ({steps - redone} of {steps} steps were saved already)" if redone < steps else ""
    page = Path(report.manifest["folder"], "report.html")
    print(f"\nThe report is {page}{reused}", file=sys.stderr)


@command("Studies")
def init(name: str, folder: Path) -> None:
    """Write a study to edit.

    Args:
        name: starter, paired, refusal, truth or finetune.
        folder: Where to write it. Nothing there is replaced.
    """
    from mechkit.ladder.study.file import copy_study

    files = copy_study(name, folder)
    print(f"Wrote {', '.join(file.name for file in files)} in {folder}. Edit them, and then:")
    for script in (file for file in files if file.suffix == ".py"):
        print(f"  python {quote(str(script))}")
    print(f"  mechkit check {quote(str(folder))}\n  mechkit run {quote(str(folder))}")


@command("Studies", "mechkit.ladder.study.preview:preview_table")
def check(file: Path, *, ids: str = "", **options: Any) -> None:
    """Show the exact tokens, positions, size and cost. No weights are loaded.

    Args:
        file: A study file or its folder, or a table.
    """
    from mechkit.ladder.study.preview import preview_study, preview_table

    if not (file.is_dir() or file.suffix.lower() in (".yaml", ".yml")):
        print(preview_table(file, ids=ids, **options))
    elif ids or set(options) - {"model", "revision"}:
        raise MechkitError("A study's file sets its columns and prompts. Give only --model here.")
    else:
        print(preview_study(file, **options))


@command("Results")
def show(result: Path, *, json: bool = False) -> None:
    """Print a saved result. No model is loaded.

    Args:
        result: A result's folder, a study's folder or a cache file.
        json: Print JSON in place of the summary.
    """
    Output(None, json).deliver(mk.open(result))


@command("Results")
def export(
    results: list[Path],
    file: Path,
    *,
    width: str | None = None,
    height: str | None = None,
    title: str | None = None,
    caption: str | None = None,
    panels: str | None = None,
    panel_titles: Sequence[str] | None = None,
    color_range: str | None = None,
    x_label: str | None = None,
    y_label: str | None = None,
    x_limits: str | None = None,
    y_limits: str | None = None,
    dots: bool = True,
    overlay: str | None = None,
    labels: Sequence[str] | None = None,
    groups: Sequence[str] | None = None,
    edges: int | None = None,
) -> None:
    """Write a saved result as a figure or a table. No model is loaded.

    Args:
        results: A saved result; several become panels.
        file: Ends in .pdf, .svg, .png, .html or .csv.
        width: 3.3in, 85mm, or column, text or page.
        height: By default, what the content needs.
        title: Your own title; "" for none.
        caption: Your own caption; "" for none.
        panels: Which of each result's panels to draw, counted from 0, such as 0,2.
        panel_titles: One for each panel.
        color_range: The ends of every map's colour bar, such as -1,1.
        x_label: Of every panel.
        y_label: Of every panel.
        x_limits: Of every plot, such as 0,11.
        y_limits: Of every plot.
        dots: Mark significant cells.
        overlay: layer or depth: like curves share one set of axes.
        labels: For an overlay, a name for each result.
        groups: A name for some of a diagram's heads, as "name movers=9.6,9.9".
        edges: How many of a diagram's largest edges to draw.
    """
    look: Any = dict(locals())
    for name in ("results", "file", "width", "height"):
        del look[name]
    if groups:
        if not all("=" in group for group in groups):
            raise MechkitError('Write a group as its name and its heads: "name movers=9.6,9.9".')
        look["groups"] = dict(group.rsplit("=", 1) for group in groups)
    first, *beside = opened = [mk.open(path) for path in results]
    for path, saved in zip(results, opened, strict=True):
        if not isinstance(saved, mk.Result):
            raise MechkitError(f"{path} is a cache, which has no figure. Probe it and export that.")
    print(first.export(file, beside=beside, width=width, height=height, **look))
