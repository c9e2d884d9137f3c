"""`mechkit check`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mechkit.cli.flags.common import FramingFlags
from mechkit.messages import MechkitError


def check(
    file: Annotated[Path, Argument(help="A study file or its folder, or a table.")],
    framing: FramingFlags,
    model: Annotated[str | None, Option(help="A hub name or a folder.")] = None,
    revision: Annotated[str | None, Option(help="A branch, tag or commit of the model.")] = None,
    text: Annotated[list[str] | None, Option(help="A column or a template; may be twice.")] = None,
    answer: Annotated[str | None, Option(help="The column of right answers.")] = None,
    wrong: Annotated[str | None, Option(help="The column of wrong answers.")] = None,
    group: Annotated[str | None, Option(help="The column of source items.")] = None,
    at: Annotated[str | None, Option(help="Positions with commas, such as last,span:COL.")] = None,
) -> None:
    """Show the exact tokens, positions, size and cost. No weights are loaded."""
    from mechkit.ladder.study.preview import preview_study, preview_table

    columns = {"text": text, "answer": answer, "wrong": wrong, "group": group, "at": at}
    given = {name: value for name, value in columns.items() if value}
    if not (file.is_dir() or file.suffix.lower() in (".yaml", ".yml")):
        print(preview_table(file, model, revision, ids=framing.ids, **given, **framing.keywords()))  # type: ignore[arg-type]
    elif given or framing != FramingFlags():
        raise MechkitError("A study's file sets its columns and prompts. Give only --model here.")
    else:
        print(preview_study(file, model, revision))
