"""What is corrupted, how, and what is measured. It is checked before any model runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from mechkit.cache.activations import Activations
from mechkit.hooks import Edit
from mechkit.messages import MechkitError, check_seed, choose
from mechkit.metrics.built_in import MetricLike, parse_metrics
from mechkit.metrics.metric import Metric

CORRUPTIONS = ("pair", "resample", "mean", "zero", "noise")
ABLATIONS = ("mean", "zero")


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The fields mean what `mk.patch`'s keywords of the same names do."""

    metrics: Mapping[str, Metric]
    spans: Sequence[str] = ()
    align: str = "end"
    corrupt_system: str | Path | None = None
    corrupt_prefix: str | Path | None = None
    corrupt_model: Any = None
    corruption: str = "pair"
    mode: str = "denoise"
    noise: float = 3.0
    donors: Activations | str | Path | None = None
    edits: Sequence[Edit] = ()
    seed: int = 0
    routing: str = "free"

    @classmethod
    def of(
        cls, metric: MetricLike | Sequence[MetricLike], spans: list[str], options: Mapping[str, Any]
    ) -> "Setup":
        """From those of a verb's keywords that are not its task's."""
        given = {field.name: options[field.name] for field in fields(cls) if field.name in options}
        usual_mode = "noise" if options.get("corruption") in ABLATIONS else "denoise"
        given |= {"spans": spans, "mode": options.get("mode") or usual_mode}
        return cls(metrics=parse_metrics(metric), **given)

    def __post_init__(self) -> None:
        choose(self.corruption, CORRUPTIONS, "corruption")
        choose(self.align, ("end", "spans"), "alignment")
        choose(self.mode, ("denoise", "noise"), "mode")
        choose(self.routing, ("free", "frozen"), "routing")
        if self.ablates and self.denoises:
            raise MechkitError(
                f'The corruption "{self.corruption}" has no corrupted prompt to restore. '
                'Use mode="noise".'
            )
        if not self.spans and (self.corruption == "noise" or self.align == "spans"):
            raise MechkitError("This needs spans: name the column that holds each span's text.")
        if taken := {"last", "other", "all"} & set(self.spans):
            raise MechkitError(f'"{taken.pop()}" names positions of its own. Rename that column.')
        if self.edits and self.donors is not None:
            raise MechkitError("Stored donors were made without these edits. Leave out donors.")
        if self.corrupt_model is not None and (
            self.corruption != "pair" or self.donors is not None
        ):
            raise MechkitError(
                "With corrupt_model, the other model is the corruption. Leave out corruption and "
                "donors."
            )
        check_seed(self.seed)
        if not self.metrics:
            raise MechkitError('No metric was given. Name one, such as "logit_diff".')

    @property
    def ablates(self) -> bool:
        return self.corruption in ABLATIONS

    @property
    def denoises(self) -> bool:
        return self.mode == "denoise"

    @property
    def metric(self) -> str:
        """The name of the first, which a result shows."""
        return next(iter(self.metrics))

    def describe(self) -> dict[str, Any]:
        """The setup, for a manifest."""
        described = dict(vars(self), metric=list(self.metrics))
        del described["metrics"]
        if self.routing == "free":  # as in every model without experts
            del described["routing"]
        if isinstance(self.donors, Activations):
            described["donors"] = self.donors.manifest
        described["corrupt_model"] = self.corrupt_model and self.corrupt_model.describe()
        return described | {"edits": [edit.describe() for edit in self.edits]}
