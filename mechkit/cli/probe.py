"""`mechkit probe`"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from mechkit.cli.flags.common import (
    FramingFlags,
    ModelFlags,
    OutputFlags,
    Response,
    Scheduler,
    Texts,
    Workers,
)
from mechkit.cli.flags.probing import ProbeFlags, activations, is_cache


def probe(
    source: Annotated[Path, Argument(help="A table of prompts, or a cache FILE.h5.")],
    flags: ProbeFlags,
    model: ModelFlags,
    framing: FramingFlags,
    output: OutputFlags,
    text: Texts = None,
    response: Response = None,
    pool: Annotated[str | None, Option(help="mean, max or attention, over all tokens.")] = None,
    features: Annotated[int | None, Option(help="Use only the best so many features.")] = None,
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
    from mechkit.probes.learner import Learner

    columns = [holdout, *(baselines or ())]
    Learner.of(flags.kind, pool=pool, features=features)
    if pool and not flags.at and not is_cache(source, text, framing):
        flags = replace(flags, at="response" if response else "all")
    more: Any = {"response": response, "workers": workers, "scheduler": scheduler}
    acts = activations(
        source, text, flags, model, framing, columns=columns, pooled=bool(pool), **more
    )
    sweep = probes.probe(
        acts,
        pool=pool,
        features=features,
        holdout=holdout,
        baselines=baselines or (),
        surface=surface,
        workers=workers,
        scheduler=scheduler,
        **flags.keywords(model),
    )
    output.deliver(sweep)
