"""`mk.trace`: a graph of the neurons, heads and features behind one prompt's answer."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch

from mechkit.behavior.items import prepare
from mechkit.data import TokenIds
from mechkit.data.corpus import stream_texts
from mechkit.data.spelling import Speller
from mechkit.data.task import Task, corpus_of
from mechkit.explaining.links import edges_of, written_by
from mechkit.explaining.nodes import PromptRuns, TracedNode, Units, units_of
from mechkit.explaining.prompt_graph import PromptGraph
from mechkit.explaining.random_sets import judged, random_sets
from mechkit.explaining.transcript import read_prompt
from mechkit.hooks import HookedModel, load
from mechkit.hooks.request import Request, Top
from mechkit.hooks.sites import Layers, parse_layers
from mechkit.inspection import readers
from mechkit.inspection.promotion import promoted_by
from mechkit.inspection.top_examples import examples_of_each
from mechkit.messages import MechkitError, check_seed
from mechkit.metrics.built_in import METRICS
from mechkit.metrics.measurement import Measurement
from mechkit.options import TranscriptOptions
from mechkit.results import new_manifest
from mechkit.results.verbs import verb
from mechkit.runtime.memory import free_memory
from mechkit.sae.dictionary import Dictionary
from mechkit.sae.files import as_dictionary
from mechkit.sae.framing import as_trained

NAMING = ["site", "layer", "position", "unit"]
MOST_NODES = 500
PROMOTED, EXAMPLES = 6, 3


@verb()
def trace(
    model: HookedModel | str,
    prompt: Any,
    *,
    answer: str | None = None,
    wrong: str | None = None,
    size: int = 50,
    confirm: int = 500,
    edges: int = 150,
    steps: int = 3,
    at: Layers = "all",
    first: bool = False,
    nodes: Any = None,
    dictionaries: Sequence[Dictionary | str] = (),
    paraphrases: Sequence[Any] = (),
    corpus: Any = None,
    seed: int = 0,
    **options: Unpack[TranscriptOptions],
) -> PromptGraph:
    """Draw the neurons and heads behind one prompt's answer, and check each by ablating it.

    Args:
        prompt: As for `mk.explain`; or token ids, or a task of one row, which has its own answers.
        answer: What follows the prompt. By default, the likeliest token.
        wrong: With it, the metric is the logit difference, and else the answer's log-probability.
        size: The most nodes in the graph: those whose ablation costs most.
        confirm: How many nodes, the largest by their estimate, are ablated exactly.
        edges: How many edges are, beside each node's largest in and out. With 0 there are none.
        steps: Of the integrated gradients.
        at: Only nodes at these tokens: indices, or slices such as "-20:".
        first: Let the first token have nodes. Those mostly keep it a place for idle attention.
        nodes: Judge these in place of a search: a table of site, layer, position and unit.
        dictionaries: Sparse autoencoders, whose features are nodes too.
        paraphrases: Other prompts with the same answer. The graph is then judged on those alone.
        corpus: Texts, as for `mk.top_examples`, in which each node's top examples are found.
        seed: Of the random sets.

    Notes:
        An estimate and an effect can differ widely, above all in the first layers, where zero is
        far from anything that the model meets. To ablate an edge, its reader alone is computed
        without it, and then all that follows; its estimate is from the plain gradient.

        Restoring is measured in a run whose embeddings are zero. A random set has as many nodes
        from each layer, token and class of size. A class spans a factor of two, or four units, and
        a set may share nodes with the graph, which makes the test exact. On paraphrases, nodes are
        judged at the tokens that the prompts share and at the last.

    Example:
        >>> graph = mk.trace(model, "One, two, three,", size=5, confirm=20, edges=5, steps=1)
        >>> graph.answer, len(graph.table), bool((graph.table["effect"] > 0).all())
        (' four', 5, True)
    """
    if not 0 < size <= min(confirm, MOST_NODES) or edges < 0 or steps < 1:
        raise MechkitError(
            f"Give a size of 1 to {MOST_NODES} and no more than confirm, edges of 0 or more, and "
            "steps of 1 or more."
        )
    seed, (content, framing) = check_seed(seed), read_prompt(prompt, dict(options))
    same_framing = {
        name: value for name, value in options.items() if name not in ("sample", "epoch")
    }
    others = [read_prompt(one, same_framing)[0] for one in _listed(paraphrases)]
    coders = [as_dictionary(one) or as_dictionary(f"sae:{one}") for one in _listed(dictionaries)]
    model = load(model)
    for coder in filter(None, coders):
        coder.first_use(model)
        framing = as_trained(framing, model.tokenizer, [content], dictionary=coder)
    texts = (
        corpus is not None and stream_texts(*corpus_of(corpus, None, {}, model.tokenizer)[:2])[0]
    )
    task = Task([{"prompt": one} for one in (content, *others)], **framing)
    answers = _answers(model, prompt, task, answer, wrong)
    items = prepare(model, task, answers=[answers] * len(task.table))
    items.join.run(model)
    metric = METRICS["logit_diff" if answers[1] else "log_probability"]
    runs, *judges = (
        PromptRuns(model, Measurement(e, (metric,)), _positions(len(e.prompt.stem), at, first))
        for e in items.examples([metric])
    )
    if any(other.prompt.stem == runs.prompt.stem for other in judges):
        raise MechkitError(
            "A paraphrase is the prompt itself, which chose the nodes. Leave it out."
        )
    kinds = units_of(model, list(filter(None, coders)))
    _check_memory(runs, kinds)

    given = None if nodes is None else _given(runs, kinds, nodes)
    estimates = _screened(runs, kinds, steps, confirm, given)
    lost = runs.baseline - runs.measure([runs.ablating([node]) for node in estimates])
    effects = dict(zip(estimates, lost, strict=True))
    ranked = sorted(effects, key=effects.__getitem__, reverse=True)
    kept = ranked if given else [node for node in ranked[:size] if effects[node] > 0]
    if not kept:
        raise MechkitError("No node that was checked helps the answer. Raise confirm, or widen at.")

    token = Units("token", "resid_pre", 0)
    output = TracedNode(Units("output", "resid_post", model.n_layers - 1), len(runs.every) - 1)
    drawn = [*kept, *(TracedNode(token, position) for position in runs.positions), output]
    written, spell = written_by(runs, drawn[:-1]), Speller(model.tokenizer)
    tokens, names = spell(runs.prompt.stem), np.array(list(map(_name, drawn)))
    links = (
        edges_of(runs, drawn, written, edges)
        if edges
        else pd.DataFrame(columns=["source", "target", "estimate", "effect"])
    )
    checked = pd.DataFrame(
        [
            (
                n.units.name,
                n.units.layer,
                n.position,
                n.unit,
                estimates[n],
                effects[n],
                runs.size(n),
                tokens[n.position],
                _name(n),
            )
            for n in ranked
        ],
        columns=[*NAMING, "estimate", "effect", "activation", "token", "node"],
    )
    promoted = promoted_by(model, torch.stack(written[: len(kept)]), PROMOTED, spell)
    said = ["".join(spell(one)) for one in runs.prompt.answers]
    return PromptGraph(
        table=checked[: len(kept)],
        manifest=new_manifest(
            "trace",
            model=model.describe(),
            metric=metric.name,
            ablation="zero",
            framing=items.prompter.describe(),
            sites=list(dict.fromkeys(units.name for units in kinds)),
            dictionaries=[coder.describe() for coder in filter(None, coders)],
        ),
        checked=checked,
        edges=links.assign(
            **{end: names[links[end].to_numpy(int)] for end in ("source", "target")}
        ),
        sets=judged(runs, judges or [runs], [kept, *random_sets(runs, kept, seed)]),
        paraphrases=len(judges),
        searched=given is None,
        tokens=tokens,
        ids=[*runs.prompt.stem, runs.measurement.example.tokens[0]],
        positions=list(runs.positions),
        answer=said[0],
        wrong=said[1] if answers[1] else None,
        value=runs.baseline,
        probability=_probability(runs),
        noise_floor=_noise_floor(runs, kept),
        promoted=pd.DataFrame(
            [(names[index], *rest) for index, *rest in promoted],
            columns=["node", "way", "rank", "token"],
        ),
        examples=_examples(model, kept, texts) if texts else pd.DataFrame(),
    )


def _listed(given: Any) -> list[Any]:
    return [given] if isinstance(given, str | Dictionary) else list(given)


def _answers(
    model: HookedModel, source: Any, task: Task, answer: str | None, wrong: str | None
) -> tuple[list[Any], list[Any]]:
    wrongs = [] if wrong is None else [wrong]
    if answer is not None:
        return [answer], wrongs
    if isinstance(source, Task) and source.has_answers:
        right, own = source.answers()[0]
        return list(right), wrongs or list(own)
    tokens = prepare(model, task, answer=None).prompts[0].tokens
    ((top,),) = model.run([Request(tokens, reads=(Top((len(tokens) - 1,)),))])
    return [TokenIds([int(top[0, 1, 0])])], wrongs


def _positions(length: int, at: Layers, first: bool) -> list[int]:
    chosen = [position for position in parse_layers(at, length, "position") if position or first]
    if not chosen:
        raise MechkitError(
            "Only the first token is left, which has no nodes. Give bos=True, or first=True."
        )
    return chosen


def _check_memory(runs: PromptRuns, kinds: Sequence[Units]) -> None:
    width = sum(max(units.count, runs.model.width) for units in kinds)
    if (need := 4 * 5 * width * len(runs.every)) > (free := free_memory()):
        raise MechkitError(
            f"The nodes of {len(runs.every):,} tokens need about {need / 2**30:,.1f} GiB of "
            f"memory, and {free / 2**30:,.1f} are free. Shorten the prompt; mk.explain says what "
            "it needs."
        )


def _screened(
    runs: PromptRuns, kinds: Sequence[Units], steps: int, count: int, given: list[TracedNode] | None
) -> dict[TracedNode, float]:
    """The estimates of the `given` nodes, or else of the `count` largest."""
    kinds = list(dict.fromkeys(node.units for node in given)) if given else kinds
    by_units = dict(zip(kinds, runs.estimates(kinds, steps), strict=True))
    nodes = given or [
        TracedNode(units, *divmod(index, units.count))
        for units, values in by_units.items()
        for index in values.abs()
        .flatten()
        .topk(min(count, int(values.count_nonzero())))
        .indices.tolist()
    ]
    arrays = {units: values.numpy() for units, values in by_units.items()}
    found = {node: float(arrays[node.units][node.position, node.unit]) for node in nodes}
    return found if given else dict(sorted(found.items(), key=lambda item: -abs(item[1]))[:count])


def _given(runs: PromptRuns, kinds: Sequence[Units], nodes: Any) -> list[TracedNode]:
    table = Task(getattr(nodes, "table", nodes)).table.rename(columns=str.lower)
    if not set(NAMING) <= set(table) or len(table) > MOST_NODES:
        raise MechkitError(
            f"nodes is a table of {', '.join(NAMING)}, with up to {MOST_NODES} rows."
        )
    known, found = {(units.name, units.layer): units for units in kinds}, []
    for site, *numbers in table[NAMING].itertuples(index=False):
        layer, position, unit = (
            int(n) if str(n).removeprefix("-").isdecimal() else 2**31 for n in numbers
        )
        units, position = (
            known.get((str(site).lower(), layer)),
            position + len(runs.every) * (position < 0),
        )
        if units is None or position not in runs.positions or not 0 <= unit < units.count:
            raise MechkitError(
                f"There is no {site} {numbers[2]} in layer {numbers[0]} at token {numbers[1]}. A "
                "site is neuron, head or feature, and the first token needs first=True."
            )
        found.append(TracedNode(units, position, unit))
    return list(dict.fromkeys(found))


def _name(node: TracedNode) -> str:
    units = node.units
    if units.name in ("token", "output"):
        return f"token@{node.position}" if units.name == "token" else units.name
    return f"{units.name[0]}{units.layer}.{node.unit}@{node.position}"


def _probability(runs: PromptRuns) -> float:
    measurement = replace(runs.measurement, metrics=(METRICS["probability"],))
    return PromptRuns(runs.model, measurement, ()).baseline


def _noise_floor(runs: PromptRuns, nodes: Sequence[TracedNode]) -> float:
    """Half precision drifts with the shape of a batch. Nodes set to their own values show it."""
    if runs.model.dtype.itemsize >= 4:
        return 0.0
    return float(abs(runs.measure([runs.restoring([n]) for n in nodes[:16]]) - runs.baseline).max())


def _examples(model: HookedModel, nodes: Sequence[TracedNode], texts: Any) -> pd.DataFrame:
    some, columns = [], list[tuple[Units, int]]()
    for units, own in groupby(
        sorted(nodes, key=lambda n: (n.units.order, n.units.name)), lambda n: n.units
    ):
        site = getattr(units, "dictionary", units.site)
        some.append(readers.of_units(model, site, units.layer, [node.unit for node in own]))
        columns += [(units, unit) for unit in some[-1].units]
    owners = [(_name(node), columns.index((node.units, node.unit))) for node in nodes]
    found = examples_of_each(model, some, texts, EXAMPLES)
    return pd.DataFrame(owners, columns=["node", "unit"]).merge(found).drop(columns="unit")
