"""Which verbs run on which architecture. `python -m tests.hooks.verb_table` writes the page."""

import re
from pathlib import Path

import numpy as np

import mechkit as mk
from mechkit import geometry
from tests.tiny import FAMILIES, NEW_FAMILIES, ODD_FAMILIES, tiny_model, tiny_tokenizer

PAGE = Path(__file__).parents[2] / "docs/backends.md"
EVERY = [*FAMILIES, *ODD_FAMILIES, *NEW_FAMILIES]
PAIRS = [
    {
        "clean": f"The cat {verb} on",
        "corrupt": f"The dog {verb} on",
        "answer": " cat",
        "wrong": " dog",
    }
    for verb in ("sat", "ran")
]
ITEMS = [{"prompt": pair["clean"], **pair} for pair in PAIRS]
QUICK = {"at": "last", "control": 0}


def shift(model):
    return mk.Add(mk.Direction.of(np.ones(model.width), layer=1), on="both")


VERBS = {
    "Capture, patch, steer": lambda m: (
        mk.capture(m, ITEMS),
        mk.patch(m, PAIRS, **QUICK),
        mk.generate(m, ITEMS, edits=shift(m), max_new_tokens=2),
    ),
    "Lens": lambda m: geometry.lens(m, "The cat"),
    "Heads": lambda m: mk.patch(m, PAIRS, site="head", **QUICK),
    "Attention": lambda m: mk.attention(m, ITEMS),
    "Neurons": lambda m: mk.top_examples(m, ITEMS, site="neuron", layer=0, units="0:2"),
    "Router": lambda m: mk.patch(m, PAIRS, site="router", routing="frozen", **QUICK),
    "Logit attribution": lambda m: mk.logit_attribution(m, ITEMS),
    "Paths, trace": lambda m: (
        mk.patch(m, PAIRS, site="mlp_out", method="path", **QUICK),
        mk.trace(m, "The cat", size=2, confirm=2, edges=2, steps=1),
    ),
    "Circuits": lambda m: mk.patch_edges(m, PAIRS),
}


def runs(verb, model):
    """A refusal counts as no. Any other error is a fault."""
    try:
        verb(model)
    except mk.MechkitError:
        return False
    return True


def row(family):
    model = mk.load(tiny_model(family), tokenizer=tiny_tokenizer())
    return " | ".join("yes" if runs(verb, model) else "no" for verb in VERBS.values())


def documented():
    """Each family's row."""
    found = re.findall(
        r"^\| ([\w, -]+) \| ((?:(?:yes|no) \| )+(?:yes|no)) \|$", PAGE.read_text(), re.M
    )
    return {family: cells for families, cells in found for family in families.split(", ")}


if __name__ == "__main__":
    alike = {}
    for family in EVERY:
        alike.setdefault(row(family), []).append(family)
    lines = [f"| Model type | {' | '.join(VERBS)} |", "|---" * (1 + len(VERBS)) + "|"]
    lines += [f"| {', '.join(sorted(alike[r]))} | {r} |" for r in sorted(alike, reverse=True)]
    PAGE.write_text(re.sub(r"\| Model type (.+\n)+", "\n".join(lines) + "\n", PAGE.read_text()))
