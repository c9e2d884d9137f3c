"""Flags for pairs of clean and corrupted prompts."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from mechkit.cli.flags.common import FramingFlags, Group, Seed

PairTable = Annotated[str, Argument(help="Pairs of prompts with their answers, ioi, or repeated.")]
Edges = Annotated[str | None, Option(help="Edges, as m0->m4,a9.h9->logits; or a file of them.")]
EdgeMethod = Annotated[str, Option(help="exact, or attribution (an estimate).")]
Checkpoint = Annotated[Path | None, Option(help="A folder from which a killed run resumes.")]
GraphFile = Annotated[Path | None, Option(help="Also write EAP-IG's and MIB's JSON here.")]


@dataclass(frozen=True)
class PairFlags:
    """What the pairs are, and what is measured on them."""

    clean: Annotated[str, Option(help="The column or template of clean prompts.")] = "clean"
    corrupt: Annotated[str, Option(help="That of corrupted prompts.")] = "corrupt"
    answer: Annotated[str, Option(help="The column of the clean prompts' answers.")] = "answer"
    wrong: Annotated[str, Option(help="The column of wrong answers.")] = "wrong"
    group: Group = None
    spans: Annotated[str, Option(help="Columns whose text marks a span, as A,B.")] = ""
    align: Annotated[str, Option(help="Match unequal prompts by their end or spans.")] = "end"
    corrupt_system: Annotated[Path | None, Option(help="The corrupted run's --system.")] = None
    corrupt_prefix: Annotated[Path | None, Option(help="The corrupted run's --prefix.")] = None
    corrupt_model: Annotated[str | None, Option(help="The corrupted run's --model.")] = None
    corruption: Annotated[
        str, Option(help="pair, resample, mean, zero or noise. Give A,B to see how maps agree.")
    ] = "pair"
    mode: Annotated[str | None, Option(help="denoise or noise.")] = None
    metric: Annotated[
        str, Option(help="logit_diff, margin, probability, kl or token_sets; several as A,B.")
    ] = "logit_diff"
    noise: Annotated[float, Option(help="Standard deviations, for --corruption noise.")] = 3.0
    donors: Annotated[Path | None, Option(help="A cache captured --at all.")] = None
    seed: Seed = 0

    def read(self, table: str, framing: FramingFlags) -> Any:
        """A task's name, or the table, with a misspelt column named before any model loads."""
        from mechkit.data import find_column, row_texts

        if not isinstance(rows := framing.read_or_task(table), str):
            row_texts(rows, self.clean)
            find_column(rows, self.answer)
        return rows
