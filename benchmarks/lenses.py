"""Lenses and model diffs, beside TransformerLens and plain passes.

    python -m benchmarks.lenses [--only lens,fit,diff,memory,topic]

`topic` is no timing. It trains a LoRA on sentences about cake, and prints its diff on other text.
"""

import copy
import resource
import tempfile
from pathlib import Path
from unittest import mock

import torch

import mechkit as mk
from benchmarks.explaining import bench_of
from benchmarks.measure import Table, check_agreement, flags, timed
from benchmarks.models import Bench
from mechkit import geometry
from mechkit.data.neutral import neutral_sentences
from mechkit.hooks.backends.bridge import build_bridge
from tests.tiny import trained_lora

PYTHIA = "EleutherAI/pythia-70m"
BAKING = [
    f"{opening} {step}."
    for opening in ("For a good cake,", "The baker said to", "My cake recipe says to")
    for step in (
        "beat the butter and sugar",
        "sift the flour twice",
        "bake it in a hot oven",
        "let the cake cool",
    )
]


def lens(bench: Bench, table: Table) -> None:
    text, bridge = bench.text(50, 0), bench.bridge

    def theirs() -> torch.Tensor:
        _, cache = bridge.run_with_cache(
            torch.tensor([bench.ids(text)]), names_filter=lambda n: n.endswith("hook_resid_post")
        )
        stack = torch.cat([cache[f"blocks.{n}.hook_resid_post"] for n in range(12)])
        return bridge.unembed(bridge.ln_final(stack)).softmax(-1).topk(5).values

    ours, peer = timed(lambda: geometry.lens(bench.model, text), 4), timed(theirs, 4)
    check_agreement(ours.value.top_probabilities, peer.value.flatten(0, 1), 1e-3, "lens")
    with tempfile.TemporaryDirectory() as folder:
        size = ours.value.export(Path(folder, "lens.html")).stat().st_size
    name = f"GPT-2's lens of 50 tokens at every layer; a page of {size / 1e3:.0f} kB"
    table.add(name, ours.seconds, {"`run_with_cache`, an unembedding and its top 5": peer.seconds})


def fit(bench: Bench, table: Table) -> None:
    from transformer_lens.tools.analysis import JacobianLens

    model = mk.load(PYTHIA)
    sentences, bridge = (
        neutral_sentences(),
        build_bridge(copy.deepcopy(model.network), model.tokenizer),
    )
    texts = [" ".join(sentences[:16]), " ".join(sentences[16:])]
    geometry.fit_lens(model, texts, tokens=" cat")  # the self-check
    ours = timed(lambda: geometry.fit_lens(model, texts))
    tokens = lambda text: torch.tensor([model.tokenizer.encode(text)])  # noqa: E731
    with mock.patch.object(bridge, "to_tokens", tokens):
        theirs = timed(lambda: JacobianLens.fit(bridge, texts, corpus="own", show_progress=False))
    apart = [
        float(abs(ours.value.matrix(n) - theirs.value.jacobians[n].numpy()).max()) for n in range(5)
    ]
    check_agreement(max(apart), 0, 1e-3, "fit_lens")
    table.add(
        "A Jacobian lens of Pythia-70m, 2 texts of 128 tokens",
        ours.seconds,
        {"TransformerLens": theirs.seconds},
    )


def _changed(model: mk.HookedModel) -> mk.HookedModel:
    network = copy.deepcopy(model.network)
    for name, weight in network.named_parameters():
        weight.data *= 0.9 if ".3.mlp" in name else 1
    return mk.load(network, tokenizer=model.tokenizer)


def diff(bench: Bench, table: Table) -> None:
    base, tuned = bench.model, _changed(bench.model)
    texts = [bench.text(125, seed) for seed in range(160)]
    mk.diff(base, tuned, texts[:2], sample=0)  # the self-checks
    ours = timed(lambda: mk.diff(base, tuned, texts, sample=0))
    ids = torch.tensor(list(map(bench.ids, texts[:8])))
    plain = timed(lambda: [m.network(ids, use_cache=False).logits for m in (base, tuned)], 2)
    old, new = (logits[0].log_softmax(-1) for logits in plain.value)
    first = ours.value.table.query("row == 0").sort_values("position")["kl"]
    check_agreement(first, (new.exp() * (new - old)).sum(-1), 1e-3, "diff")
    table.add(
        "`diff` of 20,000 tokens on GPT-2, by KL",
        ours.seconds,
        {"two plain passes": 20 * plain.seconds},
    )


def memory(bench: Bench, _: Table) -> None:
    base = mk.load(PYTHIA)
    tuned = _changed(base)
    for count in (16, 160):
        tokens = len(
            mk.diff(base, tuned, (bench.text(125, n) for n in range(count)), sample=0).table
        )
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"`diff` of {tokens:,} tokens on Pythia-70m: a peak of {peak:,.0f} MiB.")


def topic(bench: Bench, _: Table) -> None:
    with torch.enable_grad():
        place = {"target_modules": ["mlp.c_proj"], "fan_in_fan_out": True}
        tuned = trained_lora(bench.network, bench.tokenizer, BAKING, steps=36, rate=0.002, **place)
    found = timed(
        lambda: mk.diff(
            bench.model, tuned, neutral_sentences(), tokens=[" cake", " oven", " train"]
        )
    )
    print(found.value, f"It took {found.seconds:.0f} s.", sep="\n")


def main() -> None:
    parser = flags(__doc__)
    parser.add_argument("--only", default="lens,fit,diff")
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    bench, table = bench_of(options, "gpt2"), Table(options.device)
    works = {work.__name__: work for work in (lens, fit, diff, memory, topic)}
    for name in options.only.split(","):
        works[name](bench, table)


if __name__ == "__main__":
    main()
