"""`mechkit subspace`"""

from typing import Annotated, Any

from typer import Option

from mechkit.cli.flags.common import FramingFlags, Layers, ModelFlags, OutputFlags
from mechkit.cli.flags.pairs import PairFlags, PairTable


def subspace(
    table: PairTable,
    model: ModelFlags,
    pairs: PairFlags,
    framing: FramingFlags,
    output: OutputFlags,
    site: Annotated[str, Option(help="Such as resid_post or neuron.")] = "resid_post",
    layers: Layers = "all",
    at: Annotated[str, Option(help="The positions or spans to try, as last,S2.")] = "last",
    rank: Annotated[str, Option(help="How many directions; several as 1,2,4.")] = "1",
    target: Annotated[str | None, Option(help="The column of what each swap should give.")] = None,
    share: Annotated[float, Option(help="Of the gap, which the effect must reach.")] = 0.1,
    steps: Annotated[int, Option(help="Of gradient descent, in each fit.")] = 30,
    batch: Annotated[int, Option(help="Pairs in a step.")] = 16,
    learning_rate: Annotated[float, Option(help="The first step's angle, in radians.")] = 0.3,
    control: Annotated[bool, Option(help="Run the controls, which a verdict needs.")] = True,
) -> None:
    """Learn directions whose swap between two prompts swaps the answer."""
    import mechkit as mk

    rows = pairs.read(table, framing)
    options: dict[str, Any] = {"site": site, "layers": layers, "at": at, "rank": rank}
    options |= {"target": target, "share": share, "steps": steps, "batch": batch}
    options |= {"learning_rate": learning_rate, "control": control}
    output.deliver(mk.subspace(model.load(), rows, **options, **vars(pairs), **framing.keywords()))
