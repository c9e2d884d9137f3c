"""`mk.diff`: what a fine-tune changed, with no answers needed."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch

from mechkit.data import Prompter, has_column, labels
from mechkit.data.corpus import Window, is_text_file, stream_texts, window_size, windows
from mechkit.data.ids import token_id
from mechkit.data.spelling import Speller
from mechkit.data.task import Task, corpus_of
from mechkit.data.texts import as_text
from mechkit.diffing.mean_difference import FEWEST_SHAMS, NO_CHANGE, MeanDifference, Restoration
from mechkit.diffing.parts import matrices, swaps
from mechkit.diffing.predictions import token_table
from mechkit.diffing.result import ModelDiff
from mechkit.geometry.fitted_lens import FittedLens
from mechkit.geometry.lens_files import as_lens
from mechkit.geometry.presence import Presence
from mechkit.hooks import HookedModel, linear, load
from mechkit.hooks.variants import variant_of
from mechkit.inspection.promotion import promoted_by
from mechkit.messages import MechkitError, check_seed
from mechkit.options import Framing
from mechkit.results import new_manifest
from mechkit.results.verbs import verb
from mechkit.stats.verdicts import FEWEST_GROUPS

PROMOTED = 10
TEXTS_IN_A_HALF = 8  # at least, if there are so many: the text is the unit of the test


@verb()
def diff(
    base: HookedModel | str,
    tuned: Any,
    texts: Any,
    *,
    layer: int | None = None,
    lens: FittedLens | str | Path | None = None,
    tokens: str | int | Sequence[str | int] = (),
    sample: int = 512,
    shams: int = FEWEST_SHAMS,
    text: str | None = None,
    limit: int | None = None,
    window: int = 256,
    seed: int = 0,
    **framing: Unpack[Framing],
) -> ModelDiff:
    """Find what a fine-tune changed: on which tokens, in which parts, and along which direction.

    Args:
        base: The model before the change, or its name.
        tuned: The changed model or its name; or the folder of a PEFT adapter, for the base.
        texts: A `Task`, a table, a list, a `.txt` file with a text on each line, or a stream.
        layer: Of the direction that is judged. By default the last whose weights changed, but no
            earlier than the middle and before the very last.
        lens: Through which the mean difference is read. By default, the logit lens.
        tokens: Tokens to look for in it, such as those of a topic that you suspect.
        sample: About how many tokens the swaps are run on, and each half of the direction's
            test. With 0, there is only the KL of each token.
        shams: How many shuffled changes the direction must beat: 19 or more, or 0 for no verdict.
        limit: Read only so many texts.
        window: The most tokens that are read together.
        seed: Of the halves and the shuffles.

    Notes:
        `layers` is exact, on a sample of the texts that differ most, and its shares need not sum to
        1. `matrices` has each change's `norm`, its `share` of the weight's, and the `rank` that
        holds 99% of it, up to 64. A shuffled change has the real one's singular values in every
        matrix, in random directions, and the first to do as well ends the test.

        With no items, `study` asks for the texts' next words against words from elsewhere. Items on
        which the models were seen to differ would pass the first rung by construction.

    Example:
        >>> import copy
        >>> changed = copy.deepcopy(model.network)
        >>> _ = changed.transformer.h[3].mlp.c_proj.weight.data.mul_(0.5)
        >>> found = mk.diff(model, changed, ["The cat sat", "A dog ran"], shams=0)
        >>> found.layers.nlargest(1, "restored")[["layer", "site"]].values.tolist()
        [[3, 'mlp_out']]
    """
    if sample < 0 or (shams and shams < FEWEST_SHAMS) or (limit is not None and limit < 1):
        raise MechkitError(
            f"Give a sample of 0 or more, a limit of 1 or more, and {FEWEST_SHAMS} or more shams, "
            "or none."
        )
    seed, fitted, base = check_seed(seed), as_lens(lens), load(base)
    changed = variant_of(base, tuned)
    if (
        base.describe()["processing"]
        and base.describe()["checksum"] == changed.describe()["checksum"]
        and base is not changed
    ):
        raise MechkitError(
            "Both models have the adapter, since PEFT changes a model in place. Load the base "
            "again, or save the adapter and give its folder."
        )
    if fitted:
        fitted.check(base)
    named = [tokens] if isinstance(tokens, str | int) else tokens
    ids = [token_id(base.tokenizer, token) for token in named]
    layer = None if layer is None else base.cells("resid_post", [layer])[0][1]
    group = texts.group if isinstance(texts, Task) else None
    texts, text, framing = corpus_of(texts, text, framing, base.tokenizer)
    prompter, contents = Prompter(base.tokenizer, **framing), dict[int, str]()
    stream = islice(stream_texts(texts, text)[0], limit)
    noted = (
        (row, content) for row, content in stream if contents.setdefault(row, as_text(content))
    )
    size = window_size(min(window, base.context or window), base.context)
    table, cut = token_table(base, changed, windows(noted, prompter, size))
    result = ModelDiff(
        table=table.drop(columns="window").sort_values(
            "kl", ascending=False, kind="stable", ignore_index=True
        ),
        manifest=new_manifest(
            "diff",
            model=base.describe(),
            tuned=changed.describe(),
            text=text,
            framing=prompter.describe(),
        ),
        base=base.describe(),
        tuned=changed.describe(),
        _models=(base, changed),
    )
    if not sample:
        return result
    result = replace(result, matrices=matrices(base, changed))
    if table["kl"].max() <= NO_CHANGE:
        return replace(
            result, restoration=Restoration(untestable="The models do not differ on these texts.")
        )

    by_window = table.groupby("window")["kl"].sum()
    densest = (
        (by_window / table.groupby("window").size())
        .sort_values(ascending=False, kind="stable")
        .index
    )
    swapped = _first(list(densest), cut, sample, 1)
    result = replace(
        result,
        layers=swaps(base, changed, [cut[n] for n in swapped]),
        covered=float(by_window[swapped].sum() / by_window.sum()),
    )
    task = _task(texts, group, contents)
    groups = dict(zip(contents, task.groups(), strict=True))
    split = task.split(seed=seed if len(set(groups.values())) >= FEWEST_GROUPS else None)
    order = [n for n in np.random.default_rng(seed).permutation(len(cut)) if len(cut[n].tokens) > 1]
    tune, test = (
        [
            cut[n]
            for n in _first([n for n in order if cut[n].row in rows], cut, sample, TEXTS_IN_A_HALF)
        ]
        for rows in ({*np.array(list(contents))[half]} for half in (split.tune, split.test))
    )
    if not tune:
        tune, test = test, []
    if not tune:
        return replace(result, restoration=Restoration(untestable="No text has a second token."))
    layer = _usual_layer(base, result.matrices) if layer is None else layer
    difference = MeanDifference(base, tune, test, np.array([groups[w.row] for w in test]), layer)
    means = difference.of(changed).numpy()
    return replace(
        result,
        means=means,
        layer=layer,
        seen=task.seen(np.isin(list(contents), [w.row for w in tune])),
        restoration=difference.judged(changed, torch.from_numpy(means[layer]), shams, seed),
        **_through_lens(base, fitted, means, ids, {t for w in tune for t in w.tokens}),
    )


def _task(texts: Any, group: str | None, contents: dict[int, str]) -> Task:
    """The texts that were read, with their table's groups and split if they came in one."""
    read = pd.DataFrame({"prompt": list(contents.values())})
    if isinstance(texts, pd.DataFrame | dict | list | tuple) or (
        isinstance(texts, str | Path) and not is_text_file(texts)
    ):
        whole = Task(texts, group=group)
        for name, column in {"group": whole.group, "split": "split"}.items():
            if column and has_column(whole.table, column):
                read[name] = labels(whole.table.iloc[list(contents)], column)
    return Task(read)


def _first(numbers: list[int], cut: Sequence[Window], tokens: int, fewest: int) -> list[int]:
    """As many of these windows as have so many tokens."""
    sums = np.cumsum([len(cut[number].tokens) for number in numbers])
    return numbers[: max(fewest, int(sums.searchsorted(tokens, "right")))]


def _usual_layer(model: HookedModel, changed: pd.DataFrame) -> int:
    """By then the residual holds the change. At the very last, it would be a bias on logits."""
    layers, last = changed["layer"].dropna(), model.n_layers - 1
    if len(layers) == len(changed) > 0 and layers.min() == last:
        return last
    return int(min(max([model.n_layers // 2, *layers]), max(last - 1, 0)))


def _through_lens(
    model: HookedModel,
    fitted: FittedLens | None,
    means: np.ndarray,
    ids: Sequence[int],
    read: set[int],
) -> dict[str, Any]:
    every = (*fitted.layers, model.n_layers - 1) if fitted else range(model.n_layers)
    if not (layers := [layer for layer in every if means[layer].any()]):
        return {}
    carried = [fitted.carried(means[n], n, bias=False) if fitted else means[n] for n in layers]
    vectors, presence = torch.from_numpy(np.stack(carried)), Presence(model, ids, 1)
    found = promoted_by(model, vectors, PROMOTED, Speller(model.tokenizer))
    with model.weights() as architecture:
        ranks = presence.see(linear.promoted(architecture, vectors), np.zeros(len(layers), int))
    followed = pd.DataFrame({"layer": np.repeat(layers, len(presence.ids)), "row": 0})
    followed = followed.assign(text=presence.texts * len(layers), rank=ranks.numpy().ravel())
    return {
        "promoted": pd.DataFrame(
            [(layers[n], *rest) for n, *rest in found], columns=["layer", "way", "rank", "token"]
        ),
        "presence": presence.table(followed, [read]),
    }
