"""`mechkit patch`"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from mechkit.cli.flags.common import (
    FramingFlags,
    Group,
    Layers,
    ModelFlags,
    OutputFlags,
    Scheduler,
    Seed,
    Workers,
)


@dataclass(frozen=True)
class MapFlags:
    """Which cells are patched, and how."""

    site: Annotated[str, Option(help="Such as resid_pre, attn_out, mlp_out or head.")] = "resid_pre"
    by: Annotated[str | None, Option(help="position, head, span, head,position or layer.")] = None
    layers: Layers = "all"
    heads: Annotated[str, Option(help="Written as layers are.")] = "all"
    at: Annotated[str | None, Option(help="Only these positions or spans, such as -40:.")] = None
    window: Annotated[int, Option(help="Layers patched together in each cell.")] = 1
    method: Annotated[str, Option(help="exact, attribution (an estimate) or path.")] = "exact"
    steps: Annotated[int, Option(help="Steps of integrated gradients, for attribution.")] = 1
    confirm: Annotated[int, Option(help="Estimated cells to run exactly.")] = 0
    to: Annotated[str, Option(help="A path's end: logits, 9.6.q or 10.mlp.")] = "logits"
    control: Annotated[int, Option(help="Top cells to run again with mismatched donors.")] = 3
    workers: Workers = None
    scheduler: Scheduler = None


@dataclass(frozen=True)
class PairFlags:
    """What the pairs are, and what is measured on them."""

    clean: Annotated[str, Option(help="The column or template of clean prompts.")] = "clean"
    corrupt: Annotated[str, Option(help="That of corrupted prompts.")] = "corrupt"
    answer: Annotated[str, Option(help="The column of the clean prompts' answers.")] = "answer"
    wrong: Annotated[str, Option(help="The column of wrong answers.")] = "wrong"
    group: Group = None
    spans: Annotated[str, Option(help="Columns whose text marks a span, as A,B.")] = ""
    align: Annotated[str, Option(help="Match unequal prompts by their end or spans.")] = "end"
    corrupt_system: Annotated[Path | None, Option(help="The corrupted run's --system.")] = None
    corrupt_prefix: Annotated[Path | None, Option(help="The corrupted run's --prefix.")] = None
    corrupt_model: Annotated[str | None, Option(help="The corrupted run's --model.")] = None
    corruption: Annotated[
        str, Option(help="pair, resample, mean, zero or noise. Give A,B to see how maps agree.")
    ] = "pair"
    mode: Annotated[str | None, Option(help="denoise or noise.")] = None
    metric: Annotated[
        str, Option(help="logit_diff, margin, probability, kl or token_sets; several as A,B.")
    ] = "logit_diff"
    noise: Annotated[float, Option(help="Standard deviations, for --corruption noise.")] = 3.0
    donors: Annotated[Path | None, Option(help="A cache captured --at all.")] = None
    seed: Seed = 0


def patch(
    table: Annotated[str, Argument(help="Pairs of prompts with their answers, ioi, or repeated.")],
    model: ModelFlags,
    cells: MapFlags,
    pairs: PairFlags,
    framing: FramingFlags,
    output: OutputFlags,
) -> None:
    """Map which activations carry the difference between clean and corrupted prompts."""
    from mechkit import patching
    from mechkit.data import find_column, row_texts
    from mechkit.data.tasks import is_task
    from mechkit.patching.paths import parse_receivers

    rows: Any = table
    if not is_task(table):  # a misspelt column is named before the model loads
        row_texts(rows := framing.read(table), pairs.clean)
        find_column(rows, pairs.answer)
    parse_receivers(cells.to)
    verb: Any = patching.agreement if "," in pairs.corruption else patching.patch
    options = {**vars(cells), **vars(pairs), **framing.keywords()}
    if pairs.corrupt_model:
        options["corrupt_model"] = replace(model, model=pairs.corrupt_model, revision=None).load()
    output.deliver(verb(model.load(), rows, **options))
