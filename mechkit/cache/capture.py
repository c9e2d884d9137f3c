"""`mk.capture`: from a table of prompts to its activations."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any, Unpack

import pandas as pd
from scipy.sparse import issparse

from mechkit.behavior.answers import JoinCheck
from mechkit.behavior.generate import response_text
from mechkit.cache.activations import Activations
from mechkit.cache.fingerprint import fingerprint
from mechkit.cache.layout import FEATURE, Layout
from mechkit.cache.plan import Prompts, bytes_before, row_ranges
from mechkit.cache.precision import SPARSE, unpack
from mechkit.cache.ragged import Ragged
from mechkit.cache.recheck import agree, sample_rows
from mechkit.cache.shards import Captured, CaptureJob, Survey, survey
from mechkit.cache.stores import FileStore, Store, claim, new_store
from mechkit.data import (
    GENERATED,
    Prompter,
    as_text,
    cell_answers,
    has_column,
    is_mean,
    labels,
    parse_positions,
    stack_texts,
)
from mechkit.data.answers import find_columns
from mechkit.data.positions import describe_position
from mechkit.data.tables import with_columns
from mechkit.data.task import Task, TaskLike
from mechkit.hooks import Edit, Edits, HookedModel, as_edits, edit_positions, load
from mechkit.hooks.sites import Layers
from mechkit.hooks.workers import model_pool
from mechkit.messages import MechkitError, announce, collecting_notices
from mechkit.options import Framing
from mechkit.results import new_manifest
from mechkit.results.models import differences
from mechkit.results.text import plain
from mechkit.results.verbs import verb
from mechkit.runtime.pool import Pool, ThisProcess
from mechkit.runtime.progress import progress
from mechkit.sae.dictionary import Dictionary
from mechkit.sae.files import as_dictionary
from mechkit.sae.framing import as_trained, dictionaries_of
from mechkit.sae.training import Conversion

RESPONSE_COLUMN = "generated"


@verb("Probes and monitors")
def capture(
    model: Any,
    table: TaskLike,
    *,
    text: str | Sequence[str] | None = None,
    site: str | Sequence[str] | Dictionary = "resid_post",
    layers: Layers = "all",
    at: str | int | Sequence[str | int] = "last",
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    edits: Edits = (),
    answers: str | Sequence[str] | None = None,
    max_new_tokens: int = 32,
    response: str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    **framing: Unpack[Framing],
) -> Activations:
    """Run each row's prompt, and keep its activations at every site, layer and position named.

    Args:
        model: A model from `mk.load`, or its name.
        table: A `Task`, a table, or a list of texts; "ioi"; or "repeated".
        text: A column, or a template over columns. Given several, a row yields one prompt each.
            By default `prompt`, `text` or `clean`.
        site: One or several of `model.sites`; or a dictionary, whose features are stored sparse.
        layers: A layer, a list, a slice such as "0::3", or "all".
        at: One or several positions: an index, or a name such as "last", "mean" or "all".
        out: An `.h5` file; with none, the activations stay in memory. The same request resumes an
            unfinished file and returns a finished one at once.
        overwrite: Replace what `out` holds, which stays whole until the new capture is finished.
        edits: In force while the activations are read, and while a response is generated.
        answers: The columns whose first difference is the position `decision`. By default
            `answer` and `wrong`.
        max_new_tokens: The most that is generated, greedily, for a position in the response.
        response: The column that holds each row's response, so that none is generated.

    Notes:
        Several texts add the columns `which` and `source_row`. A response includes its stop token;
        its text goes in the column `generated`, and its ids in `responses`. One capture cannot hold
        both `decision` and a response. The `mean` of a one-token prompt is that token, so give such
        prompts `bos=True`.

        Rows are captured in shards of at most 512 rows, 65,536 tokens and 32 MiB, each written
        while the next is computed. Responses are all generated first, since their lengths fix the
        file's size, and are generated again if that is interrupted. Too little disk, or in memory
        over 80% of what is free, is refused at the start. A NaN stops the capture, with its row and
        layer.

        Two requests are the same if they agree in weights, config, tokenizer, dtype, token ids,
        sites, layers, positions, edits, `max_new_tokens` and every cell of the table. The device
        may differ. A finished file is returned once two rows that are run again agree with it.
        `overwrite` fills `FILE.h5.partial` first, and needs room for both. A second writer is
        refused, by the lock `.FILE.h5.lock`.

    Example:
        >>> acts = mk.capture(model, ["The cat sat", "A dog ran"], layers=[0, 4])
        >>> acts.get(layer=4).shape
        (2, 768)
    """
    positions, dictionary = parse_positions(at), as_dictionary(site)
    place: Any = (
        (site, layers) if dictionary is None else (dictionary.site, dictionary.own_layer(layers))
    )
    task = Task.of(table, framing)
    if task.needs_tokenizer:
        model = load(model)
    task = task.drawn(getattr(model, "tokenizer", None))
    text = text or task.text
    rows, contents = stack_texts(with_groups(task), text)
    edits = as_edits(edits, len(rows))
    if response is not None and not GENERATED & set(positions):
        raise MechkitError('No position lies in the response. Give one, such as at="response".')
    generates = bool(GENERATED & set(positions)) and response is None
    new_tokens = max_new_tokens if generates else 0
    if generates and has_column(rows, RESPONSE_COLUMN):
        raise MechkitError(
            f'Responses go in a column "{RESPONSE_COLUMN}". Rename the table\'s own.'
        )
    if generates and max_new_tokens < 1:
        raise MechkitError("A position in the response needs max_new_tokens of 1 or more.")

    with (
        collecting_notices() as notices,
        claim(out, overwrite) as destination,
        model_pool(model, workers=workers, scheduler=scheduler) as pool,
    ):
        # A model that is here speaks for itself: its chat template may have been changed.
        here = ThisProcess(model) if isinstance(model, HookedModel) else pool
        (found,) = here.map(survey, [(place[0], place[1], edits)])
        needed = [*positions, *edit_positions(edits)]
        decides = any(name.startswith("decision") for name in needed)
        if (generates or response) and decides:
            raise MechkitError('"decision" follows given answers, not a response. Capture twice.')
        framed = as_trained(
            task.framing, found.tokenizer, contents, dictionary=dictionary, edits=edits
        )
        prompter = Prompter(found.tokenizer, **framed)
        columns: list[str] = []
        for names in [answers] if answers else [task.answer, task.wrong]:
            columns += find_columns(rows, names) if decides and names else []
        by_column = (cell_answers(rows, column) for column in ([response] if response else columns))
        given = [[*chain(*answers)] for answers in zip(*by_column, strict=True)]
        prompts = Prompts.encode(prompter, rows, contents, needed, given)
        replies = Ragged.of(tokens.answers[0] for tokens in prompts.rest) if response else None
        longest = prompts.check_fit(found.context, new_tokens, replies)
        job = _job(found, positions, edits, longest)
        for used in filter(None, [dictionary, *dictionaries_of(edits)]):
            # A worker tries its own copy, so what it finds is brought back.
            used.settle(*here.map(partial(_first_use, used), [list(islice(prompts.tokens, 4))]))
        if dictionary is not None:
            cells = {
                (FEATURE, dictionary.layer, at): (dictionary.n_features, SPARSE) for at in positions
            }
            job = replace(job, cells=cells, dictionary=dictionary)
        if columns:
            list(
                here.map(
                    lambda loaded, join: join.run(loaded), [JoinCheck.of(prompter, contents, given)]
                )
            )
        stamp = fingerprint(job, prompts, rows, new_tokens=new_tokens)
        changes = partial(_changes, stamp, here, job, prompts)

        store: Store | None = destination.resume(changes) if destination else None
        if store is None:
            manifest = new_manifest(
                "capture",
                model=found.model,
                table=rows.attrs.get("source"),
                text=text,
                framing=prompter.describe(),
                **_what_is_read(job),
                answers=list(columns),
                max_new_tokens=new_tokens,
                edits=[edit.describe() for edit in edits],
                fingerprint=stamp,
                notices=[*task.notices, *notices],
                **({"response": response} if response else {}),
            )
            layout = Layout(
                rows=rows,
                texts=[as_text(content) for content in contents],
                tokens=prompts.tokens,
                responses=replies,
                offsets=prompts.offsets(positions, replies),
                cells=job.cells,
                manifest=plain(manifest),
            )
            if generates:
                responses = _generate(pool, job, prompts, new_tokens)
                (stops,) = here.map(lambda loaded, _: loaded.stop_tokens, [None])
                layout = _with_responses(layout, responses, found.tokenizer, stops)
            store = new_store(layout, destination)
        _fill(store, pool, job, prompts)
        return store.finish()


def with_groups(task: Task) -> pd.DataFrame:
    """The table, with a column `group` where the task's groups are not those that it implies."""
    named = task.given("group", "corrupt")
    if all(column in (None, name) for name, column in named.items()):
        return task.table
    groups = pd.Series(task.groups())
    names = pd.Series(labels(task.table, task.group)) if task.group else groups
    return with_columns(task.table, {"group": names.groupby(groups).transform("first").to_numpy()})


def _first_use(
    dictionary: Dictionary, model: HookedModel, prompts: list[tuple[int, ...]]
) -> Conversion:
    return dictionary.first_use(model, prompts)


def _job(found: Survey, positions: list[str], edits: Sequence[Edit], longest: int) -> CaptureJob:
    widths = dict(found.widths)
    if "pattern" in widths:
        widths["pattern"] = max(widths["pattern"], found.heads * longest)
    cells = {
        # An average of half-precision numbers is not one itself.
        (site, layer, at): (widths[site], "float32" if is_mean(at) else found.dtypes[site])
        for site, layers in found.layers.items()
        for layer in layers
        for at in positions
    }
    return CaptureJob(found.model, edits, found.layers, positions, cells, longest)


def _changes(
    stamp: dict[str, str], pool: Pool, job: CaptureJob, prompts: Prompts, store: FileStore
) -> list[str]:
    """What the capture in `store` differs in. If no record shows a change, some rows are rerun."""
    model, stored = (store.layout.manifest[key] for key in ("model", "fingerprint"))
    changed = differences(model, job.model) + [p for p in stamp if stored.get(p) != stamp[p]]
    if changed:
        return changed
    rows = [range(row, row + 1) for row in sample_rows(prompts.tokens.lengths, store.done)]
    pairs = [
        (store.read(captured.rows, cell), array.toarray() if issparse(array) else unpack(array))
        for captured in pool.map(job.read, [prompts.shard(r, store.layout.responses) for r in rows])
        for cell, array in captured.arrays.items()
    ]
    return (
        [] if agree(pairs, model, job.model) else ["activations (the model no longer gives them)"]
    )


def _what_is_read(job: CaptureJob) -> dict[str, Any]:
    return {
        "sites": {
            site: {"layers": layers, "after_final_norm": site == "final_norm"}
            for site, layers in job.layers.items()
        },
        "positions": {at: describe_position(at) for at in job.positions},
        "normalization": None,
    } | ({"dictionary": job.dictionary.describe()} if job.dictionary else {})


def _generate(pool: Pool, job: CaptureJob, prompts: Prompts, new_tokens: int) -> Ragged:
    """All responses come first, since their lengths fix the size of the file."""
    shards = map(prompts.shard, row_ranges(prompts.tokens))

    def responses() -> Iterator[tuple[int, ...]]:
        for some in pool.map(partial(job.respond, max_new_tokens=new_tokens), shards):
            yield from some
            advance(len(some))

    with progress("Responding", len(prompts.tokens)) as advance:
        return Ragged.of(responses())


def _with_responses(layout: Layout, responses: Ragged, tokenizer: Any, stops: set[int]) -> Layout:
    both = zip(layout.tokens, responses, strict=True)
    texts = [response_text(tokenizer, prompt, response, stops) for prompt, response in both]
    ragged = {"response": responses.offsets} if "response" in layout.manifest["positions"] else {}
    return replace(
        layout,
        rows=layout.rows.assign(**{RESPONSE_COLUMN: texts}),
        responses=responses,
        offsets={**layout.offsets, **ragged},
    )


def _fill(store: Store, pool: Pool, job: CaptureJob, prompts: Prompts) -> None:
    """Capture the shards that the store lacks. Each is written while the next is computed."""
    layout = store.layout
    ranges = row_ranges(prompts.tokens, bytes_before(layout))
    todo = [rows for rows in ranges if not store.done[rows.start : rows.stop].all()]
    left = sum(map(len, todo))
    if 0 < left < len(layout.rows):
        announce(f"Resuming: {left:,} of {len(layout.rows):,} rows are left.")
    shards = (prompts.shard(rows, layout.responses) for rows in todo)
    local = isinstance(pool, ThisProcess)
    writing: Future[None] | None = None
    with progress("Capturing", left) as advance, ThreadPoolExecutor(1) as writer:
        task = partial(job.read, advance=advance if local else None)
        for rows, captured in zip(todo, pool.map(task, shards), strict=True):
            _verify(captured, rows, layout)
            if writing:
                writing.result()
            writing = writer.submit(store.write, rows, captured.arrays)
            if not local:
                advance(len(rows))
        if writing:
            writing.result()


def _verify(captured: Captured, rows: range, layout: Layout) -> None:
    """A shard of the wrong size would be written over its neighbours."""
    spans = {cell: layout.span(cell, rows) for cell in layout.cells}
    expected = {
        cell: ((span.stop - span.start, layout.cells[cell][0]), layout.dtype(cell))
        for cell, span in spans.items()
    }
    got = {cell: (array.shape, array.dtype) for cell, array in captured.arrays.items()}
    if captured.rows != rows or got != expected:
        raise MechkitError(
            f"Rows {rows.start + 1} to {rows.stop} came back in another shape than was asked for. "
            "Check that every worker runs this version of mechkit."
        )
