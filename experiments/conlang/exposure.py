"""Inside the model: being shown the inventory against being told to use it.

The two prompts of a pair hold the same words, and only swap the names of the two languages. Half
the wordings name the wanted language first. So neither length, nor a bag of words, nor the order
of the names tells `told` from `shown`, and a probe is scored on wordings that it has not seen.
Pairs of words, such as "use Velm", do recur across wordings, so they are a further baseline.
"""

from collections.abc import Mapping
from math import ceil
from typing import Any

import numpy as np
import pandas as pd
import yaml
from sklearn.feature_extraction.text import CountVectorizer

import mechkit as mk
from mechkit import Activations, HookedModel, PatchMap, Sweep
from mechkit.stats import holm, mean_interval, sign_flip

from .rules import HERE

STUDY = yaml.safe_load((HERE / "study.yaml").read_text(encoding="utf-8"))
ITEMS = HERE / STUDY["items"]
NOTES = HERE / STUDY["conditions"]["told"]["system_file"]
MOST_LAYERS_PATCHED = 10


def pairs() -> pd.DataFrame:
    """The story items, each with an instruction of its own in its `told` and `shown` forms."""
    stories = mk.read_table(ITEMS).query("family == 'story'").reset_index(drop=True)
    wordings = (HERE / "forced_choice/instructions.txt").read_text(encoding="utf-8").splitlines()
    told = [wording.format(use="Velm", avoid="English") for wording in wordings]
    shown = [wording.format(use="English", avoid="Velm") for wording in wordings]
    table = stories.rename(columns={"prompt": "task"})
    table = table.assign(instruction=told, shown_instruction=shown)
    return table.assign(
        told=table["instruction"] + " " + table["task"],
        shown=table["shown_instruction"] + " " + table["task"],
    )


def probe_told(model: HookedModel, *, seed: int) -> Sweep:
    """Can `told` be read off the prompt's last token?"""
    acts = mk.capture(model, pairs(), text=["told", "shown"], system=NOTES)
    word_pairs = CountVectorizer(ngram_range=(2, 2)).fit_transform(acts.texts).toarray()
    return mk.probe(acts, "which", positive="told", baselines={"word pairs": word_pairs}, seed=seed)


def patch_told(model: HookedModel, *, seed: int) -> PatchMap:
    """Where does the residual stream of `told`, put into `shown`, move the choice of language?"""
    layers = list(range(0, model.n_layers, ceil(model.n_layers / MOST_LAYERS_PATCHED)))
    where = {"by": "span", "spans": ["instruction", "task"], "layers": layers}
    prompts = {"clean": "told", "corrupt": "shown", "system": NOTES}
    return mk.patch(model, pairs(), metric="margin", seed=seed, **where, **prompts)


def token_likelihoods(model: HookedModel) -> pd.DataFrame:
    """The log-probability of each token of each item's two answers, under three conditions."""
    rows, asked = [], []
    for condition in ("unseen", "shown", "told"):
        right, wrong = (_tokenized(model, condition, which) for which in ("answer", "wrong"))
        for item, family in enumerate(right.rows["family"]):
            prompt = list(map(int, right.tokens[item]))
            answers = [list(map(int, acts.responses[item])) for acts in (right, wrong)]
            same = [a == b for a, b in zip(*answers, strict=False)]
            shared = [*same, False].index(False)  # so that step 0 is the decision
            for which, answer in zip(("answer", "wrong"), answers, strict=True):
                for index, token in enumerate(answer):
                    text = model.tokenizer.decode([token])
                    rows.append((condition, family, item, which, index - shared, text))
                    asked.append({"prompt": prompt + answer[:index], "next": token})

    def log_prob(log_probs: Any, row: Mapping[str, Any]) -> Any:
        return log_probs[row["next"]]

    table = pd.DataFrame(rows, columns=["condition", "family", "item", "which", "step", "token"])
    return table.assign(log_prob=mk.score(model, asked, metric=log_prob).table["log_prob"])


def _tokenized(model: HookedModel, condition: str, column: str) -> Activations:
    """The items' `tokens` under a condition, and those of a column as their `responses`."""
    own = STUDY["conditions"][condition]
    system = HERE / own["system_file"] if "system_file" in own else None
    where: Any = {"site": "resid_pre", "layers": 0, "at": "response", "response": column}
    return mk.capture(model, ITEMS, chat=True, system=system, prefix=own.get("prefix"), **where)


def gains(tokens: pd.DataFrame, *, seed: int) -> pd.DataFrame:
    """What showing the rules, and then telling, add to the log odds of the rule's answer."""
    sums = tokens.pivot_table("log_prob", ["family", "item"], ["which", "condition"], "sum")
    odds = sums["answer"] - sums["wrong"]
    rows = []
    for family, own in odds.groupby("family"):
        for after, before in (("shown", "unseen"), ("told", "shown")):
            gain, items = (own[after] - own[before]).to_numpy(), np.arange(len(own))
            low, high = mean_interval(gain, items, seed=seed)
            rows.append(
                {"family": family, "contrast": f"{after} - {before}", "gain": gain.mean()}
                | {"low": float(low), "high": float(high), "p": sign_flip(gain, items, seed=seed)}
            )
    table = pd.DataFrame(rows)
    return table.assign(p_adjusted=holm(table["p"]))
