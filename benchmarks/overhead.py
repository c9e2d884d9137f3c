"""What a GPU would wait for: the operations that torch dispatches, with no GPU needed.

    python -m benchmarks.overhead [--by-line]

The model has Qwen2.5-3B's depth and heads and a width of 32, and chunks are sized as for a GPU. A
*read* is an operation that would make the host wait for the device. The unit is one plain pass of
8 prompts.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import mechkit as mk
from benchmarks.measure import flags, timed
from benchmarks.models import Bench
from mechkit.hooks.engine.sizing import ON_A_GPU
from mechkit.patching import ioi

READS = {"cpu", "item", "tolist", "__bool__", "__int__", "__float__", "nonzero", "unique"}


class Operations(TorchDispatchMode):
    """Counts them by the last line of mechkit's that led to each."""

    def __init__(self) -> None:
        super().__init__()
        self.by_line: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        frame: Any = sys._getframe(1)
        while frame.f_back and not frame.f_globals["__name__"].startswith("mechkit."):
            frame = frame.f_back
        self.by_line[f"{frame.f_globals['__name__']}:{frame.f_lineno}"] += 1
        return func(*args, **kwargs or {})


class Reads(TorchFunctionMode):
    """An upper bound, since here a tensor of the host's looks like one of the device's."""

    count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += getattr(func, "__name__", "") in READS
        return func(*args, **kwargs or {})


def main() -> None:
    parser = flags(__doc__)
    parser.add_argument("--by-line", action="store_true", help="Say where most are dispatched.")
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    bench = Bench(argparse.Namespace(**vars(options), shape="narrow", dtype="float32", random=True))
    pairs = ioi(8)
    items, tokens = pairs.rename(columns={"clean": "prompt"}), torch.randint(99, (8, 15))
    works: dict[str, Callable[[], Any]] = {
        "A plain pass": lambda: bench.network(tokens, use_cache=False),
        "`score`": lambda: mk.score(bench.model, items),
        "`capture`": lambda: mk.capture(bench.model, items),
        "Position map, one pair": lambda: mk.patch(bench.model, pairs[:1], control=0),
        "Position map": lambda: mk.patch(bench.model, pairs, control=0),
        "Head map": lambda: mk.patch(bench.model, pairs, site="head", control=0),
    }
    checked = timed(mk.load("openai-community/gpt2", device=options.device).refresh, 20).seconds
    print(f"On GPT-2, the check that the model has not changed takes {checked:.3f} s a call.\n")
    print("| Work, on 8 IOI pairs | Operations, in plain passes | Host's time | Reads |")
    print("|---|---|---|---|")
    unit = 0
    with mock.patch("mechkit.hooks.model.budget_for", return_value=ON_A_GPU):
        for name, work in works.items():
            seconds = timed(work, options.repeats).seconds  # the first has the self-checks
            with Operations() as operations:
                work()
            with Reads() as reads:
                work()
            unit = unit or operations.by_line.total()
            print(
                f"| {name} | {operations.by_line.total() / unit:.1f} | {seconds:.2f} s | "
                f"{reads.count} |"
            )
            for line, count in operations.by_line.most_common(14 * options.by_line):
                print(f"    {count / unit:5.2f} {line}")


if __name__ == "__main__":
    main()
