"""What sharing a capture among local workers costs, beside one process on the same machine.

    python benchmarks/distribution.py [--workers 2] [--rows 2048] [--device cpu] [--layers 12]

The model has GPT-2 small's shape and random weights. Each side loads it and writes a cache, for
a few rows and for many: the first gives the cost of starting, and the difference the cost of a
row. On a CPU the workers share the one process's cores, so anything above 1.00x is overhead.
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import mechkit as mk
from mechkit.cache import Activations

WORDS = [f"w{number}" for number in range(1000)]
FEW_ROWS = 4


def save_model(folder: Path, layers: int) -> None:
    transformers.set_seed(0)
    transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=layers)).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, WORDS[0]))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def timed(
    folder: Path, device: str, prompts: list[str], workers: int | None
) -> tuple[float, Activations]:
    out = folder / f"{workers}-{len(prompts)}.h5"
    began = time.perf_counter()
    model = partial(mk.load, folder, device=device)
    activations = mk.capture(model, prompts, out=out, overwrite=True, workers=workers)
    return time.perf_counter() - began, activations


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for flag, default in {"workers": 2, "rows": 2048, "layers": 12, "device": "cpu"}.items():
        parser.add_argument(f"--{flag}", type=type(default), default=default)
    options = parser.parse_args()
    random = np.random.default_rng(0)
    prompts = [" ".join(random.choice(WORDS, random.integers(8, 25))) for _ in range(options.rows)]

    with tempfile.TemporaryDirectory() as temporary:
        save_model(Path(temporary), options.layers)
        run = partial(timed, Path(temporary), options.device)
        run(prompts[:FEW_ROWS], None)  # imports are not this process's cost
        start = {
            workers: run(prompts[:FEW_ROWS], workers)[0] for workers in (None, options.workers)
        }
        (alone, expected), (shared, got) = (run(prompts, workers) for workers in start)
        for cell in expected.cells:
            scale = np.abs(expected.get(*cell)).max()
            np.testing.assert_allclose(got.get(*cell), expected.get(*cell), atol=1e-4 * scale)

    whole = dict(zip(start, (alone, shared), strict=True))
    per_row = {key: (whole[key] - start[key]) / (options.rows - FEW_ROWS) for key in start}
    print(f"{options.rows:,} prompts on {options.device}; the activations agree")
    for key in start:
        name = f"{key} workers" if key else "1 process"
        print(
            f"{name:>10}: {whole[key]:6.1f} s in all, {start[key]:5.1f} s to start, "
            f"{1000 * per_row[key]:6.2f} ms a row ({per_row[key] / per_row[None]:.2f}x)"
        )


if __name__ == "__main__":
    main()
