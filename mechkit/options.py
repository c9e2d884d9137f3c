"""The keywords that verbs share, each with its type, its default and its meaning, said once.

A verb takes a group of them as `**options: Unpack[Group]`. Nothing heavy is imported here, since
`mechkit --help` reads this too.
"""

import re
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict


class Framing(TypedDict, total=False):
    """How a row's text becomes a prompt."""

    system: str | Path | None
    prefix: str | Path | None
    chat: bool
    bos: bool | None
    answer_sep: str | None
    template_args: Mapping[str, Any] | None
    literal: bool


class InheritedFraming(Framing, total=False):
    """The same, where the defaults are those of a probe's own texts."""


class TranscriptOptions(Framing, total=False):
    """Of a verb that takes one prompt."""

    sample: str | int | None
    epoch: int


class TextOptions(Framing, total=False):
    text: str | None


class _Answers(TypedDict, total=False):
    answer: str | None
    wrong: str | Sequence[str] | None
    group: str | None


class AnswerOptions(_Answers, TextOptions, total=False):
    """Prompts with a right and a wrong answer."""


class ItemOptions(AnswerOptions, total=False):
    sides: str | Sequence[str] | None
    verbalizer: Mapping[str, str] | None


class TaskOptions(ItemOptions, total=False):
    corrupt: str
    spans: str | Sequence[str]


class PairOptions(_Answers, Framing, total=False):
    """Pairs of a clean and a corrupted run."""

    clean: str
    corrupt: str
    spans: str | Sequence[str]
    align: str
    corrupt_system: str | Path | None
    corrupt_prefix: str | Path | None
    noise: float
    donors: Any
    edits: Any
    seed: int


class SwapOptions(PairOptions, total=False):
    corrupt_model: Any


class EdgeOptions(PairOptions, total=False):
    mode: str | None


class PatchOptions(SwapOptions, EdgeOptions, total=False):
    """All that sets up an activation patch."""

    routing: str


class MapOptions(PatchOptions, total=False):
    """Those of `mk.patch`, for a verb that makes several maps."""

    site: Any
    by: str | None
    layers: Any
    heads: Any
    units: Any
    at: Any
    window: int
    method: str
    steps: int
    confirm: int
    to: str | Sequence[str]
    control: int
    checkpoint: str | Path | None
    workers: int | None
    scheduler: str | None


class Loading(TypedDict, total=False):
    """Those of `mk.load` that hold for every model of a study."""

    tokenizer: Any
    backend: str | None
    device: Any
    dtype: Any
    fast: bool
    blocks: str | None
    remote: bool | str
    offload_folder: str | Path | None


class Conditions(TypedDict, total=False):
    """How a command picks two conditions from the rows of caches."""

    where: Sequence[str]
    against: Sequence[str]


DEFAULTS: Mapping[str, Any] = {
    **{"chat": False, "literal": False, "answer": "answer", "wrong": "wrong", "spans": ()},
    **{"clean": "clean", "corrupt": "corrupt", "align": "end", "noise": 3.0},
    **{"edits": (), "seed": 0, "site": "resid_pre", "layers": "all", "heads": "all", "window": 1},
    "units": "all",
    "routing": "free",
    "dots": True,
    **{"method": "exact", "steps": 1, "confirm": 0, "to": "logits", "control": 0},
    **{"fast": True, "remote": False, "epoch": 1},
}  # of any other keyword in a group, None

# A verb's docstring may say more of any of these, and need say nothing.
MEANINGS = {
    "model": "A model from `mk.load`, or its name.",
    "items": 'A `Task`, or a table with a prompt, an answer and a wrong answer in each row; "ioi"; '
    'or "repeated".',
    "pairs": 'A `Task`, or a table with the columns clean, corrupt, answer and wrong; "ioi"; or '
    '"repeated".',
    "prompt": "A text, a list of messages, a file of either, or an Inspect log or sample.",
    "response": "The reply. By default the assistant's message at the end of the prompt, or else "
    "the model's greedy one.",
    "sample": "Its id, in an Inspect log of several.",
    "epoch": "Of that sample.",
    "text": "A column, a template over columns, or a column of chat messages. By default "
    "`prompt`, `text` or `clean`.",
    "answer": "The column of right answers.",
    "wrong": "The column of wrong answers, or several.",
    "group": "The column of source items, by default `group` if there is one.",
    "sides": "The two values of the column `side`, in the order that fixes the sign of M.",
    "verbalizer": "A phrase for each side, in place of the answer columns. A further key is a "
    "further outcome.",
    "rule": """A phrase's score is the "mean" or the "sum" of its tokens' log-probabilities.""",
    "system": "A system prompt, or its file. It implies `chat`.",
    "prefix": "Text, or a file of text, that goes before each row's own.",
    "chat": "Apply the tokenizer's chat template.",
    "bos": "Force a BOS token on or off. By default, whatever the tokenizer does.",
    "answer_sep": "What joins a prompt and its answer.",
    "template_args": "Passed on to the chat template.",
    "literal": "Keep as text a control token that a row spells out, such as <|im_end|>.",
    "clean": "The clean prompts: a column or a template.",
    "corrupt": "The corrupted prompts: a column or a template.",
    "spans": "Columns whose text marks a stretch of the clean prompt.",
    "align": 'How prompts of unequal length are matched: from the "end", or by "spans".',
    "corrupt_system": "The corrupted run's system prompt, for one item under two conditions.",
    "corrupt_prefix": "The corrupted run's prefix, for one item under two conditions.",
    "corrupt_model": "Another model that makes the corrupted run, such as a fine-tune's base.",
    "corruption": "pair, resample, mean, zero or noise.",
    "mode": '"denoise" puts clean values into the corrupted run, and "noise" the reverse.',
    "routing": 'In a mixture of experts, "frozen" holds the weights of the experts under a patch.',
    "metric": "logit_diff, margin, probability, log_probability, token_sets, kl, loss, or a "
    "function of the next token's log-probabilities and the row, which may be named as "
    "FILE.py:FUNCTION.",
    "noise": """Of the corruption "noise", in standard deviations of the span's embeddings.""",
    "donors": 'Activations captured at="all": the donors, or the rows of the mean.',
    "by": 'position, head, span, "head,position", "head,span", layer or unit.',
    "site": "One of `model.sites`.",
    "layers": 'Only these layers: 6, a list, "0,4,8", or a slice such as "4:12:2".',
    "heads": "Only these heads.",
    "units": 'With by="unit", only these.',
    "at": 'Only these positions: indices, slices such as "-40:", and spans.',
    "window": "How many neighbouring layers each cell patches together.",
    "method": '"exact"; "attribution", an estimate from gradients; or "path".',
    "steps": "With attribution, integrate the gradient over so many steps, from the corrupted "
    "prompt or from the ablation.",
    "confirm": "With attribution, also run this many of the largest exactly.",
    "to": 'With "path", the receivers that each patch goes straight to, such as 9.6.q or 10.mlp.',
    "control": "How many of the largest cells are run again with another group's donors.",
    "baseline": "A prompt that asks for the same thing, or its file, to compare the edit with. "
    'It is a system prompt in a chat, and else a prefix; {"prefix": ...} says which.',
    "edits": "In force in every run.",
    **dict.fromkeys(Loading.__annotations__, "As for `mk.load`."),
    "where": "Keep the rows with col=a, col!=a or col=a|b.",
    "against": "The rows of the second condition, written as `where` is.",
    "ids": "Columns that hold token ids, as A,B.",
    "seed": "Of every random choice.",
    "workers": "Share the work among so many local processes, one for each GPU.",
    "scheduler": "Share the work on the Dask cluster at this address.",
    "checkpoint": "A folder for finished work, from which a killed run goes on.",
}


def documented_arguments(docstring: str) -> dict[str, str]:
    """What the section `Args:` of a cleaned docstring says of each."""
    section = re.search(r"^Args:\n((?:    .*\n?)+)", docstring, flags=re.M)
    entries = re.split(r"\n(?=\S)", textwrap.dedent(section[1]).strip()) if section else []
    parts = (" ".join(entry.split()).partition(": ") for entry in entries)
    return {name: meaning for name, _, meaning in parts}
