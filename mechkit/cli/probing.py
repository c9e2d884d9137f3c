"""The commands that capture activations, fit probes on them, and use those."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mechkit as mk
from mechkit.cli.commands import command
from mechkit.cli.values import Loader, read_table
from mechkit.messages import MechkitError, announce
from mechkit.options import Framing

JOB = "Probes and monitors"
PROMPTING = ("text", "response", "ids", *Framing.__annotations__)


@command(JOB, "mechkit.cache.capture:capture")
def capture(model: Loader, table: Any, *, out: Path, **options: Any) -> "mk.Activations":
    """Save the activations of a table's prompts.

    Args:
        table: A CSV, TSV, JSON, JSON Lines, Parquet or xlsx file; ioi; or repeated.
        out: The cache, FILE.h5. An unfinished one is resumed.
    """
    return mk.capture(model, table, out=out, **options)


@command(JOB, "mechkit.probes.probe:probe", Framing)
def probe(
    source: str,
    *,
    model: Loader,
    text: Sequence[str] | None = None,
    response: str | None = None,
    ids: str = "",
    **options: Any,
) -> "mk.Sweep":
    """Find where a label can be read from the activations, and test it.

    Args:
        source: A table of prompts, or a cache FILE.h5.
        response: The column that holds each row's reply.
    """
    prompting = take_prompting(options, text=text, response=response, ids=ids)
    if options.get("pool") and not is_cache(source, prompting):
        options.setdefault("at", "response" if response else "all")
    columns = [options.get("holdout"), *options.get("baselines", ())]
    acts = _activations(source, model, prompting, options, columns)
    return mk.probe(acts, device=_device(model), **options)


@command(JOB, "mechkit.probes.transfer:transfer", Framing)
def transfer(
    sources: list[Path],
    *,
    model: Loader,
    text: Sequence[str] | None = None,
    ids: str = "",
    **options: Any,
) -> "mk.Transfer":
    """Fit a probe in one condition, data set, layer, position or model, and score it in others.

    Args:
        sources: Tables or caches; or one, with --across.
    """
    from mechkit.probes.domains import AXES, check_across

    check_across(len(sources), across := options.get("across"))
    if len(set(sources)) < len(sources):
        raise MechkitError("A source is given twice. Give each once.")
    prompting, columns = (
        take_prompting(options, text=text, ids=ids),
        [None if across in AXES else across],
    )
    distinct = len({source.stem for source in sources}) == len(sources)
    acts = {
        path.stem if distinct else str(path): _activations(path, model, prompting, options, columns)
        for path in sources
    }
    return mk.transfer(acts, device=_device(model), **options)


@command(JOB, "mechkit.probes.fitted:predict")
def predict(
    sweep: Any, source: str, *, model: Loader, ids: str = "", **options: Any
) -> "mk.Readings":
    """Score new text with a saved probe.

    Args:
        source: A table of new prompts, or a cache FILE.h5.
    """
    if is_cache(source, prompting := take_prompting(options, ids=ids)):
        return sweep.predict(mk.open(source), **options)
    prompting.pop("ids", None)
    return sweep.predict(read_table(source, ids), model=model, **prompting, **options)


@command(JOB, "mechkit.monitors.result:apply")
def watch(monitor: Any, texts: Any, *, model: Loader, **options: Any) -> "mk.Alarms":
    """Flag texts with a saved monitor. With --out, its page shows them as coloured tokens.

    Args:
        texts: A table, or a text on each line.
    """
    return monitor.apply(model, texts, **options)


def take_prompting(options: dict[str, Any], **more: Any) -> dict[str, Any]:
    """Take out of `options` those that turn a table into prompts, and add any of `more`."""
    taken = {name: options.pop(name) for name in PROMPTING if name in options}
    return taken | {name: value for name, value in more.items() if value}


def is_cache(source: str | Path, prompting: dict[str, Any]) -> bool:
    """Whether `source` is a cache, for which flags that shape prompts come too late."""
    cache = Path(source).suffix.lower() in (".h5", ".hdf5")
    if cache and prompting:
        raise MechkitError(f"The prompts in {source} are fixed. Drop --text and its framing.")
    return cache


def _device(model: Loader) -> str | None:
    """Probes follow the model to a named device, unless only a model can use that one."""
    device = model.keywords.get("device")
    return None if device in ("auto", "mps") else device


def _activations(
    source: str | Path,
    model: Loader,
    prompting: dict[str, Any],
    options: dict[str, Any],
    columns: list[str | None],
) -> "mk.Activations":
    """Open a cache; or capture a table, once it is clear that it can be probed."""
    from mechkit.cache.file import open_cache

    if is_cache(source, prompting):
        acts = open_cache(source)
        if model.keywords.get("model") not in (None, name := acts.model.get("name")):
            announce(f"{source} holds activations of {name}, so --model is not used for it.")
        return acts
    prompting = dict(prompting)
    task = mk.Task(read_table(source, prompting.pop("ids", "")))
    _check(task, prompting.get("text"), options, columns)
    shared = {
        k: options[k] for k in ("site", "layers", "at", "workers", "scheduler") if k in options
    }
    return mk.capture(model, task, **shared, **prompting)


def _check(task: "mk.Task", text: Any, options: dict[str, Any], columns: list[str | None]) -> None:
    from mechkit import data
    from mechkit.probes.design import default_label
    from mechkit.probes.learner import Learner

    settings = {
        k: options[k] for k in ("pool", "features", "penalties", "permutations") if k in options
    }
    Learner.of(options.get("kind", "ridge"), **settings)
    rows, _ = data.stack_texts(task.table, text or task.text)
    label, at = options.get("label") or default_label([rows]), options.get("at", "last")
    if all(map(data.is_ragged, data.parse_positions(at))) and not options.get("pool"):
        first = rows[data.find_column(rows, label)].iloc[0]
        if not str(first).lstrip().startswith("["):  # a label for each token
            raise MechkitError(
                f'A probe needs one vector a row, unlike "{at}". Try last, or give --pool.'
            )
    kept = rows[data.select_rows(rows, options.get("where", ()))]
    for column in filter(None, [label, options.get("group"), options.get("within"), *columns]):
        data.labels(kept, column)
