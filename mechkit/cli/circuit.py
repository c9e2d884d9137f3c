"""`mechkit circuit`"""

from typing import Annotated, Any

from typer import Option

from mechkit.cli.flags.common import FramingFlags, ModelFlags, OutputFlags, Scheduler, Workers
from mechkit.cli.flags.pairs import Checkpoint, EdgeMethod, Edges, GraphFile, PairFlags, PairTable


def circuit(
    table: PairTable,
    model: ModelFlags,
    pairs: PairFlags,
    framing: FramingFlags,
    output: OutputFlags,
    faithfulness: Annotated[float, Option(help="What the smallest circuit must keep.")] = 0.9,
    size: Annotated[int | None, Option(help="Take this many of the largest edges instead.")] = None,
    edges: Edges = None,
    method: EdgeMethod = "attribution",
    steps: Annotated[int | None, Option(help="Of integrated gradients.  [default: 5]")] = None,
    checkpoint: Checkpoint = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    graph: GraphFile = None,
) -> None:
    """Find a circuit on half of the pairs, and judge it on the rest."""
    import mechkit as mk

    rows = pairs.read(table, framing)
    options: dict[str, Any] = {"faithfulness": faithfulness, "size": size, "edges": edges}
    options |= {"method": method, "steps": steps, "workers": workers, "scheduler": scheduler}
    options |= {**vars(pairs), **framing.keywords()}
    with output.checkpoint(checkpoint) as folder:
        output.deliver(found := mk.circuit(model.load(), rows, checkpoint=folder, **options))
    if graph:
        found.write_graph(graph)
