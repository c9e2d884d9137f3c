from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mechkit.cli._options import FramingFlags, ModelFlags, OutputFlags, Seed, Text, open_direction


def generate(
    table: Annotated[Path, Argument(help="Prompts.")],
    model: ModelFlags,
    framing: FramingFlags,
    output: OutputFlags,
    text: Text = "prompt",
    direction: Annotated[Path | None, Option(help="A saved direction to add throughout.")] = None,
    strength: Annotated[float, Option(help="Multiplies the direction.")] = 1.0,
    max_new_tokens: Annotated[int, Option(help="The most tokens in a response.")] = 32,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 0.0,
    top_p: Annotated[float, Option(help="Sample from this much of the probability.")] = 1.0,
    repeats: Annotated[int, Option(help="Samples for each prompt.")] = 1,
    seed: Seed = 0,
) -> None:
    """Continue each prompt, with or without steering."""
    import mechkit as mk
    from mechkit.data import read_table, row_texts

    rows = read_table(table)
    row_texts(rows, text)  # a misspelt column is named before the model loads
    edits = [mk.Add(open_direction(direction), strength, on="both")] if direction else []
    generations = mk.generate(
        model.load(),
        rows,
        text=text,
        edits=edits,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_p=top_p,
        repeats=repeats,
        seed=seed,
        **framing.keywords(),
    )
    output.deliver(generations)
