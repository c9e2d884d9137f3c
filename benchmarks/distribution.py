"""What sharing a capture among local workers costs, beside one process on the same machine.

    python -m benchmarks.distribution [--workers 2] [--rows 2048] [--layers 12] [--device cpu]

The model has GPT-2 small's shape and random weights. Each side loads it and writes a cache, for
a few rows and for many: the first gives the cost of starting, and the difference the cost of the
rows. On a CPU the workers share the one process's cores, so a ratio under 1x is overhead.
"""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import mechkit as mk
from benchmarks.measure import Table, Timed, check_agreement, flags, timed

WORDS = [f"w{number}" for number in range(1000)]
FEW_ROWS = 4


def save_model(folder: Path, layers: int) -> None:
    transformers.set_seed(0)
    transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=layers)).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, WORDS[0]))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def main() -> None:
    parser = flags(__doc__)
    for flag, default in {"workers": 2, "rows": 2048, "layers": 12}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    parser.set_defaults(repeats=1)
    options = parser.parse_args()
    random = np.random.default_rng(0)
    prompts = [" ".join(random.choice(WORDS, random.integers(8, 25))) for _ in range(options.rows)]

    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder), options.layers)
        model = partial(mk.load, folder, device=options.device)

        def capture(rows: int, workers: int | None) -> Timed:
            where = {"out": Path(folder, f"{workers}-{rows}.h5"), "overwrite": True}
            work = partial(mk.capture, model, prompts[:rows], workers=workers, **where)
            return timed(work, options.repeats)

        capture(FEW_ROWS, None)  # imports are not this process's cost
        sides = (None, options.workers)
        start_alone, start_shared = (capture(FEW_ROWS, workers).seconds for workers in sides)
        alone, shared = (capture(options.rows, workers) for workers in sides)
        for cell in alone.value.cells:
            expected = alone.value.get(*cell)
            check_agreement(
                shared.value.get(*cell), expected, 1e-4 * abs(expected).max(), "Capture"
            )

    table, work = Table(options.device), f"Capture on {options.workers} workers"
    table.add(f"{work}, {options.rows:,} prompts", shared.seconds, {"one process": alone.seconds})
    table.add(f"{work}, starting alone", start_shared, {"one process": start_alone})
    peer = {"one process": alone.seconds - start_alone}
    table.add(f"{work}, less starting", shared.seconds - start_shared, peer)


if __name__ == "__main__":
    main()
