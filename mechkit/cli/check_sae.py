"""`mechkit check-sae`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mechkit.cli.flags.common import FramingFlags, ModelFlags, OutputFlags, UsualText


def check_sae(
    source: Annotated[str, Argument(help="A dictionary's folder, or owner/repository/folder.")],
    model: ModelFlags,
    framing: FramingFlags,
    output: OutputFlags,
    texts: Annotated[Path | None, Option(help="A table, or a text on each line.")] = None,
    text: UsualText = None,
    limit: Annotated[int, Option(min=8, help="About how many tokens are read.")] = 20_000,
    site: Annotated[str | None, Option(help="Where it reads, if not as its file says.")] = None,
    layer: Annotated[int | None, Option(help="Likewise.")] = None,
    center: Annotated[bool | None, Option(help="It was trained on centred activations.")] = None,
    scale: Annotated[float | None, Option(help="Their factor in training.")] = None,
) -> None:
    """Say how well a sparse autoencoder fits a model. Elsewhere, use it as --site sae:SOURCE."""
    import mechkit as mk

    sae = mk.load_sae(source, site=site, layer=layer, center=center, scale=scale)
    rows = texts and framing.read_texts(texts)
    output.deliver(sae.check(model.load(), rows, text=text, limit=limit, **framing.keywords()))
