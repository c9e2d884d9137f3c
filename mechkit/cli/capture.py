"""`mechkit capture`"""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mechkit.cli.flags.common import (
    FramingFlags,
    Json,
    Layers,
    ModelFlags,
    Response,
    Scheduler,
    Texts,
    Workers,
)


def capture(
    table: Annotated[Path, Argument(help="A CSV, TSV, JSON, JSON Lines, Parquet or xlsx file.")],
    model: ModelFlags,
    framing: FramingFlags,
    out: Annotated[Path, Option(help="The cache, FILE.h5. An unfinished one is resumed.")],
    text: Texts = None,
    site: Annotated[str, Option(help="Sites with commas, or sae:SOURCE.")] = "resid_post",
    layers: Layers = "all",
    at: Annotated[str, Option(help="Positions with commas, such as last,mean,span:COL.")] = "last",
    answers: Annotated[str, Option(help="The columns that fix `decision`.")] = "answer,wrong",
    max_new_tokens: Annotated[int, Option(min=1, help="The longest response to generate.")] = 32,
    response: Response = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace another capture.")] = False,
    workers: Workers = None,
    scheduler: Scheduler = None,
    json: Json = False,
) -> None:
    """Save the activations of a table's prompts."""
    from mechkit import cache

    activations = cache.capture(
        partial(model.load),  # loaded where it runs, and once the table has been checked
        framing.read(table),
        text=text or "prompt",
        site=site,
        layers=layers,
        at=at,
        out=out,
        overwrite=overwrite,
        answers=answers,
        max_new_tokens=max_new_tokens,
        response=response,
        workers=workers,
        scheduler=scheduler,
        **framing.keywords(),
    )
    print(activations.to_json() if json else activations.summary())
