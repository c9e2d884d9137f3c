"""Top examples of all of a middle layer's neurons, beside TransformerLens's `run_with_cache`.

Run it as `python -m benchmarks.inspection`. It reads random tokens, since time does not depend on
what they say.
"""

import multiprocessing
import resource
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

import mechkit as mk
from benchmarks.measure import Table, best, check_agreement, flags, timed

MODEL, LENGTH, K = "openai-community/gpt2", 128, 10


def corpus(texts: int) -> Iterator[list[int]]:
    rng = np.random.default_rng(0)
    return (rng.integers(50_000, size=LENGTH).tolist() for _ in range(texts))


@torch.no_grad()
def with_cache(bridge: Any, texts: int, layer: int, batch: int, **options: Any) -> np.ndarray:
    name, tops = f"blocks.{layer}.mlp.hook_post", []
    for tokens in torch.tensor(list(corpus(texts))).split(batch):
        _, cache = bridge.run_with_cache(tokens, names_filter=name, **options)
        tops = [torch.cat([*tops, cache[name][:, 1:].flatten(0, 1)]).topk(K, dim=0).values]
    return tops[0].T.flatten().cpu().numpy()


def peak_megabytes(texts: int, device: str) -> float:
    mk.top_examples(mk.load(MODEL, device=device), corpus(texts), layer=0, promotes=0)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    from transformer_lens.model_bridge import TransformerBridge

    parser = flags(__doc__)
    parser.add_argument("--texts", type=int, default=32)
    given = parser.parse_args()
    with multiprocessing.get_context("forkserver").Pool(1, maxtasksperchild=1) as pool:
        sizes = [2 * given.texts, 20 * given.texts]
        peaks = [pool.apply(peak_megabytes, (size, given.device)) for size in sizes]

    model = mk.load(MODEL, device=given.device)
    bridge = TransformerBridge.boot_transformers(MODEL, device=given.device)
    layer, table = model.n_layers // 2, Table(given.device)
    theirs = partial(with_cache, bridge, given.texts, layer)
    peers = {
        name: best([partial(theirs, batch, **options) for batch in (4, 16)], given.repeats)
        for name, options in {"whole": {}, "stopped": {"stop_at_layer": layer + 1}}.items()
    }
    for name, promotes in {"": 0, ", and the tokens that each promotes": 8}.items():
        search = partial(mk.top_examples, model, layer=layer, k=K, promotes=promotes)
        ours = timed(lambda search=search: search(corpus(given.texts)), given.repeats)
        check_agreement(ours.value.table["value"], peers["whole"].value, 1e-3, "Top examples")
        seconds = {
            "`run_with_cache`": peers["whole"].seconds,
            "with `stop_at_layer`": peers["stopped"].seconds,
        }
        table.add(f"Top {K} on {given.texts * LENGTH:,} tokens{name}", ours.seconds, seconds)
    for size, peak in zip(sizes, peaks, strict=True):
        print(f"`top_examples` peaks at {peak:,.0f} MB on {size * LENGTH:,} tokens.")


if __name__ == "__main__":
    main()
