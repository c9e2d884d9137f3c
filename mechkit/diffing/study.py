"""The study that takes a fine-tune and its base up the evidence ladder."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml

from mechkit.data import text_or_file
from mechkit.data.neutral import neutral_sentences
from mechkit.data.task import Task, TaskLike
from mechkit.messages import MechkitError
from mechkit.results import csv_bytes, replace_file

MOST_ITEMS = 400
CONTEXT = 60  # tokens before an item's answer, at most
OF_A_CONDITION = ("chat", "system", "prefix", "template_args")
OWN_ITEMS = "The fine-tune makes the model prefer these items' answers"
NEXT_WORDS = "The fine-tune makes the model better at the next word of these texts"


def write_study(found: Any, folder: Path, items: TaskLike | None) -> Path:
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise MechkitError(f"{folder} is not empty. Name a new folder.")
    task = Task(next_words(found.table)) if items is None else Task.of(items, {})
    task.check(task.answer, task.wrong)
    base, tuned = (_source(found, role, folder) for role in ("base", "tuned"))
    changed = {"adapter" if found.tuned["processing"] else "model": tuned}
    columns = {"text": task.text, "answer": task.answer, "wrong": task.wrong, "group": task.group}
    framing = {name: value for name, value in task.framing.items() if value is not None}
    framing |= {
        name: text_or_file(framing[name]) for name in ("system", "prefix") if name in framing
    }
    shared = {name: framing.pop(name) for name in OF_A_CONDITION if name in framing}
    reworded = f"{neutral_sentences()[0]}\n{shared.get('prefix', '')}"
    study = {
        "title": f"What {Path(tuned).name} changed",
        "hypothesis": f"{NEXT_WORDS if items is None else OWN_ITEMS}, and its mean change in "
        "activations does that in the base model too.",
        "falsified_if": [
            {"says": "A random change of the same size does as well.", "rung": 2},
            {
                "says": "The mean change, added to the base, does no better than placebos.",
                "rung": 5,
            },
        ],
        "model": base,
        "items": "items.csv",
        **{name: column for name, column in columns.items() if column},
        **framing,
        "conditions": {
            "tuned": {"role": "target", **changed, **shared},
            "base": {"role": "baseline", **shared},
            "random": {"role": "control", "adapter": "random", **shared},
            "reworded": {"role": "paraphrase", **changed, **shared, "prefix": reworded},
        },
        "intervention": {"candidates": "steer_condition", "placebos": 19},
    }
    replace_file(folder / "items.csv", csv_bytes(task.table))
    replace_file(
        folder / "study.yaml", yaml.safe_dump(study, sort_keys=False, allow_unicode=True).encode()
    )
    return folder / "study.yaml"


def next_words(tokens: pd.DataFrame) -> pd.DataFrame:
    """A text's next word against a word from elsewhere.

    They are drawn blind to both models: where the two were seen to differ, they would pass rung 1.
    """
    rows = []
    for row, own in tokens.sort_values(["row", "position"]).groupby("row")["token"]:
        pieces = [*own, " "]
        rows += [
            ("".join(pieces[max(0, n - CONTEXT) : n]), piece, row)
            for n, piece in enumerate(pieces[:-1])
            if n > 1
            and piece[:1] == " "
            and piece[1:].isalpha()
            and not pieces[n + 1][:1].isalnum()
        ]
    table = pd.DataFrame(rows, columns=["prompt", "answer", "group"]).sample(frac=1, random_state=0)
    table = table.assign(wrong=np.roll(table["answer"], 1)).drop_duplicates("prompt")
    if (table := table[table["answer"] != table["wrong"]][:MOST_ITEMS]).empty:
        raise MechkitError("These texts have too few words to make items of. Give your own items.")
    return table.sort_index().reset_index(drop=True)


def _source(found: Any, role: str, folder: Path) -> str:
    """A name by which the model loads. One that exists only in memory is saved into the folder."""
    described = getattr(found, role)
    name = described["name"]
    shares_name = role == "tuned" and name == found.base["name"]
    if Path(name).is_dir() and not shares_name:
        return str(Path(name).resolve())
    if described["revision"] and not shares_name:
        return name
    if found._models is None:
        raise MechkitError(
            f"The {role} model was never saved. Save it, and run mk.diff on its folder."
        )
    model = found._models[role == "tuned"]
    model.network.save_pretrained(folder / role)
    model.tokenizer.save_pretrained(folder / role)
    return role
