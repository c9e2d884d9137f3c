"""The built-in task: indirect object identification."""

import numpy as np
import pandas as pd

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
    """Sentences whose next word is the one of two names that was not repeated.

    `corrupt` repeats the other name, which flips the answer; `fresh` has three new names. The
    columns `IO`, `S1` and `S2` are the spans of the indirect object and the subject's two mentions.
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
