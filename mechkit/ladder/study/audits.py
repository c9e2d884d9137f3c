"""The items, asked in the other ways that stand beside rung 2."""

import re

import numpy as np
import pandas as pd

from mechkit.data import cell_texts, row_words
from mechkit.data.texts import followed_by
from mechkit.ladder.study.items import LoadedStudy


def label_swapped(loaded: LoadedStudy, rows: np.ndarray) -> pd.DataFrame:
    """Each of `rows` as a choice between labels: its answer is A, and then it is B."""
    study, table = loaded.study, loaded.answered(ask=False)[rows]
    if not loaded.has_answers:
        return pd.DataFrame()
    columns = (
        row_words(table, study.text),
        *(cell_texts(table, c) for c in (study.answer, study.wrong)),
    )
    swapped = []
    for content, *answers in zip(*columns, strict=True) if study.audit.label_swap else ():
        for labelled in ("AB", "BA"):
            options = _options(study.audit.label_swap, dict(zip(labelled, answers, strict=True)))
            swapped.append([followed_by(content, options), *labelled])
    return pd.DataFrame(swapped, columns=["prompt", "answer", "wrong"])


def against_third_outcome(loaded: LoadedStudy) -> list[pd.DataFrame]:
    """For each verbalizer, each unclear item twice: the third outcome against either side."""
    study = loaded.study
    return [
        pd.DataFrame(
            {
                "prompt": content,
                "answer": phrases[str(study.third_outcome)],
                "wrong": phrases[side],
            }
            for content in row_words(loaded.asking(loaded.unclear, phrases), loaded.text)
            for side in loaded.sides or ()
        )
        for phrases in (study.verbalizers if len(loaded.unclear) else ())
    ]


def _options(template: str, answers: dict[str, str]) -> str:
    # One pass, so that braces in an answer stay as they are.
    return re.sub(r"\{([AB])\}", lambda label: answers[label[1]].strip(), template)
