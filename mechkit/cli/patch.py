"""`mechkit patch`"""

from dataclasses import dataclass, replace
from typing import Annotated, Any

from typer import Option

from mechkit.cli.flags.common import (
    FramingFlags,
    Layers,
    ModelFlags,
    OutputFlags,
    Scheduler,
    Workers,
)
from mechkit.cli.flags.pairs import PairFlags, PairTable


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


def patch(
    table: PairTable,
    model: ModelFlags,
    cells: MapFlags,
    pairs: PairFlags,
    framing: FramingFlags,
    output: OutputFlags,
) -> None:
    """Map which activations carry the difference between clean and corrupted prompts."""
    from mechkit import patching
    from mechkit.patching.paths import parse_receivers

    rows = pairs.read(table, framing)
    parse_receivers(cells.to)
    verb: Any = patching.agreement if "," in pairs.corruption else patching.patch
    options = {**vars(cells), **vars(pairs), **framing.keywords()}
    if pairs.corrupt_model:
        options["corrupt_model"] = replace(model, model=pairs.corrupt_model, revision=None).load()
    output.deliver(verb(model.load(), rows, **options))
