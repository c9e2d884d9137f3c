"""`mechkit transfer`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mechkit.cli.flags.common import FramingFlags, ModelFlags, OutputFlags, Texts
from mechkit.cli.flags.probing import ProbeFlags, activations
from mechkit.messages import MechkitError


def transfer(
    sources: Annotated[list[Path], Argument(help="Tables or caches; or one, with --across.")],
    flags: ProbeFlags,
    model: ModelFlags,
    framing: FramingFlags,
    output: OutputFlags,
    text: Texts = None,
    across: Annotated[str | None, Option(help="layer, position or a column of one source.")] = None,
    train: Annotated[list[str] | None, Option(help="Fit only on this source; repeat it.")] = None,
    align: Annotated[bool, Option("--align", help="Carry probes between models.")] = False,
) -> None:
    """Fit a probe in one condition, data set, layer, position or model, and score it in others."""
    from mechkit import probes
    from mechkit.probes.domains import AXES, check_across

    check_across(len(sources), across)
    if len(set(sources)) < len(sources):
        raise MechkitError("A source is given twice. Give each once.")
    distinct = len({source.stem for source in sources}) == len(sources)
    columns = [None if across in AXES else across]
    acts = {
        path.stem if distinct else str(path): activations(
            path, text, flags, model, framing, columns=columns
        )
        for path in sources
    }
    matrix = probes.transfer(acts, across=across, train=train, align=align, **flags.keywords(model))
    output.deliver(matrix)
