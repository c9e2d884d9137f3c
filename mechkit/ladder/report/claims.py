"""What the rungs ask, and what together they allow one to say."""

from collections.abc import Sequence

from mechkit.ladder.rungs.verdict import Rung, height
from mechkit.ladder.rungs.wording import listed

QUESTIONS = (
    "Does the prompt change the answers?",
    "Is it what the prompt says that helps, and not its length or wording?",
    "Do the model's activations show where it will succeed?",
    "Does that hold on wordings and kinds of item that the probe never saw?",
    "Does editing the activations correct failures?",
    "Does that edit leave other skills alone?",
)

# What each rung adds to the claim, and what is said where the claim stops below it.
SHOWN = (
    "{target} changes the answers",
    "{target} improves the answers beyond its controls",
    "activations predict where it succeeds",
    "activations predict where it succeeds (on unseen material too)",
    "editing them corrects failures",
    "editing them corrects failures at no great cost to other skills",
)
UNSHOWN = (
    "the prompt changes the answers",
    "it does better than its controls",
    "activations predict where it succeeds",
    "the prediction carries over to unseen material",
    "editing activations corrects failures",
    "the edit spares other skills",
)
STOPS = {
    "not_supported": "it is not shown that {what} (rung {number})",
    "not_testable": "these items cannot tell whether {what} (rung {number})",
    "not_run": "it was not tested whether {what} (rung {number})",
}

# What a reader may be tempted to conclude from each rung, and may not.
LIMITS = (
    "A change in the answers is behaviour only. It is no evidence of a mechanism or of a lasting "
    "regime.",
    "Only the controls in the study are ruled out. Another control might explain the gain.",
    "A probe shows that information is there. It does not show that the model uses it, or that "
    "the prompt put it there.",
    "The probe was tried only on the families, paraphrases and models that the study gives.",
    "An edit that corrects failures need not be how the unedited model works, nor the only edit "
    "that would.",
    "The other skills are easy forced choices. The edit may harm harder tasks or free text.",
)


def claim(rungs: Sequence[Rung], target: str, model: str) -> str:
    """Two sentences: what the study shows; then why it goes no further, and any harm."""
    top = height(rungs)
    # Rungs come in pairs, and the second of a pair says all that the first does.
    shown = [SHOWN[min(pair + 1, top - 1)] for pair in range(0, top, 2)]
    first = listed(shown or ["nothing is shown about {target}"]).format(
        target=f'the prompt "{target}"'
    )
    doubts = []
    harms = [harm for rung in rungs for harm in rung.harms]
    # A last rung that fails has shown harm, which says more than that safety is not shown.
    if top < len(rungs) and not (top == 5 and rungs[top].verdict == "not_supported" and harms):
        doubts.append(STOPS[rungs[top].verdict].format(what=UNSHOWN[top], number=top + 1))
    if top >= 5 and not (rungs[4].link and rungs[4].link.verdict == "supported"):
        doubts.append("the edit and the prediction are not shown to be one mechanism")
    if harms:
        doubts.append(f"the edit does harm: {listed(harms)}")
    second = "; ".join(doubts) or "every rung is supported, and no harm was seen"
    second = f"But {second}" if top and doubts else second[0].upper() + second[1:]
    return f"On these items and {model}, {first}. {second}."


def limits(rungs: Sequence[Rung]) -> list[str]:
    """What these verdicts do not show."""
    found = ["Nothing here extends to other models, prompts, items or languages."]
    found += [LIMITS[rung.number - 1] for rung in rungs if rung.verdict == "supported"]
    meanings = {
        "not_supported": "Not supported does not mean false: a small effect can be missed.",
        "not_testable": "Not testable is evidence neither for nor against.",
    }
    reached = {str(rung.verdict) for rung in rungs}
    return found + [said for verdict, said in meanings.items() if verdict in reached]
