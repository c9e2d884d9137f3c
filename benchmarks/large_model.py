"""Each verb once on a model of 1.7 billion parameters in bfloat16, with its peak memory.

    python -m benchmarks.large_model [--only score,patch] [--model NAME]

The tables are small. It fails if a peak passes 1.5 times the weights. Between verbs, what the last
one freed is handed back to the system, so that each peak is the verb's own.
"""

import ctypes
import gc
import tempfile
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import psutil
import torch

import mechkit as mk
from benchmarks.features import random_dictionary
from benchmarks.measure import Timed, flags, timed
from mechkit import geometry
from mechkit.patching import ioi

MOST = 1.5
STORY = "It rained. The cat is called Zorblax. Tom came by. We fed the cat,"
STUDY = {
    "conditions": {
        "told": {"role": "target", "prefix": "Name the other. "},
        "neutral": {"role": "control", "prefix": "Read the story. "},
        "reworded": {"role": "paraphrase", "prefix": "Give the second. "},
    },
    "rungs": [1, 2, 3],
    "audit": {"groups": 2, "max_new_tokens": 2},
}


def with_peak(work: Callable[[], Any]) -> tuple[Timed, np.ndarray]:
    """Resident bytes; and those of them that no file backs, which the system cannot drop."""
    process, done, peak = psutil.Process(), threading.Event(), np.zeros(2)

    def watch() -> None:
        while not done.wait(0.02):
            now = process.memory_info()
            np.maximum(peak, [now.rss, now.rss - now.shared], out=peak)

    (watcher := threading.Thread(target=watch)).start()
    try:
        return timed(work), peak
    finally:
        done.set()
        watcher.join()


def works(model: mk.HookedModel, folder: str) -> dict[str, Callable[[], Any]]:
    pairs, middle = ioi(8), model.n_layers // 2
    items = pairs.rename(columns={"clean": "prompt"})
    texts = [*pairs["clean"], *pairs["corrupt"]]
    labelled = {"prompt": texts, "label": [0] * 8 + [1] * 8}

    @cache
    def direction() -> mk.Direction:
        return mk.direction(
            *(mk.capture(model, [f"It was {w}"], layers=middle) for w in ("good", "bad"))
        )

    def sae() -> mk.Dictionary:
        x = mk.capture(model, texts, layers=middle, at="last").get()
        return random_dictionary(torch.tensor(x), middle, features=8192, active=16)

    def everywhere() -> mk.Edit:
        sites = "resid_pre,attn_out,mlp_out"
        return mk.ProjectOut(direction(), site=sites, layers="all", at="all", on="both")

    return {
        "score": lambda: mk.score(model, items),
        "generate": lambda: mk.generate(model, items[:4], max_new_tokens=8),
        "probe": lambda: mk.probe(mk.capture(model, labelled), "label"),
        "attention": lambda: mk.attention(model, items[:2]),
        "logit_attribution": lambda: mk.logit_attribution(model, items),
        "top_examples": lambda: mk.top_examples(model, texts, layer=middle, units="0:256"),
        "lens": lambda: geometry.lens(model, "Paris is the capital of"),
        "gradient": lambda: mk.gradient(model, items[:2]),
        "patch": lambda: mk.patch(model, pairs[:2]),
        "patch heads": lambda: mk.patch(model, pairs[:2], site="head", method="attribution"),
        "steer": lambda: mk.steer(model, items[:6], direction(), strength=1),
        "monitor": lambda: mk.monitor(direction(), model, texts, false_positives=0.2),
        "dose_response": lambda: mk.dose_response(
            model, ["It was", "I feel"], direction(), outcome="contains:good", max_new_tokens=4
        ),
        "explain": lambda: mk.explain(model, STORY, " Zorblax"),
        "resample": lambda: mk.resample(
            model, "Tom had", " a cat. It ran.", outcome="contains:cat", samples=4, max_new_tokens=4
        ),
        "export_edits": lambda: mk.export_edits(
            model, everywhere(), f"{folder}/w", format="weights"
        ),
        "diff": lambda: mk.diff(
            model,
            mk.export_edits(model, everywhere(), f"{folder}/l", format="lora").file,
            texts[:2],
            sample=0,
        ),
        "run": lambda: mk.run(STUDY | {"items": items}, model=model, out=f"{folder}/study"),
        "grade": lambda: mk.grade(
            items[:2].assign(response="Kate"), judge=mk.Judge(model, {"name": "Is it a name?"})
        ),
        "dissect": lambda: mk.dissect(
            model, items[:4], prefix="[[a]]Read.[[/a]] [[b]]Go on.[[/b]] ", designs="leave_out"
        ),
        "patch features": lambda: mk.patch(model, pairs[:2], site=sae(), at="last"),
        "subspace": lambda: mk.subspace(model, pairs, layers=-3, steps=4),
        "patch_edges": lambda: mk.patch_edges(model, pairs[:2], method="attribution"),
        "circuit": lambda: mk.circuit(model, pairs[:4], size=2000, steps=1),
        "trace": lambda: mk.trace(model, "Paris is in", size=8, confirm=32, edges=8, steps=1),
    }


def main() -> None:
    parser = flags(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--only")
    options = parser.parse_args()
    model = mk.load(options.model, device=options.device, dtype="bfloat16")
    weights, over = sum(weight.nbytes for weight in model.network.parameters()), []
    print("| Verb | Time | Peak, in weights | Not backed by a file |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        every = works(model, folder)
        for name in options.only.split(",") if options.only else every:
            gc.collect()
            ctypes.CDLL(None).malloc_trim(0)
            run, peak = with_peak(every[name])
            whole, own = peak / weights
            print(f"| `{name}` | {run.seconds:.0f} s | {whole:.2f} | {own:.2f} |", flush=True)
            over += [name] * bool(whole > MOST)
    if over:
        raise SystemExit(f"These took more than {MOST} times the weights: {', '.join(over)}.")


if __name__ == "__main__":
    main()
