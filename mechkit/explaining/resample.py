"""`mk.resample`: where in a reply its outcome is settled."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, ClassVar, Unpack

import numpy as np
import pandas as pd
from scipy.stats import fisher_exact

from mechkit.data import TokenIds
from mechkit.data.task import Task
from mechkit.explaining.continuations import WRITTEN, LocalContinuations, ServedContinuations
from mechkit.explaining.transcript import Transcript, read_prompt
from mechkit.figures.chart import Passage, Passages
from mechkit.figures.text import shorten
from mechkit.grading.endpoint import Endpoint
from mechkit.grading.judge import Judge
from mechkit.grading.rubric import THRESHOLD, Rubric
from mechkit.grading.scorers import Scorer
from mechkit.hooks import HookedModel, load
from mechkit.hooks.decoding import Decoding
from mechkit.messages import MechkitError, counted, notice
from mechkit.options import TranscriptOptions
from mechkit.results import Axis, Chart, Lines, Reference, Result, Series, new_manifest, text_table
from mechkit.results.models import model_name
from mechkit.results.verbs import verb
from mechkit.stats import LEVEL, holm
from mechkit.stats.bounds import wilson

FIRST_LOOK = 8  # samples from each start, or a quarter of them all if that is more
MOST_SAMPLES = 100_000
SENTENCES_DRAWN = 12


@dataclass(frozen=True, kw_only=True, eq=False)
class Resampling(Result):
    """`table` has the outcome's `rate` over continuations from the end of each sentence.

    Sentence 0 is the empty start. `change` is from the row before, and its `p` is corrected over
    the sentences. `samples` counts the continuations that have a score, and `finished` is the
    share that ended by themselves. `replies` holds them all.
    """

    kind: ClassVar[str] = "resampling"
    replies: pd.DataFrame

    @property
    def turning_points(self) -> pd.DataFrame:
        """The sentences that clearly change the rate."""
        return self.table[self.table["p"] <= LEVEL]

    def _summary(self) -> str:
        return f"{self._caption()}\n{text_table(self.table, rows=60)}"

    def chart(self) -> Chart:
        table, turning = self.table, self.turning_points
        rate = Series(y=table["rate"], low=table["low"], high=table["high"], hover=table["text"])
        curve = Lines(
            [rate],
            x=Axis("sentences kept", ticks=list(table["sentence"])),
            y=Axis("rate of the outcome", limits=(-0.02, 1.02)),
            references=[Reference(n, f"sentence {n}", axis="x") for n in turning["sentence"]],
        )
        largest = table[1:].sort_values("change", key=abs, ascending=False).head(SENTENCES_DRAWN)
        passages = []
        for row in largest.sort_index().itertuples():
            words = [f"{word} " for word in shorten(row.text, 300).split()]
            note = f"{row.sentence}{' *' if row.p <= LEVEL else ''}"
            passages.append(Passage(words, [row.change] * len(words), note))
        text = Passages.of(passages, label="change in the rate", limits=(-1, 1))
        starred = " A star marks a clear change." if len(turning) else ""
        return Chart([curve, text], "Where the outcome is settled", self._caption() + starred)

    def _caption(self) -> str:
        found = ", ".join(
            f"{row.sentence} ({row.change:+.2f})" for row in self.turning_points.itertuples()
        )
        verdict = (
            f"It changes at sentence {found}" if found else "No one sentence clearly changes it"
        )
        return (
            f"{model_name(self.manifest['model'])}, {counted(len(self.replies), 'continuation')} "
            f"at temperature {self.manifest['temperature']:g}. The rate of the outcome, with 95% "
            f"intervals. {verdict}, by Fisher's exact test, corrected over "
            f"{counted(len(self.table) - 1, 'sentence')}."
        )


@verb()
def resample(
    model: HookedModel | Endpoint | str,
    prompt: Any,
    response: str | None = None,
    *,
    outcome: str | Scorer | Judge,
    samples: int = 32,
    threshold: float = THRESHOLD,
    max_new_tokens: int | None = None,
    temperature: float = 1.0,
    top_p: float = 1.0,
    stop_early: bool = True,
    seed: int = 0,
    **options: Unpack[TranscriptOptions],
) -> Resampling:
    """Find the sentence at which a reply's outcome is settled, by continuing from each many times.

    Args:
        model: A model from `mk.load`, or its name; or an `mk.Endpoint` that continues a reply.
        outcome: What is counted in each whole reply, without its thinking: a scorer of `mk.grade`,
            such as "contains:Rome", or a judge with one criterion.
        samples: The most continuations from each sentence.
        threshold: A score above it counts as the outcome.
        max_new_tokens: The most in a continuation. By default, each reply may grow to one and a
            half times the original's length.
        temperature: Of the sampling. Use that at which the reply was written.
        top_p: Sample from this much of the probability.
        stop_early: Stop after a quarter of the samples where they all agree, as do those of both
            neighbours.
        seed: Of the sampling.

    Notes:
        `p` is Fisher's exact test, with Holm's correction over the sentences. No start stops early
        with fewer than 8 samples. Only whole samples are tested, so stopping never adds a finding.
        With one `max_new_tokens` for all, early starts are cut off before they reach an answer,
        which looks like a rise. A server that starts a new reply, and does not continue the one
        that is begun, is refused.

    Example:
        >>> reply = " It was far away. It was Rome. We liked it."
        >>> found = mk.resample(
        ...     model, "We saw a city.", reply, outcome="contains:Rome", samples=8, max_new_tokens=8
        ... )
        >>> found.turning_points["text"].tolist()
        ['It was Rome.']
    """
    decoding = Decoding(1 if max_new_tokens is None else max_new_tokens, temperature, top_p, seed)
    if samples < 2 or not temperature:
        raise MechkitError("A rate needs samples of 2 or more, at a temperature above 0.")
    rubric = Rubric.of(outcome, threshold, decoding.max_new_tokens)
    content, framing = read_prompt(prompt, dict(options))
    if isinstance(content, TokenIds):
        raise MechkitError("A scorer reads text, and this prompt is token ids. Decode them.")
    source: LocalContinuations | ServedContinuations
    if isinstance(model, Endpoint):
        source = ServedContinuations(model, content, response, framing, max_new_tokens)
    else:
        model = load(model)
        transcript = Transcript.of(model, content, framing, response, WRITTEN)
        source = LocalContinuations(model, transcript, max_new_tokens)
    starts = list(range(len(source.starts)))
    if len(starts) < 2 or len(starts) * samples > MOST_SAMPLES:
        raise MechkitError(
            f"The reply has {counted(len(starts) - 1, 'sentence')}. It takes one or more, and at "
            f"most {MOST_SAMPLES:,} samples in all."
        )

    def scored(texts: list[str]) -> np.ndarray:
        task = Task([{"prompt": source.content}] * len(texts))
        return rubric.values(rubric.grade_rows(task, texts))

    def draw(some: list[int], count: int, look: int) -> pd.DataFrame:
        rows = [start for start in some for _ in range(count)]
        own = replace(decoding, seed=int(np.random.SeedSequence([seed, look]).generate_state(1)[0]))
        drawn = pd.DataFrame(source.sample(rows, own), columns=["response", "finished"])
        return drawn.assign(sentence=rows, score=scored(list(drawn["response"])))

    scored(source.starts[-1:])  # a scorer that fails does so before any sampling
    first = min(samples, max(FIRST_LOOK, samples // 4)) if stop_early else samples
    replies = draw(starts, first, 0)
    if first < samples and (unclear := _unclear(replies, threshold)):
        replies = pd.concat([replies, draw(unclear, samples - first, 1)])
    replies = replies.sort_values("sentence", kind="stable", ignore_index=True)
    table = _tabulated(replies, source.starts, threshold, samples)
    short = np.add(source.lengths, source.allowed) < source.lengths[-1]
    if (cut := short & (table["finished"] < 1)).any():
        notice(
            f"Up to sentence {table['sentence'][cut].max()}, max_new_tokens cuts continuations off "
            "before the original reply's end. Their rate is that of an outcome within so many "
            "tokens."
        )
    return Resampling(
        table=table,
        manifest=new_manifest("resample", **source.describe(), outcome=rubric.describe()["grader"]),
        replies=replies[["sentence", "response", "finished", "score"]],
    )


def _unclear(replies: pd.DataFrame, threshold: float) -> list[int]:
    """The starts on either side of a sentence that may yet turn out to change the rate."""
    outcomes = np.sign(replies["score"] - threshold).replace(0, -1)
    seen = [set(some.fillna(0)) for _, some in outcomes.groupby(replies["sentence"])]
    settled = [before | after in ({1}, {-1}) for before, after in pairwise(seen)]
    return sorted({n + end for n, done in enumerate(settled) if not done for end in (0, 1)})


def _tabulated(
    replies: pd.DataFrame, starts: list[str], threshold: float, samples: int
) -> pd.DataFrame:
    by_start = replies.assign(hit=replies["score"] > threshold).groupby("sentence")
    hits, counts, drawn = (
        x.to_numpy() for x in (by_start["hit"].sum(), by_start["score"].count(), by_start.size())
    )
    if not counts.any():
        raise MechkitError("The scorer gave no reply a score. Try it on one with mk.grade.")
    rates = hits / np.where(counts, counts, np.nan)
    low, high = wilson(rates, np.maximum(counts, 1))
    # Only whole samples are tested, so stopping can withhold a finding and never add one.
    ps = [
        fisher_exact([[hits[n], counts[n] - hits[n]] for n in ends]).pvalue
        if all(drawn[n] == samples for n in ends)
        else 1.0
        for ends in pairwise(range(len(starts)))
    ]
    return pd.DataFrame(
        {
            "sentence": range(len(starts)),
            "text": ["", *(after[len(before) :].strip() for before, after in pairwise(starts))],
            **{"rate": rates, "low": low, "high": high, "change": np.diff(rates, prepend=np.nan)},
            "p": [np.nan, *holm(ps)],
            "samples": counts,
            "finished": by_start["finished"].mean().to_numpy(float),
        }
    )
