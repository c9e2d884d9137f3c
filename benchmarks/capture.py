"""Capturing the last token at every layer to disk, beside TransformerLens and plain hooks.

    python -m benchmarks.capture [--only shared,ragged,memory] [--sample N]

The peers are helped as a careful user would: prompts sorted by length, no unembedding, one hook
for each layer, and the best of several batch sizes. With a shared start every prompt costs them
the same, so --sample times that many prompts and scales up.
"""

import multiprocessing
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

import mechkit as mk
from benchmarks.measure import Table, best, check_agreement, flags, timed
from benchmarks.models import Bench, add_model_flags

ROWS, SHARED, OWN = 64, 400, 40

Peer = Callable[[Bench, torch.Tensor, torch.Tensor], torch.Tensor]  # to [layer, batch, width]


def plain_hooks(bench: Bench, tokens: torch.Tensor, last: torch.Tensor) -> torch.Tensor:
    seen, rows = [], torch.arange(len(tokens), device=tokens.device)
    with ExitStack() as hooks:
        for block in bench.blocks:
            hooks.enter_context(
                block.register_forward_hook(lambda *a: seen.append(a[2][rows, last]))
            )
        bench.network.base_model(tokens, use_cache=False)
    return torch.stack(seen)


def transformer_lens(bench: Bench, tokens: torch.Tensor, last: torch.Tensor) -> torch.Tensor:
    names = [f"blocks.{layer}.hook_out" for layer in range(len(bench.blocks))]
    _, cache = bench.bridge.run_with_cache(tokens, names_filter=names, stop_at_layer=len(names))
    return torch.stack([cache[name][range(len(tokens)), last] for name in names])


def in_batches(bench: Bench, peer: Peer, prompts: list[str], size: int, file: Path) -> np.ndarray:
    ids = [torch.tensor(bench.ids(prompt)) for prompt in prompts]
    order, parts = np.argsort([len(own) for own in ids]), []
    for first in range(0, len(ids), size):
        batch = [ids[row] for row in order[first : first + size]]
        last = torch.tensor([len(own) - 1 for own in batch], device=bench.options.device)
        parts.append(peer(bench, pad_sequence(batch, batch_first=True).to(last.device), last))
    values = torch.cat(parts, dim=1).float().cpu().numpy()[:, np.argsort(order)]
    np.save(file, values)
    return values


def compare(
    bench: Bench, prompts: list[str], peers: list[Peer], sample: int, folder: Path
) -> tuple[float, dict[str, float]]:
    def capture() -> Any:
        return mk.capture(bench.model, prompts, out=folder / "ours.h5", overwrite=True)

    def fresh() -> Any:
        (folder / "ours.h5").unlink(missing_ok=True)
        return capture()

    capture()  # the self-check
    ours, seconds = timed(fresh, bench.options.repeats), {}
    values = np.stack([ours.value.get(*cell)[:sample] for cell in ours.value.cells])
    scale = abs(values).max(axis=(1, 2), keepdims=True)
    for peer in peers:
        run = partial(in_batches, bench, peer, prompts[:sample], file=folder / "theirs")
        in_batches(bench, peer, prompts[:1], 1, folder / "theirs")
        sizes = [1, 4, 16] if bench.options.device == "cpu" else [16, 64]
        theirs = best([partial(run, size) for size in sizes], bench.options.repeats - 1)
        check_agreement(values / scale, theirs.value / scale, bench.tolerance, peer.__name__)
        seconds[peer.__name__] = theirs.seconds * len(prompts) / sample
    return ours.seconds, seconds


def peak_memory(options: Any, rows: int, folder: Path) -> float:
    """In MiB, of a Linux process that does nothing else. Loading the model is left out."""
    bench = Bench(options)
    model, prompts = bench.model, [bench.text(12, row) for row in range(rows)]
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    mk.capture(model, prompts, out=folder / f"{rows}.h5")
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def main() -> None:
    parser = flags(__doc__)
    add_model_flags(parser, "smollm2")
    parser.add_argument("--only", default="shared,ragged,memory")
    parser.add_argument("--sample", type=int, default=ROWS)
    parser.add_argument("--rows", type=int, default=400, help="Memory: these and ten times more.")
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    bench, table = Bench(options), Table(options.device)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        if "memory" in options.only:
            with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
                counts = (options.rows, 10 * options.rows)
                few, many = (pool.apply(peak_memory, (options, n, folder)) for n in counts)
            print(f"| Peak memory, {counts} rows | {few:,.0f} and {many:,.0f} MiB | | |")
        if "shared" in options.only:
            layers = len(bench.blocks)
            prompts = [bench.text(SHARED, 0) + bench.text(OWN, 1 + row) for row in range(ROWS)]
            found = compare(bench, prompts, [transformer_lens, plain_hooks], options.sample, folder)
            flops = bench.flops(range(SHARED), layers, read=False)
            flops += ROWS * bench.flops(range(SHARED, SHARED + OWN), layers)
            name = f"{ROWS} prompts of {SHARED} shared and {OWN} own tokens"
            table.add(name, *found, flops, bench.dtype)
        if "ragged" in options.only:
            lengths = np.random.default_rng(0).integers(8, 81, ROWS).tolist()
            prompts = [bench.text(length, row) for row, length in enumerate(lengths)]
            found = compare(bench, prompts, [plain_hooks], ROWS, folder)
            flops = sum(bench.flops(range(length), len(bench.blocks)) for length in lengths)
            table.add(
                f"{ROWS} prompts of 8 to 80 tokens, nothing shared", *found, flops, bench.dtype
            )


if __name__ == "__main__":
    main()
