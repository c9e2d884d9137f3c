"""Where outputs come from: a local model, an endpoint, or a table of saved ones.

Each gives the columns model, rule, run, wording, prompt, response and finished.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

import mechkit as mk
from mechkit import Endpoint, HookedModel, MechkitError
from mechkit.scripting import choose, notice

from .rules import Rule

TEMPERATURE = 0.7
FINISHED = {
    "true": True,
    "1": True,
    "1.0": True,
    "false": False,
    "0": False,
    "0.0": False,
    "": None,
}


def sample(
    model: HookedModel | Endpoint,
    runs: pd.DataFrame,
    *,
    thinking: str | None,
    max_new_tokens: int,
    seed: int,
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """One response to each of `runs`, and the manifest. `thinking` is "on", "off" or left alone."""
    settings: dict[str, Any] = {"max_new_tokens": max_new_tokens, "temperature": TEMPERATURE}
    if thinking:
        settings["template_args"] = {"enable_thinking": thinking == "on"}
    if isinstance(model, Endpoint):
        made = model.generate(runs, seed=seed, **settings)
    else:
        template = str(model.tokenizer.chat_template or "")
        if thinking and "enable_thinking" not in template:
            raise MechkitError(
                f"The chat template of {model.name} has no switch for thinking, so on and off "
                "would be the same. Leave out --thinking."
            )
        # As in the paper, a base model gets the bare text.
        made = mk.generate(model, runs, chat=bool(template), seed=seed, **settings)
    if thinking == "on" and not made.table["response"].str.contains("think>").any():
        notice("Thinking was asked for, but no response shows any. The switch may be ignored.")
    name = made.manifest["model"]["name"] + (f" (thinking {thinking})" if thinking else "")
    return made.table.drop(columns="repeat").assign(model=name), made.manifest


def read_outputs(file: Path, rules: Mapping[str, Rule]) -> pd.DataFrame:
    """Saved outputs. They need `rule` and `response`; `model` defaults to the file's name."""
    given = mk.read_table(file).rename(columns=lambda name: name.strip().casefold())
    table = given.astype(object).where(given.notna(), "").astype(str)
    named, response = (table[choose(c, table.columns, "column")] for c in ("rule", "response"))
    outputs = pd.DataFrame(
        {
            "model": table["model"].str.strip() if "model" in table else file.stem,
            "rule": [choose(name.strip().casefold(), rules, "rule") for name in named],
            "response": response,
        }
    )
    outputs["run"] = outputs.groupby(["model", "rule"]).cumcount()
    if "wording" in table:
        outputs["wording"] = given["wording"]
    if "prompt" in table:
        outputs["prompt"] = table["prompt"]
    else:
        notice(f'{file} has no column "prompt", so only echoes of our wordings can be cleaned.')
        outputs["prompt"] = ["\n".join(rules[name].wordings) for name in outputs["rule"]]
    said = [cell.strip().casefold() for cell in table.get("finished", [""] * len(table))]
    if odd := [cell for cell in said if cell not in FINISHED]:
        raise MechkitError(f'In {file}, "finished" is "{odd[0]}". Write true, false or nothing.')
    return outputs.assign(finished=[FINISHED[cell] for cell in said])
