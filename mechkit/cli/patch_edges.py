"""`mechkit patch-edges`"""

from typing import Annotated, Any

from typer import Option

from mechkit.cli.flags.common import FramingFlags, ModelFlags, OutputFlags, Scheduler, Workers
from mechkit.cli.flags.pairs import Checkpoint, EdgeMethod, Edges, GraphFile, PairFlags, PairTable


def patch_edges(
    table: PairTable,
    model: ModelFlags,
    pairs: PairFlags,
    framing: FramingFlags,
    output: OutputFlags,
    edges: Edges = None,
    method: EdgeMethod = "exact",
    steps: Annotated[int, Option(help="Steps of integrated gradients, for attribution.")] = 1,
    confirm: Annotated[int, Option(help="Estimated edges to run exactly.")] = 0,
    checkpoint: Checkpoint = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    graph: GraphFile = None,
) -> None:
    """Score the edges between heads and MLPs, by patching each."""
    import mechkit as mk

    rows = pairs.read(table, framing)
    options: dict[str, Any] = {"edges": edges, "method": method, "steps": steps, "confirm": confirm}
    options |= {"workers": workers, "scheduler": scheduler, **vars(pairs), **framing.keywords()}
    with output.checkpoint(checkpoint) as folder:
        output.deliver(found := mk.patch_edges(model.load(), rows, checkpoint=folder, **options))
    if graph:
        found.write_graph(graph)
