"""`mechkit probe`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mechkit.cli.flags.common import (
    FramingFlags,
    ModelFlags,
    OutputFlags,
    Scheduler,
    Texts,
    Workers,
)
from mechkit.cli.flags.probing import ProbeFlags, activations


def probe(
    source: Annotated[Path, Argument(help="A table of prompts, or a cache FILE.h5.")],
    flags: ProbeFlags,
    model: ModelFlags,
    framing: FramingFlags,
    output: OutputFlags,
    text: Texts = None,
    holdout: Annotated[
        str | None, Option(help="Score only on unseen levels of this column.")
    ] = None,
    baselines: Annotated[
        list[str] | None, Option(help="A column that the probe should beat; repeat it.")
    ] = None,
    surface: Annotated[bool, Option(help="Compare with length and a bag of words.")] = True,
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Find where a label can be read from the activations, and test it."""
    from mechkit import probes

    columns = [holdout, *(baselines or ())]
    acts = activations(
        source, text, flags, model, framing, columns=columns, workers=workers, scheduler=scheduler
    )
    sweep = probes.probe(
        acts,
        holdout=holdout,
        baselines=baselines or (),
        surface=surface,
        workers=workers,
        scheduler=scheduler,
        **flags.keywords(model),
    )
    output.deliver(sweep)
