"""`mk.score`: from items to their scores."""

from collections.abc import Sequence
from numbers import Integral
from typing import Unpack

from mechkit.behavior.evaluation import evaluate
from mechkit.behavior.items import check_columns, prepare_for
from mechkit.behavior.log_probs import RULES, measure
from mechkit.behavior.result import COLUMNS, Scores
from mechkit.data.ids import token_id
from mechkit.data.task import Task, TaskLike
from mechkit.hooks import Edits, HookedModel, as_edits, load
from mechkit.messages import check_seed, choose
from mechkit.metrics.built_in import MetricLike, TokenLogit, parse_metrics
from mechkit.options import ItemOptions
from mechkit.results import new_manifest
from mechkit.results.verbs import verb


@verb("Behavior")
def score(
    model: HookedModel | str,
    items: TaskLike,
    *,
    rule: str = "mean",
    metric: MetricLike | Sequence[MetricLike] = (),
    logits: str | int | Sequence[str | int] = (),
    edits: Edits = (),
    seed: int = 0,
    **options: Unpack[ItemOptions],
) -> Scores:
    """Measure how much the model prefers each item's right answer to its wrong one.

    Args:
        text: A column, a template or a column of chat messages; or "", for two whole sentences.
            By default `prompt`, `text` or `clean`.
        wrong: The column of wrong answers. With several, the margin is over the best.
        metric: One or several of logit_diff, probability, log_probability, token_sets, kl and
            loss; or a function of the next token's log-probabilities and the row. Each is a
            further column.
        logits: Tokens, as ids or text, whose logits after the prompt are further columns. These,
            kl, loss and a function need no answers.
        seed: Of a built-in task, and of the resampling behind the intervals.

    Notes:
        `table` has `margin` (also as `margin_mean` and `margin_sum`), `correct`, `top1` and `mass`.
        A column of yours with such a name is kept as `margin_given`. `metrics` has each mean with
        its interval, and weighs each text alike. With `text=""`, each sentence follows a BOS, or an
        EOS if there is none; BLiMP's own rule is "sum".

        A matched pair is a group. Where a group holds several, number them in a column `pair`. If
        some group lacks a side, D and M compare the sides' means. If every row chooses between the
        same two answers, those are the sides, with or without a column. By default the sides are in
        the verbalizer's order, or else sorted. A further outcome is reported in `choice`.

    Example:
        >>> items = [{"prompt": "One, two, three,", "answer": " four", "wrong": " nine"}]
        >>> (mk.score(model, items).table["margin"] > 0).tolist()
        [True]
    """
    choose(rule, RULES, "rule")
    check_seed(seed)
    task, metrics = Task.of(items, options), parse_metrics(metric, rule=rule, taken=COLUMNS)
    tokens = [logits] if isinstance(logits, str | Integral | int) else list(logits)
    if metrics or not tokens:
        check_columns(task, metrics.values())
    model = load(model)
    task = task.drawn(model.tokenizer, seed)
    metrics |= {found.name: found for found in (_token_logit(model, token) for token in tokens)}
    edits = as_edits(edits, len(task.table), answers=task.has_answers)
    prepared = prepare_for(model, task, metrics.values(), edits=edits)
    manifest = new_manifest(
        "score",
        model=model.describe(),
        **prepared.settings,
        **({"metrics": list(metrics)} if metrics else {}),
        edits=[edit.describe() for edit in edits],
    )
    values = evaluate(model, prepared, metrics.values(), [edits])
    measured = measure(model, prepared, [edits])[0] if prepared.wrongs else None
    columns = {name: by_set[0] for name, by_set in values.items()}
    return Scores.of(prepared, measured, manifest, rule, seed, columns)


def _token_logit(model: HookedModel, token: str | int) -> TokenLogit:
    name = f"logit {token!r}" if isinstance(token, str) else f"logit {token}"
    return TokenLogit(name, token_id(model.tokenizer, token))
