"""The commands about one transcript, where a shell must say more than one verb takes."""

from pathlib import Path
from typing import Any

import mechkit as mk
from mechkit.cli.commands import command
from mechkit.cli.output import Output
from mechkit.cli.values import Loader
from mechkit.messages import MechkitError

JOB = "One transcript"


@command(JOB, "mechkit.explaining.resample:resample")
def resample(
    model: Loader,
    prompt: Any,
    *,
    outcome: str,
    base_url: str | None = None,
    key_env: str | None = None,
    **options: Any,
) -> "mk.Resampling":
    """Find the sentence at which a reply's outcome is settled, by continuing from each many times.

    Args:
        outcome: What is counted in each reply: a scorer, such as contains:Rome.
        base_url: An endpoint that serves --model, and can continue a reply.
        key_env: The variable that holds its key.
    """
    name = model.keywords.get("model")
    if (base_url and not name) or (key_env and not base_url):
        raise MechkitError("An endpoint needs both --base-url and --model.")
    served = mk.Endpoint(base_url, name, key_env=key_env) if base_url else model
    return mk.resample(served, prompt, outcome=outcome, **options)


@command(JOB, "mechkit.explaining.trace:trace")
def trace(
    model: Loader, prompt: Any, *, output: Output, graph: Path | None = None, **options: Any
) -> None:
    """Draw the neurons and heads behind one prompt's answer, and check each by ablating it.

    Args:
        graph: Also write circuit-tracer's JSON here.
    """
    output.deliver(found := mk.trace(model, prompt, **options))
    if graph:
        found.write_graph(graph)
