"""What every benchmark shares: its flags, its clock, the machine's limit and its table."""

import argparse
import platform
import re
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits

PEERS = {"transformer_lens": "TransformerLens", "plain_hooks": "plain hooks"}


def flags(description: str | None) -> argparse.ArgumentParser:
    """A parser with the flags that all benchmarks take."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=3, help="The quickest run counts.")
    return parser


@dataclass(frozen=True)
class Timed:
    """The quickest run of some work, and what it returned."""

    seconds: float
    value: Any


def timed(work: Callable[[], Any], repeats: int = 1) -> Timed:
    """Time `work`, waiting for the GPU where there is one."""
    runs = []
    for _ in range(repeats):
        _wait()
        start = time.perf_counter()
        value = work()
        _wait()
        runs.append(time.perf_counter() - start)
    return Timed(min(runs), value)


def best(settings: Iterable[Callable[[], Any]], repeats: int = 1) -> Timed:
    """Try each setting of the same work once, and time the quickest again."""
    first, work = min(((timed(work), work) for work in settings), key=lambda t: t[0].seconds)
    again = timed(work, repeats - 1) if repeats > 1 else first
    return min(first, again, key=lambda run: run.seconds)


def on_threads(work: Callable[[], Any], threads: int) -> Callable[[], Any]:
    """`work`, with BLAS and torch held to `threads`. torch's own setter would slow later runs."""

    def limited() -> Any:
        with threadpool_limits(threads):
            return work()

    return limited


def check_agreement(ours: Any, theirs: Any, tolerance: float, what: str) -> float:
    """The largest difference between two sides. A ratio of other numbers means nothing."""
    difference = float(np.abs(np.asarray(ours) - np.asarray(theirs)).max())
    if not difference <= tolerance:
        raise SystemExit(f"{what}: the two sides differ by {difference:.3g}, over {tolerance:.3g}.")
    return difference


def matmul_rate(device: str, dtype: torch.dtype = torch.float32) -> float:
    """FLOPs a second in one large matrix product, by the quickest kernel that torch has."""
    size = 2048 if device == "cpu" else 8192
    a, b = torch.randn(2, size, size, device=device, dtype=dtype)
    kernels = [lambda: a @ b.T]
    if (device, dtype) == ("cpu", torch.float32) and torch.backends.mkldnn.is_available():
        kernels.append(lambda: torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], ""))
    return 2 * size**3 / min(timed(kernel, 8).seconds for kernel in kernels)


class Table:
    """A Markdown table, printed a row at a time."""

    def __init__(self, device: str) -> None:
        self.device = device
        self._rates: dict[torch.dtype, float] = {}
        where = torch.cuda.get_device_name(device) if "cuda" in device else _processor()
        print(
            f"Measured on {where}, {torch.get_num_threads()} threads, torch {torch.__version__}.\n"
        )
        print("| Work | mechkit | Peers | Share of the limit |\n|---|---|---|---|")

    def add(
        self,
        work: str,
        seconds: float,
        peers: dict[str, float],
        flops: float | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """`peers` holds seconds by name; `flops` is what the result needs."""
        beside = "; ".join(
            f"{PEERS.get(n, n)} {s:.3g} s, **{s / seconds:.1f}x**" for n, s in peers.items()
        )
        share = ""
        if flops:
            # A rate taken while the machine is busy would flatter the share, so the best counts.
            rate = max(
                self._rates.get(dtype, 0), *(matmul_rate(self.device, dtype) for _ in range(3))
            )
            self._rates[dtype] = rate
            needed = f"{flops / 1e9:,.0f} GFLOP at {rate / 1e9:,.0f}/s"
            share = f"{flops / rate / seconds:.0%} ({needed})"
        print(f"| {work} | {seconds:.3g} s | {beside} | {share} |", flush=True)


def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", listing.read_text() if listing.exists() else "")
    return names[0] if names else platform.machine()


def _wait() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
