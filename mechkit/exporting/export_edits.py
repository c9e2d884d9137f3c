"""`mk.export_edits`: an edit in a file that another program reads, checked before it is kept."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd
import torch
from torch import Tensor

from mechkit.data import Prompter
from mechkit.data.neutral import neutral_sentences
from mechkit.exporting import checkpoints, control_vector, tensor_file
from mechkit.exporting.load_edits import IN_A_FOLDER, read_edits
from mechkit.hooks import Edit, HookedModel, as_edits, bind, check_edits, load
from mechkit.hooks.folding import folded
from mechkit.hooks.request import Distribution, Request
from mechkit.hooks.variants import adapted
from mechkit.messages import MechkitError, choose, counted, notice
from mechkit.results import Axis, Bars, Chart, Result, Series, new_manifest
from mechkit.results.models import differences, model_name
from mechkit.results.result import verdict_fields
from mechkit.results.verbs import verb
from mechkit.runtime.files import new_path
from mechkit.steering.result import Outcome

FORMATS = ("gguf", "safetensors", "weights", "lora")
SENTENCES = 4
# How far an export's log-probabilities may stray, as a share of their spread.
ROUNDING, HALF_ROUNDINGS = 3e-4, 8


@dataclass(frozen=True, kw_only=True, eq=False)
class Export(Result):
    """`table` has, for everyday sentences, the `kl` a token by which the edit moves the model,
    and the largest `difference` in a log-probability between the export and the hooked model.
    """

    kind: ClassVar[str] = "export"
    file: str
    format: str
    judged: dict[str, Any] | None  # the verdict that the file carries

    def __fspath__(self) -> str:
        return self.file

    def _summary(self) -> str:
        verdict = self.judged and self.judged["verdict"]["status"].replace("_", " ")
        return (
            f"{Path(self.file).name}: {counted(len(self.manifest['edits']), 'edit')} of "
            f"{model_name(self.manifest['model'])}, as {self.format}. Read back, its "
            f"log-probabilities are within {self.table['difference'].max():.1g} of the hooked "
            f"model's. It moves everyday text by {self.table['kl'].mean():.2g} nats a token. "
            + (f"It carries the verdict {verdict}." if verdict else "It carries no verdict.")
        )

    def chart(self) -> Chart:
        x = Axis("sentence", ticks=list(self.table.index))
        return Chart(
            [Bars([Series(y=self.table["kl"])], x=x, y=Axis("KL a token"))],
            "An export",
            self._summary(),
        )


@verb()
def export_edits(
    model: HookedModel | str,
    edits: Any,
    path: str | Path,
    *,
    format: str | None = None,
    judged: Outcome | None = None,
) -> Export:
    """Write edits for llama.cpp, any server or other code, and check that the file does the same.

    Args:
        edits: An edit, several that are made together, or a result of `mk.steer`, whose verdict
            then goes with its edit. All formats but safetensors need at="all" and on="both".
        path: A new `.gguf` or `.safetensors` file, or a new folder.
        format: For a folder, "weights" or "lora".
        judged: A result of `mk.steer`. Its verdict is carried if it judged these very edits.

    Notes:
        The path appears only once it is whole. In half precision, the check leaves out each
        sentence's first token. A verdict for the last token does not cover an edit at every token.

        A projection leaves the residual only if it leaves every writer: give
        `site="resid_pre,attn_out,mlp_out", layers="all"`. Tied embeddings are untied, so the
        unembedding stays as it was. Gemma 2 and 3, OLMo 2 and BLOOM norm a writer's output, and a
        mixture of experts has no one matrix, so they are refused. An addition to the weights needs
        a bias: Llama's `mlp_bias` is switched on for it, while Qwen, Mistral and Phi-3 have none
        and need GGUF.

    Example:
        >>> good, bad = (mk.capture(model, [text], layers=4) for text in ("So good", "So bad"))
        >>> edit = mk.Add(mk.direction(good, bad), at="all", on="both")
        >>> bool(mk.export_edits(model, edit, "glad.gguf").table["difference"].max() < 0.001)
        True
    """
    path = Path(path).expanduser()
    format = _format(path, format)
    if isinstance(edits, Outcome):
        edits, judged = edits.edits, edits
    with new_path(path) as draft:
        model = load(model)
        given = _exportable(model, edits, format)
        record = {"model": model.describe(), "judged": _verdict(model, given, judged)}
        if format == "safetensors":
            tensor_file.write(draft, given, record)
        elif format == "gguf":
            control_vector.write(draft, model, given, record)
        else:
            folds = folded(model, given)
            if format == "weights":
                _check_room(model, draft.parent)
            (checkpoints.write_weights if format == "weights" else checkpoints.write_lora)(
                draft, model, folds
            )
            (draft / IN_A_FOLDER).parent.mkdir()
            tensor_file.write(draft / IN_A_FOLDER, given, record)
        table = _compared(model, given, format, draft)
    manifest = new_manifest(
        "export_edits", model=record["model"], edits=[edit.describe() for edit in given]
    )
    return Export(
        table=table, manifest=manifest, file=str(path), format=format, judged=record["judged"]
    )


def _format(path: Path, format: str | None) -> str:
    by_name = path.suffix.lower()[1:] if path.suffix.lower()[1:] in FORMATS[:2] else None
    chosen = choose(format.lower(), FORMATS, "format") if format else by_name
    if chosen is None or by_name != (chosen if chosen in FORMATS[:2] else None):
        raise MechkitError(
            'Name a file that ends in .gguf or .safetensors, or a folder with format="weights" or '
            'format="lora".'
        )
    return chosen


def _exportable(model: HookedModel, edits: Any, format: str) -> tuple[Edit, ...]:
    listed = list(edits) if isinstance(edits, list | tuple) else [edits]
    if not (given := as_edits(listed, _rows(listed))):
        raise MechkitError("There is no edit to export.")
    check_edits(model, given)
    for edit in given:
        if type(edit).__name__ not in tensor_file.KINDS:
            raise MechkitError(
                f"A file holds no code, and this {type(edit).__name__} is a function. The nearest "
                "are mk.Add, mk.Clamp and mk.Scale; for a dictionary's feature, along "
                "sae.direction(feature)."
            )
        everywhere = edit.on == "both" and {"all", "full_mean"} & set(edit.positions)
        if format != "safetensors" and not everywhere:
            raise MechkitError(
                f'The format "{format}" acts on every token, and this {type(edit).__name__} does '
                "not. "
                'The nearest edit is dataclasses.replace(edit, at="all", on="both"), which needs a '
                "verdict of its own. A .safetensors file keeps it as it is."
            )
    return given


def _rows(edits: Sequence[Any]) -> int:
    """How many prompts an edit is for, if it has a value for each."""
    each = (getattr(edit, name, None) for edit in edits for name in ("rows", "marked"))
    return next((len(values) for values in each if values is not None), 1)


def _verdict(
    model: HookedModel, edits: Sequence[Edit], judged: Outcome | None
) -> dict[str, Any] | None:
    if judged is None:
        return None
    if not isinstance(judged, Outcome):
        raise MechkitError(
            f"judged is a result of mk.steer, and this is a {type(judged).__name__}."
        )
    ours, theirs = (
        [part.describe() for e in some for part in e.apart(model)] for some in (edits, judged.edits)
    )
    if {"weights", "processing"} & set(
        differences(judged.manifest["model"], model.describe())
    ) or ours != theirs:
        notice("That verdict is on another edit or another model, so the file does not carry it.")
        return None
    kept = ("expect", "metric", "outcome", "framing", "judged_groups", "placebos", "rules")
    how = {name: judged.manifest[name] for name in kept if name in judged.manifest}
    how["framing"] = {"chat": how["framing"]["chat"]}  # a system prompt is not for publishing
    return {**verdict_fields(judged.verdict), "caveats": judged.warnings, **how}


def _check_room(model: HookedModel, folder: Path) -> None:
    need = 1.5 * sum(weight.nbytes for weight in model.network.parameters())
    if need > (free := shutil.disk_usage(folder).free):
        raise MechkitError(
            f"Writing these weights takes about {need / 1e9:,.1f} GB, and the disk has "
            f"{free / 1e9:,.1f} "
            'free. Choose another place, or format="lora".'
        )


def _compared(
    model: HookedModel, edits: Sequence[Edit], format: str, written: Path
) -> pd.DataFrame:
    """Read the export back, and refuse it unless it gives the hooked model's predictions."""
    if format in ("weights", "lora"):
        again = (
            checkpoints.reload_weights(written, model)
            if format == "weights"
            else adapted(model, str(written))
        )
        theirs = _predictions(again, ())
    else:
        theirs = _predictions(model, read_edits(written, model)[0])
    plain, hooked = _predictions(model, ()), _predictions(model, edits)
    error, effect = (float((torch.cat(x) - torch.cat(hooked)).std()) for x in (theirs, plain))
    half = model.dtype.itemsize < 4
    allowed = float(torch.cat(hooked).std()) * (
        HALF_ROUNDINGS * torch.finfo(model.dtype).eps if half else ROUNDING
    )
    if not error <= allowed:
        raise MechkitError(
            f"Read back, the export of {model.name} ({model.network.config.model_type}) differs "
            f"from the hooked model by {error:.2g} nats, where rounding allows {allowed:.2g}, so "
            "it was not kept. This architecture does more than the format can "
            f"say{', or the model needs float32' * half}. Export to .safetensors."
        )
    if error > effect / 2:
        notice(
            "On everyday text this edit does little more than rounding does, so the check says "
            "little."
        )
    return pd.DataFrame(
        {
            "text": neutral_sentences()[:SENTENCES],
            "kl": [
                float((p.exp() * (p - q)).sum(-1).mean())
                for p, q in zip(plain, hooked, strict=True)
            ],
            "difference": [float((p - q).abs().max()) for p, q in zip(theirs, hooked, strict=True)],
        }
    )


def _predictions(model: HookedModel, edits: Sequence[Edit]) -> list[Tensor]:
    """Named positions, such as a span's, are not in these sentences, so an edit falls on all.

    In half precision the first token is left out. Its residual is so large that the hooked model
    itself gives it predictions a nat apart, from one shape of batch to another.
    """
    placed = [
        e
        if {"all", "full_mean", "last", "mean"}.issuperset(e.positions) and e.on != "generated"
        else replace(e, at="all", on="both")
        for e in edits
    ]
    prompts = map(Prompter(model.tokenizer).encode, neutral_sentences()[:SENTENCES])
    requests = (
        Request(p.tokens, bind(model, placed, p), (Distribution(tuple(range(len(p.tokens)))),))
        for p in prompts
    )
    return [log_probs[model.dtype.itemsize < 4 :] for (log_probs,) in model.run(requests)]
