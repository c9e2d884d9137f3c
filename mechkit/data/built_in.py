"""The built-in tasks: indirect object identification, and repeated random tokens."""

from typing import Any

import numpy as np
import pandas as pd

from mechkit.data.ids import TokenIds

IOI_SPANS = ("IO", "S1", "S2")

_TEMPLATES = (
    "While {} and {} waited at the {place}, {} handed a {thing} to",
    "Once {} and {} arrived at the {place}, {} passed a {thing} to",
    "As {} and {} walked through the {place}, {} offered a {thing} to",
    "Before {} and {} headed to the {place}, {} gave a {thing} to",
)
_NAMES = (
    *("Alice", "Ben", "Chris", "David", "Emily", "Frank", "Grace", "Henry", "Jack", "Kate"),
    *("Laura", "Mark", "Nick", "Paul", "Rachel", "Sam", "Sarah", "Tim", "Anna", "Peter"),
)
_PLACES = ("station", "garden", "library", "market", "museum", "office")
_THINGS = ("book", "key", "ticket", "letter", "coat", "map")


def ioi(count: int = 16, *, seed: int = 0) -> pd.DataFrame:
    """Make pairs for indirect object identification: the next word is the name not repeated.

    `corrupt` repeats the other name, which flips the answer; `fresh` has three new names. The
    columns `IO`, `S1` and `S2` are the spans of the indirect object and the subject's two mentions.

    Args:
        count: How many rows.
        seed: Of the choice of names, places and things.

    Example:
        >>> from mechkit import patching
        >>> row = patching.ioi(1).iloc[0]
        >>> row["clean"].count(row["answer"]), row["clean"].count(row["wrong"])
        (1, 2)
    """
    rng = np.random.default_rng(seed)
    rows = []
    for index in range(count):
        io, subject, *fresh = map(str, rng.choice(_NAMES, 5, replace=False))
        template = _TEMPLATES[index // 2 % len(_TEMPLATES)]
        scene = {"place": rng.choice(_PLACES), "thing": rng.choice(_THINGS)}
        row = {"answer": io, "wrong": subject}
        casts = {"clean": (io, subject, subject), "corrupt": (io, subject, io), "fresh": fresh}
        for column, names in casts.items():
            opening = names[:2] if index % 2 else names[1::-1]
            row[column] = template.format(*opening, names[2], **scene)
            prefix = "" if column == "clean" else f"{column}_"
            row |= {prefix + span: name for span, name in zip(IOI_SPANS, names, strict=True)}
        rows.append(row)
    first = ["clean", "corrupt", "fresh", "answer", "wrong"]
    return pd.DataFrame(rows)[first + [name for name in rows[0] if name not in first]]


def repeated(tokenizer: Any, count: int = 16, *, length: int = 20, seed: int = 0) -> pd.DataFrame:
    """`length` random tokens, and then the same again but for the last, which is the answer.

    In `corrupt` the first copy is of other tokens, and `wrong` is the last of those. Both begin
    with the tokenizer's BOS, if it has one.
    """
    special = {*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()}
    ordinary = np.setdiff1d(np.arange(len(tokenizer)), list(special))
    rng, rows = np.random.default_rng(seed), []
    lead = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
    for _ in range(count):
        tokens, other = rng.choice(ordinary, (2, length), replace=False).tolist()
        cells = lead + tokens + tokens[:-1], lead + other + tokens[:-1], tokens[-1:], other[-1:]
        rows.append(list(map(TokenIds, cells)))
    return pd.DataFrame(rows, columns=["clean", "corrupt", "answer", "wrong"])


def is_built_in(source: Any) -> bool:
    return isinstance(source, str) and source in ("ioi", "repeated")
