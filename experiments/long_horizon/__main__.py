"""Follow a rule through seven turns of conversation, under every control."""

import argparse
import sys
from pathlib import Path
from typing import Any

import pandas as pd

import mechkit as mk
from experiments.long_horizon import measures, repair, traces
from experiments.long_horizon.figure import chart
from mechkit.scripting import as_command, check_destination, export_chart, text_table, write_table


def main() -> None:
    parser = argparse.ArgumentParser("python -m experiments.long_horizon", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--limit", type=int, default=12, help="cases, each run both ways")
    parser.add_argument("--retests", type=int, default=2, help="runs with a sampled history")
    parser.add_argument("--max-new-tokens", type=int, default=24)
    parser.add_argument("--out", type=Path, default=Path("runs/long_horizon"))
    options = parser.parse_args()
    if options.limit < 1 or options.retests < 2:
        parser.error("--limit must be at least 1, and --retests at least 2")
    out = options.out
    check_destination(out / "gold")

    model, cases = mk.load(options.model), traces.select(options.limit)
    own = {"model": model, "history": "own", "max_new_tokens": options.max_new_tokens}

    def score(name: str, layout: str = "plain", **how: Any) -> pd.DataFrame:
        print(f"Condition: {name}", file=sys.stderr)
        turns = mk.turns(traces.conversations(cases, layout), **how)
        scores = mk.score(model, turns, rule="sum")
        scores.save(out / name.replace(" ", "_"))
        return scores.table

    scored = {"gold": score("gold")}
    scored |= {layout: score(layout, layout) for layout in traces.LAYOUTS[1:]}
    scored["removed"] = score("removed", history="removed")
    scored["own"] = score("own", **own)
    neutralized = own | {"history": "neutralized", "neutral": traces.vocabulary(cases)}
    scored["neutralized"] = score("neutralized", **neutralized)
    retests = [
        score(f"retest {seed + 1}", **own, temperature=0.7, seed=seed)
        for seed in range(options.retests)
    ]
    repairs = mk.turns(repair.conversations(cases), **own)
    events = repair.events(repairs)
    gold = mk.turns(traces.conversations(cases))
    mk.capture(model, gold, layers=model.n_layers // 2, out=out / "gold.h5", overwrite=True)

    compared, firmness = measures.compare(scored), measures.firmness(scored, retests)
    every_turn = pd.concat(table.assign(condition=name) for name, table in scored.items())
    export_chart(chart(compared, every_turn, model.name), out / "measures.png", width="page")
    tables = {"measures": compared, "firmness": firmness, "repair": events, "repair_turns": repairs}
    for name, table in tables.items():
        write_table(table, out / f"{name}.csv")
    for table in (compared, firmness, repair.counts(events)):
        print(text_table(table), end="\n\n")
    print(f"Neutralizing changed {scored['neutralized']['replaced'].mean():.0%} of the replies.")


if __name__ == "__main__":
    with as_command():
        main()
