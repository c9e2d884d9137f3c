"""`mechkit logit-attribution`"""

from typing import Annotated, Any

from typer import Argument, Option

from mechkit.cli.flags.common import FramingFlags, Group, ModelFlags, OutputFlags, Seed, UsualText


def logit_attribution(
    table: Annotated[str, Argument(help="Prompts with their answers, ioi, or repeated.")],
    model: ModelFlags,
    framing: FramingFlags,
    output: OutputFlags,
    text: UsualText = None,
    answer: Annotated[str, Option(help="The column of right answers.")] = "answer",
    wrong: Annotated[str, Option(help='That of wrong ones; "" for the answer\'s logit.')] = "wrong",
    group: Group = None,
    neurons: Annotated[str | None, Option(help="Layers whose MLP is split into neurons.")] = None,
    seed: Seed = 0,
) -> None:
    """Split an answer's logit into the direct shares of heads and MLPs."""
    import mechkit as mk

    rows = framing.read_or_task(table)
    options: dict[str, Any] = {"text": text, "answer": answer, "wrong": wrong, "group": group}
    options |= {"neurons": neurons, "seed": seed, **framing.keywords()}
    output.deliver(mk.logit_attribution(model.load(), rows, **options))
