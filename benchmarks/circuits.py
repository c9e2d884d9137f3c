"""Edge scores and faithfulness on GPT-2, beside TransformerLens.

    python -m benchmarks.circuits [--only exact,attribution,faithfulness] [--sample N]

TransformerLens runs one forward pass of all pairs for each edge, with its inputs split by head, so
it is timed on an even sample of edges and scaled up. mechkit patches them all.
"""

import re
import resource
from functools import partial
from typing import Any

import numpy as np
import torch

import mechkit as mk
from benchmarks.measure import Table, check_agreement, flags, timed
from benchmarks.models import Bench, add_model_flags
from benchmarks.patching import Work
from mechkit.patching import ioi


def split_inputs(work: Work, edges: list[str]) -> list[float]:
    """The metric with each edge patched."""
    bridge = work.bench.bridge
    wanted = ("hook_result", "hook_mlp_out", "0.hook_resid_pre")
    names = {"names_filter": lambda name: name.endswith(wanted)}
    own, given = (
        bridge.run_with_cache(tokens, **names)[1] for tokens in (work.clean, work.corrupt)
    )

    def patched(edge: str) -> float:
        writer, reader = edge.split("->")
        (layer, *head), (later, *other) = (re.findall(r"\d+", n) or ["0"] for n in (writer, reader))
        source = {"a": "attn.hook_result", "m": "hook_mlp_out", "i": "hook_resid_pre"}[writer[0]]
        change = given[f"blocks.{layer}.{source}"] - own[f"blocks.{layer}.{source}"]
        hook = {
            "a": f"blocks.{later}.attn.hook_{reader[-2:-1]}_input",
            "m": f"blocks.{later}.hook_mlp_in",
            "l": f"blocks.{work.layers - 1}.hook_resid_post",
        }[reader[0]]

        def add(x: torch.Tensor, hook: Any) -> torch.Tensor:
            x = x.clone()
            x[:, :, int(other[0]) if other else slice(None)] += (
                change[:, :, int(head[0])] if head else change
            )
            return x

        return float(work.metric(bridge.run_with_hooks(work.clean, fwd_hooks=[(hook, add)])))

    return list(map(patched, edges))


def their_attribution(work: Work) -> float:
    """It takes one metric for all pairs, so each goes alone. Returns the edges' total."""
    from transformer_lens.tools.analysis import attribution_patching as theirs

    config, total = theirs.EdgeAttributionConfig(granularity="edge"), 0.0
    for row, (right, wrong) in enumerate(zip(work.right, work.wrong, strict=True)):
        with torch.enable_grad():
            found = theirs.attribution_patch(
                work.bench.bridge,
                work.clean[row : row + 1],
                work.corrupt[row : row + 1],
                lambda x, right=right, wrong=wrong: x[0, -1, right] - x[0, -1, wrong],
                config,
            )
        total += sum(found.edge_scores.values()) / len(work.right)
    return total


def main() -> None:
    parser = flags(__doc__)
    add_model_flags(parser, "gpt2")
    parser.add_argument("--only", default="exact,attribution,faithfulness,circuit")
    parser.add_argument("--sample", type=int, default=24)
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    bench, table, pairs = Bench(options), Table(options.device), ioi(8)
    work = Work(bench, pairs)

    def ours(verb: Any, **settings: Any) -> Any:
        return verb(bench.model, pairs, bos=True, **settings)

    ranked = ours(mk.patch_edges, method="attribution")
    if "exact" in options.only:
        exact = timed(partial(ours, mk.patch_edges))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        names, values = exact.value.table["edge"], exact.value.raw.patched["logit_diff"].mean(0)
        chosen = np.linspace(0, len(names) - 1, options.sample).astype(int)
        for flag in ("split_qkv_input", "attn_result", "hook_mlp_in"):
            getattr(bench.bridge, f"set_use_{flag}")(True)
        theirs = timed(partial(split_inputs, work, names[chosen].tolist()))
        check_agreement(values[chosen], theirs.value, bench.tolerance * abs(values).max(), "Edges")
        scaled = {"TransformerLens": theirs.seconds * len(names) / len(chosen)}
        table.add(f"All {len(names):,} edges, exactly, in {peak:.1f} GiB", exact.seconds, scaled)
    if "attribution" in options.only:
        estimate = timed(
            partial(ours, mk.patch_edges, method="attribution", mode="denoise"), options.repeats
        )
        theirs = timed(partial(their_attribution, work))
        total = estimate.value.effects.moved.mean(0).sum()
        check_agreement(total, theirs.value, 10 * bench.tolerance * abs(total), "Attribution")
        table.add(
            "All edges, by attribution", estimate.seconds, {"TransformerLens": theirs.seconds}
        )
    if "circuit" in options.only:
        table.add(
            "`mk.circuit`, 64 IOI pairs",
            timed(lambda: mk.circuit(bench.model, ioi(64))).seconds,
            {},
        )
    if "faithfulness" in options.only:
        kept = timed(partial(ours, mk.faithfulness, edges=ranked.top(400)), options.repeats)
        plain = timed(
            partial(bench.network, torch.cat([work.clean, work.corrupt])), options.repeats
        )
        table.add(
            "Faithfulness of 400 edges", kept.seconds, {"a plain pass of the pairs": plain.seconds}
        )


if __name__ == "__main__":
    main()
