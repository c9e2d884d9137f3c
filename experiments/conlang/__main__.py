"""Run the conlang study: `python -m experiments.conlang --help`."""

import json
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal

import pandas as pd
import typer
from typer import Option

import mechkit as mk
from mechkit import Endpoint, MechkitError
from mechkit.scripting import as_command, check_destination, choose, notice

from . import steps
from .contamination import corpus_files, load_tokenizer
from .rules import HERE, assign_wordings, load_rules
from .sampling import read_outputs, sample

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
STEPS = ("sampling", "contamination", "exposure", "ladder")


def main(
    model: Annotated[list[str] | None, Option(help="A hub name or folder; repeatable.")] = None,
    base_url: Annotated[str | None, Option(help="Ask this OpenAI-compatible server.")] = None,
    key_env: Annotated[str | None, Option(help="The variable that holds its key.")] = None,
    extra_body: Annotated[Any, Option(parser=json.loads, help="JSON for each request.")] = None,
    outputs: Annotated[list[Path] | None, Option(help="Saved outputs; repeatable.")] = None,
    step: Annotated[list[str] | None, Option(help=f"Only: {', '.join(STEPS)}.")] = None,
    rule: Annotated[list[str] | None, Option(help="Sample only this rule; repeatable.")] = None,
    repeats: Annotated[int, Option(min=1, max=10_000, help="Runs of each rule.")] = 6,
    max_new_tokens: Annotated[int, Option(min=1, help="The budget of each run.")] = 48,
    thinking: Annotated[Literal["on", "off", "both"] | None, Option(help="Set thinking.")] = None,
    embedder: Annotated[str | None, Option(help="The model whose verb vectors to use.")] = None,
    tokenizer: Annotated[list[str] | None, Option(help="A further tokenizer to check.")] = None,
    corpus: Annotated[Path | None, Option(help="A file or folder of text to search.")] = None,
    rungs: Annotated[str | None, Option(help="Climb only these, such as 1,2,3.")] = None,
    seed: Annotated[int, Option(min=0, help="Seed of wordings, samples and the probe.")] = 0,
    out: Annotated[Path, Option(help="The folder for the results.")] = Path("runs/conlang"),
) -> None:
    """Give models invented languages, and measure how far they follow the rules."""
    if base_url and not model:
        raise MechkitError("Name the model that --base-url serves, with --model.")
    if not isinstance(extra_body or {}, dict):
        raise MechkitError("--extra-body takes a JSON object, such as '{\"top_k\": 20}'.")
    names = model or ([] if outputs else [DEFAULT_MODEL])
    local = [] if base_url else names
    chosen = [choose(name, STEPS, "step") for name in step or (STEPS if local else STEPS[:2])]
    if not local and set(chosen) - set(STEPS[:2]):
        raise MechkitError("The exposure and ladder steps look inside a local --model. Name one.")
    if len(local) > 1 and set(chosen) - set(STEPS[:2]):
        notice(f"The exposure and ladder steps look only at the first model, {local[0]}.")
    rules = load_rules()
    asked = [rules[choose(name, rules, "rule")] for name in dict.fromkeys(rule or rules)]
    saved = [(read_outputs(file, rules), {"file": file}) for file in outputs or ()]
    files = corpus_files(corpus) if corpus else []
    check_destination(out)
    served = {"key_env": key_env, "extra_body": extra_body, "cache": out / "sampling/answers"}
    load = lru_cache(maxsize=1)(mk.load)

    def sources() -> Iterator[tuple[pd.DataFrame, dict[str, Any]]]:
        yield from saved
        runs = assign_wordings(asked, repeats=repeats, seed=seed)
        for name in names:
            source = Endpoint(base_url, name, **served) if base_url else load(name)
            for mode in ("on", "off") if thinking == "both" else (thinking,):
                yield sample(source, runs, thinking=mode, max_new_tokens=max_new_tokens, seed=seed)

    if "sampling" in chosen:
        folder = out / "sampling"
        table, manifests = steps.gather(sources(), folder)
        verbs = embedder or next(iter(local), None)
        settings = {"embedder": load(verbs) if verbs else None, "seed": seed, "sources": manifests}
        _show(folder, steps.report_outputs(table, rules, folder, **settings))
    if "contamination" in chosen:
        folder = out / "contamination"
        tokenizers = {name: load_tokenizer(name) for name in [*local, *(tokenizer or ())]}
        _show(folder, steps.report_contamination(rules, tokenizers, files, folder))
    if "exposure" in chosen:
        _show(out / "exposure", steps.report_exposure(load(local[0]), out / "exposure", seed=seed))
    if "ladder" in chosen:
        report = mk.run(HERE / "study.yaml", out=out / "ladder", rungs=rungs, model=load(local[0]))
        _show(out / "ladder", report.summary())


def _show(folder: Path, text: str) -> None:
    print(f"== {folder} ==\n{text}\n", flush=True)


if __name__ == "__main__":
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command()(main)
    with as_command():
        app()
