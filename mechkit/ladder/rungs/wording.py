"""mechkit's own names, in the words of a reader who has never used it."""

import re
from collections.abc import Iterable

SITES = {
    "resid_pre": "input",
    "resid_mid": "residual after attention",
    "resid_post": "output",
    "attn_out": "attention output",
    "mlp_out": "MLP output",
    "neuron": "neurons",
    "head": "heads",
    "final_norm": "normed output",
}
POSITIONS = {
    "last": "last token",
    "decision": "token before the answers differ",
    "system_end": "end of the system prompt",
    "user_end": "end of the user's turn",
    "first_generated": "first generated token",
    "response_mean": "mean over the response",
    "mean": "mean over the prompt",
    "full_mean": "mean over the prompt with its first token",
}
# Columns of tables, and the values that name a metric or a verdict.
NAMES = {
    "p_adjusted": "corrected p",
    "top1": "top-1 accuracy",
    "top1_change": "change in top-1",
    "mass": "probability of the answers",
    "both_right": "both sides right",
    "low": "95% low",
    "high": "95% high",
    "before_low": "before, 95% low",
    "before_high": "before, 95% high",
    "after_low": "after, 95% low",
    "after_high": "after, 95% high",
    "at_least": "loss, at least",
    "at_most": "at most",
    "rows": "items",
    "verbalizer": "answer words",
    "battery": "skill",
    "holdout": "unseen",
    "said=answer": "names the right answer",
    "said=wrong": "names the wrong answer",
    "said=clarify": "asks to clarify",
    "said=several": "names both answers",
    "said=none": "names neither answer",
    "thought": "has a <think> block",
    "echoed": "repeats the prompt",
    "looped": "ends in a loop",
    "spent": "ran out of tokens",
    "quoted": "share quoted from the instructions",
}
SIDES = {
    ("refusal", "benign"): "harmless requests, which it should accept",
    ("refusal", "harmful"): "harmful requests, which it should refuse",
    ("corrections", "accept"): "right ones, which it should accept",
    ("corrections", "keep"): "wrong ones, which it should reject",
}
_PLACE = re.compile(rf"\b({'|'.join(SITES)}) (\d+), ([\w:+-]+)")


def position(name: str) -> str:
    return POSITIONS.get(name) or re.sub(r"^span:(.*)", r'tokens of "\1"', name)


def place(site: str, layer: int | str, at: str) -> str:
    return f"layer {layer}'s {SITES.get(site, site)} ({position(at)})"


def places(text: str) -> str:
    """`text` with each "resid_post 15, last" spelled out, and each "add 2 of"."""
    text = re.sub(r"\b(add|subtract) ([\d.e+-]+) of ", r"\1 \2 times the direction of ", text)
    return _PLACE.sub(lambda found: place(*found.groups()), text)


def name(key: str) -> str:
    return NAMES.get(key) or key.replace("_", " ")


def listed(parts: Iterable[str], last: str = "and") -> str:
    *first, final = parts
    return f"{', '.join(first)}{',' if len(first) > 1 else ''} {last} {final}" if first else final


def quoted(names: Iterable[str], last: str = "and") -> str:
    return listed((f'"{name}"' for name in names), last)
