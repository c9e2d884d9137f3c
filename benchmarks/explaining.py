"""One transcript: `explain`, `resample` and `trace`, each beside what a user would write.

    python -m benchmarks.explaining [--only explain,resample,trace,memory]

Each run of a peer costs it about the same, so it is timed on an even sample and scaled up.
"""

import argparse
import resource
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

import torch

import mechkit as mk
from benchmarks.measure import Table, check_agreement, flags, timed
from benchmarks.models import Bench
from mechkit.explaining.nodes import PromptRuns
from mechkit.hooks.request import Request

BATCH = 4
TRACED = "After a long flight we finally saw the Eiffel Tower in the city of"


def bench_of(options: argparse.Namespace, shape: str) -> Bench:
    return Bench(argparse.Namespace(**vars(options), shape=shape, dtype="float32", random=False))


def text_of(bench: Bench, sentences: int, tokens: int) -> str:
    return "".join(f"{bench.text(tokens - 1, seed)}." for seed in range(sentences)).strip()


def explain(bench: Bench, table: Table) -> None:
    """The peer runs the very prompts that mechkit does, sorted by length, a few at a time."""
    prompt, reply, asked = text_of(bench, 20, 25), bench.text(8, 99), list[Request]()
    model, run = bench.model, type(bench.model).run

    def recording(own: Any, requests: Iterable[Request], **how: Any) -> Iterator[Any]:
        return run(own, (asked.append(request) or request for request in requests), **how)

    mk.explain(model, "The cat. The dog.", " The")  # the self-check
    with mock.patch.object(type(model), "run", recording):
        ours = timed(lambda: mk.explain(model, prompt, reply))
    rows, wanted = sorted((r.tokens for r in asked), key=len), bench.ids(reply)

    def plain(some: list[tuple[int, ...]]) -> torch.Tensor:
        inputs = bench.tokenizer.pad(
            {"input_ids": list(map(list, some))}, padding_side="left", return_tensors="pt"
        )
        logits = bench.network(
            **inputs.to(model.device), logits_to_keep=len(wanted), use_cache=False
        ).logits
        return logits.log_softmax(-1)[:, range(len(wanted)), wanted]

    check_agreement(ours.value.log_probs, plain([asked[0].tokens])[0].cpu(), 1e-3, "explain")
    batches = [rows[first : first + BATCH] for first in range(0, len(rows), BATCH)]
    some = batches[2::5]
    seconds = timed(lambda: list(map(plain, some))).seconds
    scale = sum(map(len, rows)) / sum(len(row) for batch in some for row in batch)
    name = f"`explain` on SmolLM2-135M, 20 sentences in 500 tokens, {len(rows)} prompts"
    table.add(name, ours.seconds, {"batched plain passes": seconds * scale})


def resample(bench: Bench, table: Table) -> None:
    prompt, reply, model = bench.text(60, 0), f" {text_of(bench, 10, 15)}", bench.model
    settings = {"samples": 32, "max_new_tokens": 32, "stop_early": False}
    mk.generate(model, ["The"], max_new_tokens=2)  # the self-check
    ours = timed(lambda: mk.resample(model, prompt, reply, outcome="contains:the", **settings))
    tokens = torch.tensor([bench.ids(prompt + reply)], device=model.device)

    def generate(kept: int) -> None:
        start = tokens[:, : 60 + 15 * kept].expand(32, -1)
        sampling = {"do_sample": True, "top_k": 0, "max_new_tokens": 32}
        bench.network.generate(start, attention_mask=torch.ones_like(start), **sampling)

    seconds = timed(lambda: [generate(kept) for kept in (2, 8)]).seconds * 11 / 2
    table.add(
        "`resample` on SmolLM2-135M, 10 sentences, 32 samples of 32 tokens",
        ours.seconds,
        {"batched `generate`": seconds},
    )


def trace(bench: Bench, table: Table) -> None:
    tokens, answer = torch.tensor([bench.ids(TRACED)]), bench.ids(" Paris")[0]
    mk.trace(bench.model, "The cat", size=2, confirm=2)  # the self-checks
    ours = timed(lambda: mk.trace(bench.model, TRACED, answer=" Paris"))
    some, bridge = ours.value.checked[::25], bench.bridge

    def ablated(node: Any) -> float:
        def zero(x: torch.Tensor, hook: Any) -> torch.Tensor:
            x = x.clone()
            x[0, node.position, node.unit] = 0
            return x

        name = f"blocks.{node.layer}.{'attn.hook_z' if node.site == 'head' else 'mlp.hook_post'}"
        return (
            bridge.run_with_hooks(tokens, fwd_hooks=[(name, zero)])[0, -1]
            .log_softmax(-1)[answer]
            .item()
        )

    theirs = timed(lambda: list(map(ablated, some.itertuples())), 2)
    check_agreement(ours.value.value - some["effect"], theirs.value, 1e-3, "trace")
    peer = {"a TransformerLens hook for each node": theirs.seconds * 500 / len(some)}
    table.add(f"`trace` on GPT-2, {tokens.shape[1]} tokens, the default call", ours.seconds, peer)
    with mock.patch.object(
        PromptRuns, "measure", autospec=True, side_effect=PromptRuns.measure
    ) as spy:
        mk.trace(bench.model, TRACED, answer=" Paris", edges=0, steps=1)
    own, ablations = max((call.args[:2] for call in spy.call_args_list), key=lambda a: len(a[1]))
    table.add("Its 500 ablations alone", timed(lambda: own.measure(ablations), 2).seconds, peer)


def memory(bench: Bench, _: Table) -> None:
    prompt = text_of(bench, 20, 8)
    for by in ("sentence", "word"):
        spans = len(mk.explain(bench.model, prompt, bench.text(8, 99), by=by).table)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"`explain` of {spans} spans in 160 tokens: a peak of {peak:,.0f} MiB.")


def main() -> None:
    parser = flags(__doc__)
    parser.add_argument("--only", default="explain,resample,trace")
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    smol, gpt2, table = (
        bench_of(options, "smollm2"),
        bench_of(options, "gpt2"),
        Table(options.device),
    )
    works = {
        "explain": (explain, smol),
        "resample": (resample, smol),
        "trace": (trace, gpt2),
        "memory": (memory, gpt2),
    }
    for work, bench in map(works.__getitem__, options.only.split(",")):
        work(bench, table)


if __name__ == "__main__":
    main()
