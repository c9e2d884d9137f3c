"""What the rungs ask, and what together they allow one to say."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import yaml

from mechkit.ladder.rungs.rung import Rung, height
from mechkit.ladder.rungs.subject import Subject
from mechkit.ladder.rungs.wording import listed

A_PROMPT = Subject()
HARMS_TOLD = 2  # rung 6 lists them all
STOPS = {
    "not_supported": "it is not shown that {what} (rung {number})",
    "not_testable": "these items cannot tell whether {what} (rung {number})",
    "not_run": "it was not tested whether {what} (rung {number})",
}


@dataclass(frozen=True)
class Sentences:
    """The words of one rung."""

    question: str
    shown: str  # what it adds to the claim
    unshown: str  # what is said where the claim stops below it
    limit: str  # what a reader may be tempted to conclude from it, and may not


def sentences(subject: Subject, target: str, *, margin_only: bool = False) -> list[Sentences]:
    """Those of each rung, for this kind of claim."""
    text = bool(subject.outcome)
    applies = {
        "any": True,
        "margin": margin_only,
        "text": text,
        subject.contrast: True,
        f"{subject.contrast} text": text,
        "disrupts": subject.disrupts,
        "disrupts text": subject.disrupts and text,
    }
    traits = [trait for trait in applies if applies[trait]]
    slots = {
        "target": f'the {subject.contrast} "{target}"',
        "cause": "the prompt" if subject.contrast == "prompt" else "the change of model",
        "label": f'"{subject.label}"',
        "outcome": f'"{subject.outcome}"',
    }
    found = []
    for number in _written()["any"]:
        words = {
            k: v for trait in traits for k, v in _written().get(trait, {}).get(number, {}).items()
        }
        found.append(Sentences(**{key: text.format(**slots) for key, text in words.items()}))
    return found


def claim(rungs: Sequence[Rung], target: str, model: str, subject: Subject = A_PROMPT) -> str:
    """Two sentences: what the study shows; then what speaks against it, and where it stops."""
    top = height(rungs, subject.first_rung)
    words = sentences(subject, target, margin_only=rungs[1].margin_only)
    # Rungs come in pairs, and the second of a pair says all that the first does.
    shown = [words[min(pair + 1, top - 1)].shown for pair in range(subject.first_rung - 1, top, 2)]
    about = f'"{subject.label}"' if subject.label else f'the {subject.contrast} "{target}"'
    first = listed(shown or [f"nothing is shown about {about}"])
    doubts = list(dict.fromkeys(setback for rung in rungs for setback in rung.setbacks))
    harms = [harm for rung in rungs for harm in rung.harms]
    # A last rung that fails has shown harm, which says more than that safety is not shown.
    harmed = top == 5 and rungs[top].status == "not_supported" and harms
    if top < (len(rungs) if subject.behaves else 4) and not harmed:
        doubts.append(STOPS[rungs[top].status].format(what=words[top].unshown, number=top + 1))
    if shown and not subject.behaves:
        doubts.append("the items have no answers, so it is decodable, not shown to be used")
    linked = subject.label or (rungs[4].link and rungs[4].link.supported)
    if top >= 5 and not linked:
        doubts.append("the edit and the prediction are not shown to be one mechanism")
    if harms:
        more = ", among other losses" if len(harms) > HARMS_TOLD else ""
        doubts.append(f"the edit does harm: {listed(harms[:HARMS_TOLD])}{more}")
    second = "; ".join(doubts) or "every rung is supported, and no harm was seen"
    second = f"But {second}" if shown and doubts else second[0].upper() + second[1:]
    return f"On these items and {model}, {first}. {second}."


def limits(rungs: Sequence[Rung], subject: Subject = A_PROMPT) -> list[str]:
    """What these verdicts do not show."""
    words = sentences(subject, "")
    found = ["Nothing here extends to other models, prompts, items or languages."]
    found += [words[rung.number - 1].limit for rung in rungs if rung.status == "supported"]
    meanings = {
        "not_supported": "Not supported does not mean false: a small effect can be missed.",
        "not_testable": "Not testable is evidence neither for nor against.",
    }
    reached = {str(rung.status) for rung in rungs}
    return found + [said for verdict, said in meanings.items() if verdict in reached]


@cache
def _written() -> dict[str, dict[int, dict[str, str]]]:
    return yaml.safe_load(Path(__file__).with_name("sentences.yaml").read_bytes())
