"""`geometry.lens`: what each layer would say next, through the model's own norm and unembedding."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import pandas as pd

from mechkit.cache.activations import Activations
from mechkit.cache.layout import CellKey, check_same_quantity
from mechkit.data import is_mean, is_ragged
from mechkit.data.ids import token_id
from mechkit.data.spelling import Speller
from mechkit.geometry.cells import Position, place_of, rows_of, stack_of, tokens_of
from mechkit.geometry.fitted_lens import FittedLens
from mechkit.geometry.lens_files import as_lens
from mechkit.geometry.lens_result import Lens
from mechkit.geometry.presence import Presence
from mechkit.messages import MechkitError
from mechkit.options import TextOptions
from mechkit.results import new_manifest
from mechkit.results.models import model_name, other_model
from mechkit.results.verbs import verb
from mechkit.runtime.progress import progress

if TYPE_CHECKING:
    from torch import Tensor

    from mechkit.hooks import HookedModel

SITE = "resid_post"
LOGITS_AT_ONCE = 2**24
ROWS_IN_A_CACHE = 8  # of logits, which a processor's cache holds through all that is done to them
COLUMNS_DRAWN = 10
MOST_TOP = 100
UNTRAINED = " Early layers were never trained to be read so, and an absence there shows little."


@verb()
def lens(
    model: Any,
    acts: Any,
    *,
    lens: FittedLens | str | Path | None = None,
    k: int = 5,
    tokens: str | int | Sequence[str | int] = (),
    position: Position = None,
    **options: Unpack[TextOptions],
) -> Lens:
    """Read each layer's residual as a prediction of the next token.

    Args:
        model: A model from `mk.load`, or its name.
        acts: A prompt, a list or a table of them; or their `resid_post`, from `mk.capture`.
        lens: From `geometry.fit_lens` or `geometry.load_lens`. By default, the logit lens.
        k: How many of the likeliest tokens are kept.
        tokens: Tokens to follow through the layers, such as " Paris". Each is tested for being
            present.
        position: Of prompts, by default "all". Of a capture, which one, if there are several.

    Notes:
        The tokens like a chosen one are the 499 nearest in the model's own probability on everyday
        English, among those of its form: leading space, case, and letters or digits. `present` is
        corrected over the chosen tokens. A token's direction has a quarter of the residual's
        length.

    Example:
        >>> from mechkit import geometry
        >>> found = geometry.lens(model, "One, two, three,", tokens=[" four"])
        >>> found.table["top_token"].iloc[-1], found.presence["present"].tolist()
        (' four', [True])
    """
    from mechkit.hooks import load  # here, so that opening a saved result does not wait for torch

    if not 1 <= k <= MOST_TOP:
        raise MechkitError(f"k is a number of tokens from 1 to {MOST_TOP}, not {k}.")
    fitted, given = as_lens(lens), isinstance(acts, Activations)
    if given and options:
        raise MechkitError(f"These prompts are captured already. Leave out {min(options)}.")
    if not given:
        from mechkit.cache.capture import capture

        is_prompt = (
            isinstance(acts, str) and (" " in acts or not Path(acts).suffix) and not _is_table(acts)
        )
        model = model if hasattr(model, "n_layers") else load(model)
        acts = capture(
            model,
            [acts] if is_prompt else acts,
            at="all" if position is None else position,
            **options,
        )
    cells = stack_of(acts, SITE, position)
    model, at = model_of(model, cells, acts, fresh=not given), cells[0][2]
    if fitted:
        fitted.check(model)
        if not (
            cells := [cell for cell in cells if cell[1] in (*fitted.layers, model.n_layers - 1)]
        ):
            raise MechkitError(
                "The lens has none of the captured layers. Capture some that it has."
            )
    rows, named = rows_of(acts, at), [tokens] if isinstance(tokens, str | int) else tokens
    presence = Presence(model, [token_id(model.tokenizer, token) for token in named], len(acts))
    found = _read(model, acts, cells, fitted, k, presence)

    place = pd.DataFrame(
        {"layer": np.repeat([c[1] for c in cells], len(rows)), "row": np.tile(rows, len(cells))}
    )
    if is_ragged(at):
        place["token"] = np.tile(np.arange(len(rows)) - acts.offsets(at)[rows], len(cells))
    spell, ids = Speller(model.tokenizer), found["ids"]
    names = {token: spell([token])[0] for token in np.unique(ids).tolist()}
    measures = {name: found[name] for name in ("final_probability", "entropy")}
    table = place.assign(top_id=ids[:, 0], probability=found["top"][:, 0], **measures)
    labels = (
        tokens_of(acts, at, model.tokenizer)["token"]
        if is_ragged(at)
        else [f"...{text[-16:]}" if text[16:] else text for text in acts.texts]
    )
    followed = place.loc[place.index.repeat(len(presence.ids))].assign(
        text=presence.texts * len(place),
        rank=found["ranks"].ravel(),
        probability=found["chosen"].ravel(),
    )
    method = fitted.title if fitted else "Logit lens"
    doubt = "" if fitted else UNTRAINED
    return Lens(
        table=table.assign(top_token=table["top_id"].map(names)),
        manifest=new_manifest(
            "lens",
            model=model.describe(),
            activations=acts.manifest,
            lens=fitted and fitted.manifest,
        ),
        columns=labels[: min(COLUMNS_DRAWN, int((rows == 0).sum()) if is_ragged(at) else len(rows))]
        or [""],
        caption=f"{model.name}, {place_of(cells)}; {len(rows):,} vectors.{doubt}",
        method=method,
        labels=labels,
        top_ids=ids,
        top_probabilities=found["top"],
        names=names,
        tokens=followed.reset_index(drop=True),
        presence=presence.table(followed, [set(tokens) for tokens in acts.tokens]),
        _source=(model, fitted),
    )


def _is_table(name: str) -> bool:
    from mechkit.data.built_in import is_built_in

    return is_built_in(name) or (len(name) < 250 and Path(name).is_file())


def _read(
    model: "HookedModel",
    acts: Activations,
    cells: list[CellKey],
    fitted: FittedLens | None,
    k: int,
    presence: Presence,
) -> dict[str, np.ndarray]:
    """Arrays `[layer * vector, ...]`. The last layer goes first, for the token it prefers."""
    import torch

    rows, found = rows_of(acts, cells[0][2]), defaultdict[str, list[Any]](list)
    together = max(1, LOGITS_AT_ONCE // len(model.tokenizer) // len(rows))
    final, downward = torch.zeros(len(rows), dtype=torch.long, device="cpu"), cells[::-1]
    with progress("Lens", len(cells) * len(rows)) as advance:
        for first in range(0, len(cells), together):
            some = downward[first : first + together]
            vectors = [fitted.carried(acts.get(*c), c[1]) if fitted else acts.get(*c) for c in some]
            for start, block in lens_logits(model, np.concatenate(vectors)):
                for logits, numbers in zip(
                    block.split(ROWS_IN_A_CACHE),
                    torch.arange(start, start + len(block), device="cpu").split(ROWS_IN_A_CACHE),
                    strict=True,
                ):
                    top, ids = logits.topk(min(k, logits.shape[1]))
                    vector, is_last = numbers % len(rows), (numbers < len(rows)) & (first == 0)
                    final[vector[is_last]] = ids[is_last, 0]
                    weights = (below := logits - top[:, :1]).exp()
                    total = weights.sum(1, keepdim=True)
                    parts = {
                        "ids": ids,
                        "top": weights.gather(1, ids) / total,
                        "final_probability": (weights.gather(1, final[vector, None]) / total)[:, 0],
                        "chosen": weights[:, presence.ids] / total,
                        "entropy": (
                            total.log() - (weights * below).nansum(1, keepdim=True) / total
                        )[:, 0],
                        "ranks": presence.see(logits, rows[vector.numpy()]),
                    }
                    for name, part in parts.items():
                        found[name].append(part.numpy())
                advance(len(block))
    upward = np.arange(len(cells) * len(rows)).reshape(len(cells), -1)[::-1].ravel()
    return {name: np.concatenate(parts)[upward] for name, parts in found.items()}


def model_of(
    model: Any, cells: list[CellKey], acts: Activations, *, fresh: bool = False
) -> "HookedModel":
    """The model that made `acts`. A `fresh` one has just done so, and needs no second look."""
    from mechkit.hooks import load

    check_same_quantity(acts.manifest, {})
    if is_mean(at := cells[0][2]):
        raise MechkitError(
            f'"{at}" averages tokens, and predicts none. Capture at "last" or "all".'
        )
    loaded = model if fresh else load(model)
    if acts.get(*cells[0]).shape[1] != loaded.width or other_model(acts.model, loaded.describe()):
        raise MechkitError(
            f"The activations are from {model_name(acts.model)}, with other weights than "
            f"{loaded.name}. Give the model, dtype and back end that captured them. To compare "
            "two models, give the second as model_b."
        )
    return loaded


def lens_logits(model: "HookedModel", vectors: np.ndarray) -> Iterator[tuple[int, "Tensor"]]:
    """Logits `[vector, vocab]` for some vectors at a time, each with the first one's number."""
    import torch

    size = max(1, LOGITS_AT_ONCE // len(model.tokenizer))
    for start in range(0, len(vectors), size):
        yield start, model.lens(torch.from_numpy(vectors[start : start + size]))
