"""GPT-2's circuits, beside what has been published of them.

    python -m benchmarks.known_circuits --greater-than greater_than.csv
    python -m benchmarks.known_circuits --ioi attribution,integrated,exact [--checkpoint FOLDER]

The file is EAP-IG's (github.com/hannamw/EAP-IG), with the columns clean, corrupted and label.
"""

import argparse
from typing import Any

import torch

import mechkit as mk
from mechkit.patching import ioi

# Wang et al. (2022)
KNOWN = [
    "9.9",
    "9.6",
    "10.0",
    "9.0",
    "9.7",
    "10.1",
    "10.2",
    "10.6",
    "10.10",
    "11.2",
    "11.9",
    "10.7",
    "11.10",
    "7.3",
    "7.9",
    "8.6",
    "8.10",
    "5.5",
    "5.8",
    "5.9",
    "6.9",
    "0.1",
    "0.10",
    "3.0",
    "2.2",
    "4.11",
]
METHODS: dict[str, dict[str, Any]] = {
    "attribution": {"method": "attribution", "steps": 1},
    "integrated": {"method": "attribution", "steps": 5},
    "exact": {"method": "exact"},
}


def greater_than(model: mk.HookedModel, file: str) -> None:
    """As EAP-IG's notebook does it: the 200 largest edges, judged on the rows that chose them."""
    years = torch.tensor([model.tokenizer.encode(f"{year:02d}")[0] for year in range(100)])

    def later(log_probs: torch.Tensor, row: dict[str, Any]) -> torch.Tensor:
        chances, start = log_probs[years].exp(), int(row["label"]) + 1
        return chances[start:].sum() - chances[:start].sum()

    # The function reads every year, so the answer only marks the place, after the century.
    pairs = mk.read_table(file).assign(answer=" x")
    common: dict[str, Any] = {
        "corrupt": "corrupted",
        "metric": later,
        "bos": True,
        "answer_sep": "",
    }
    print("| Ranked by | Full model | The 200 largest edges |\n|---|---|---|")
    for name in ("attribution", "integrated"):
        scores = mk.patch_edges(model, pairs, **METHODS[name], **common)
        kept = mk.faithfulness(model, pairs, edges=scores.top(200), **common).table
        print(f"| {name} | {kept['clean'].mean():.3f} | {kept['kept'].mean():.3f} |", flush=True)


def indirect_objects(model: mk.HookedModel, methods: list[str], checkpoint: str | None) -> None:
    print(
        "| Ranked by | Edges | Heads | Of the 26 | Held-out faithfulness | Supported | CPR | CMD |"
    )
    for name in methods:
        found = mk.circuit(model, ioi(64), bos=True, checkpoint=checkpoint, **METHODS[name])
        heads, own = {f"{layer}.{head}" for layer, head in found.heads}, found.evidence
        print(
            f"| {name} | {len(found.edges):,} | {len(heads)} | {len(heads & set(KNOWN))} | "
            f"{own.faithfulness:.2f} ({own.low:.2f} to {own.high:.2f}) | {own.supported} | "
            f"{found.cpr:.2f} | {found.cmd:.3f} | missing: {' '.join(sorted(set(KNOWN) - heads))}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--greater-than")
    parser.add_argument("--ioi", default="")
    parser.add_argument("--checkpoint")
    options, model = parser.parse_args(), mk.load("openai-community/gpt2")
    if options.greater_than:
        greater_than(model, options.greater_than)
    if options.ioi:
        indirect_objects(model, options.ioi.split(","), options.checkpoint)


if __name__ == "__main__":
    main()
