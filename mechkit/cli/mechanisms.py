"""The commands about a model's parts, where a shell must say more than one verb takes."""

import inspect
from pathlib import Path
from typing import Any

import mechkit as mk
from mechkit.cli.commands import command
from mechkit.cli.output import Output
from mechkit.cli.values import Loader
from mechkit.messages import MechkitError

JOB = "Patching and circuits"


@command(JOB, "mechkit.patching.patch:patch")
def patch(model: Loader, pairs: Any, *, corruption: str = "pair", **options: Any) -> "mk.Result":
    """Map which activations carry the difference between clean and corrupted prompts.

    Args:
        corruption: pair, resample, mean, zero or noise. Give A,B to see how their maps agree.
    """
    if "," not in corruption:
        return mk.patch(model, pairs, corruption=corruption, **options)
    options = {"metric": "logit_diff", "control": 3, **options}
    return mk.patching.agreement(model, pairs, corruption=corruption, **options)


@command(JOB, "mechkit.circuits.patch_edges:patch_edges")
def patch_edges(
    model: Loader, pairs: Any, *, output: Output, graph: Path | None = None, **options: Any
) -> None:
    """Score the edges between heads and MLPs, by patching each.

    Args:
        graph: Also write EAP-IG's and MIB's JSON here.
    """
    output.deliver(found := mk.patch_edges(model, pairs, **options))
    if graph:
        found.write_graph(graph)


@command(JOB, "mechkit.circuits.circuit:circuit")
def circuit(
    model: Loader, pairs: Any, *, output: Output, graph: Path | None = None, **options: Any
) -> None:
    """Find a circuit on half of the pairs, and judge it on the rest.

    Args:
        graph: Also write EAP-IG's and MIB's JSON here.
    """
    output.deliver(found := mk.circuit(model, pairs, **options))
    if graph:
        found.write_graph(graph)


@command("Looking inside", "mechkit.inspection.attention:attention")
def attention(
    model: Loader, prompts: Any, *, head: str | None = None, **options: Any
) -> "mk.Attention":
    """See where each head attends, and score it as a previous-token or an induction head.

    Args:
        prompts: A table, a prompt on each line, ioi, or repeated.
        head: The head that figures show, as 5.1.
    """
    opened = head.split(".") if head else []
    if head and (len(opened) != 2 or not all(map(str.isdecimal, opened))):
        raise MechkitError(f'Cannot read "{head}" as a head. Write its layer and number, as 5.1.')
    found = mk.attention(model, prompts, **options)
    return found.head(*map(int, opened)) if opened else found


@command("Looking inside", "mechkit.sae.files:load_sae", "mechkit.sae.dictionary:check")
def check_sae(source: str, *, model: Loader, **options: Any) -> "mk.DictionaryFit":
    """Say how well a sparse autoencoder fits a model. Elsewhere, use it as --site sae:SOURCE.

    Args:
        source: A dictionary's folder, or owner/repository/folder.
    """
    placing = [name for name in inspect.signature(mk.load_sae).parameters if name in options]
    dictionary = mk.load_sae(source, **{name: options.pop(name) for name in placing})
    return dictionary.check(model, **options)


@command("Looking inside", "mechkit.diffing.diff:diff")
def diff(model: Loader, changed: str, texts: Any, **options: Any) -> "mk.ModelDiff":
    """Find what a fine-tune of --model changed: on which tokens, where, and along which direction.

    Args:
        changed: The changed model's name or folder, or that of a PEFT adapter.
        texts: A table, or a .txt file with a text on each line.
    """
    return mk.diff(model, changed, texts, **options)
