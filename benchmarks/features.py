"""A subspace's fit beside TransformerLens's `fit_das`, and a sparse capture beside a dense one.

python -m benchmarks.features [--only subspace,capture,layers]
"""

import runpy
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import torch

import mechkit as mk
from benchmarks.measure import Table, flags, timed
from benchmarks.models import Bench, add_model_flags
from benchmarks.patching import Work
from mechkit.sae.coder import Coder

LAYER, STEPS, BATCH, FEATURES = 8, 30, 16, 16_384
pairs = runpy.run_path(str(Path(__file__).parents[1] / "patching" / "subspace.py"))["pairs"]


def their_fit(work: Work) -> torch.Tensor:
    from transformer_lens.tools.analysis.interchange import fit_das

    last = torch.full([len(work.clean)], work.length - 1)
    with torch.enable_grad():
        return fit_das(
            work.bench.bridge,
            f"blocks.{LAYER}.hook_resid_post",
            work.corrupt,
            work.clean,
            torch.tensor(work.right),
            lambda tokens: work.bench.bridge(tokens)[:, -1],
            rank=1,
            base_positions=last,
            source_positions=last,
            epochs=STEPS * BATCH // len(last),
            batch_size=BATCH,
        ).basis[:, 0]


def subspace(bench: Bench, table: Table) -> None:
    """mechkit's time is the whole verb's, with its tests. The peer only fits, on the same half."""
    settings = {"layers": LAYER, "steps": STEPS, "batch": BATCH, "bos": True, "control": False}
    ours = timed(lambda: mk.subspace(bench.model, pairs(), **settings), bench.options.repeats)
    work = Work(bench, pd.DataFrame(pairs()).drop(index=ours.value.test))
    assert bench.bridge is not None  # it is built before the clock starts
    theirs = timed(partial(their_fit, work))
    cosine = abs(float(theirs.value.cpu().numpy() @ ours.value.basis[0]))
    name = f"A rank-1 fit of {STEPS} steps; the two directions have a cosine of {cosine:.2f}"
    table.add(name, ours.seconds, {"`fit_das`": theirs.seconds})


def random_dictionary(x: torch.Tensor, layer: int, *, features: int, active: int) -> mk.Dictionary:
    """A JumpReLU SAE, whose threshold leaves about `active` features for each row of `x`."""
    weights = torch.randn(features, x.shape[1], generator=torch.Generator().manual_seed(0))
    threshold = ((x - x.mean(0)) @ weights.T).quantile(1 - active / features).expand(features)
    coder = Coder(
        encoder=weights,
        bias=torch.zeros(features),
        decoder=weights,
        offset=x.mean(0),
        subtracts_offset=True,
        threshold=threshold.clone(),
    )
    return mk.Dictionary("random", "resid_post", layer, coder, given=frozenset({"site", "layer"}))


def capture(bench: Bench, table: Table) -> None:
    texts = [bench.text(128, seed) for seed in range(32)]
    x = torch.tensor(mk.capture(bench.model, texts[:2], layers=LAYER, at="all").get())[1:128]
    sae = random_dictionary(x, LAYER, features=FEATURES, active=60)
    with TemporaryDirectory() as folder:
        files = [Path(folder, name) for name in ("sparse.h5", "dense.h5")]
        runs = [
            lambda site=site, out=out: mk.capture(
                bench.model, texts, site=site, layers=LAYER, at="all", out=out, overwrite=True
            )
            for site, out in zip((sae, "resid_post"), files, strict=True)
        ]
        turns = [[timed(run).seconds for run in runs] for _ in range(1 + bench.options.repeats)]
        sparse, dense = map(min, zip(*turns, strict=True))
        sizes = " against ".join(f"{file.stat().st_size / 1e6:.1f} MB" for file in files)
    name = (
        f"{FEATURES:,} features of 4,096 tokens, in {sparse / dense:.2f} times as long and {sizes}"
    )
    table.add(name, sparse, {"the dense site": dense})


def main() -> None:
    parser = flags(__doc__)
    add_model_flags(parser, "gpt2")
    parser.add_argument("--only", default="subspace,capture")
    options = parser.parse_args()
    bench, table = Bench(options), Table(options.device)
    for part in (subspace, capture):
        if part.__name__ in options.only:
            part(bench, table)
    if "layers" in options.only:
        fitted = mk.subspace(bench.model, pairs(), bos=True)
        print(fitted, fitted.table.round(2), sep="\n")


if __name__ == "__main__":
    main()
