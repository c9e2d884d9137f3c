"""The graph JSON of EAP-IG and MIB, and other files that list edges.

That format gives every head a k and a v of its own. So where heads share them, a shared reader is
written once for each of its heads, with an equal part of its score.
"""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from mechkit.circuits.graph import Graph
from mechkit.data import cell_texts, has_column, read_table
from mechkit.messages import MechkitError
from mechkit.results import Result, replace_file

Edges: TypeAlias = Iterable[str] | str | Path | pd.DataFrame | Result


def read_graph(file: str | Path) -> pd.DataFrame:
    """The edges of an EAP-IG or MIB graph file, with the columns edge, score and in_graph.

    Args:
        file: The graph's JSON file. Its `cfg` becomes the table's `attrs`.

    Example:
        >>> import json, pathlib
        >>> graph = {"cfg": {}, "edges": {"m0->logits": {"score": 0.5, "in_graph": True}}}
        >>> _ = pathlib.Path("graph.json").write_text(json.dumps(graph))
        >>> mk.read_graph("graph.json").to_dict("records")
        [{'edge': 'm0->logits', 'score': 0.5, 'in_graph': True}]
    """
    try:
        content = json.loads(Path(file).expanduser().read_bytes())
        rows = [(n, e.get("score"), e["in_graph"]) for n, e in content["edges"].items()]
        table = pd.DataFrame(rows, columns=["edge", "score", "in_graph"]).astype({"score": float})
        table.attrs = dict(content["cfg"])
    except OSError as error:
        raise MechkitError(f"{file} cannot be read: {error.strerror}. Check its path.") from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise MechkitError(
            f"{file} is not a graph of EAP-IG or MIB ({type(error).__name__}: {error}). Such a "
            'file is JSON with "cfg", and "edges" that each say whether they are "in_graph".'
        ) from None
    return table.assign(in_graph=_marked(table))


def write_graph(file: str | Path, graph: Graph, scores: np.ndarray, kept: np.ndarray) -> Path:
    """Write every edge, from `scores[writer, reader]` and the mask `kept`."""
    whole, own = _ungrouped(graph)
    scores, kept = np.nan_to_num(scores[:, own]) / np.bincount(own)[own], kept[:, own]
    used = kept.any(1) | kept.any(0) @ whole.feeds
    nodes = [*zip(whole.writers, used.tolist(), strict=True), ("logits", True)]
    edges = whole.all_edges
    values = zip(*(x[edges[:, 0], edges[:, 1]].tolist() for x in (scores, kept)), strict=True)
    content = {
        "cfg": _settings(graph),
        "nodes": {name: {"in_graph": inside} for name, inside in nodes},
        "edges": {
            name: {"score": score, "in_graph": inside}
            for name, (score, inside) in zip(whole.names(edges), values, strict=True)
        },
    }
    replace_file(path := Path(file).expanduser(), json.dumps(content).encode())
    return path


def edges_in(given: Edges, graph: Graph) -> np.ndarray:
    """[edge, (writer, reader)] from names, a circuit, a table with the column edge, or a file."""
    if isinstance(given, Result):
        given = given.table
    elif isinstance(given, str) and re.search("->|→", given):
        given = given.split(",")
    elif isinstance(given, str | Path):
        given = read_graph(given) if Path(given).suffix.lower() == ".json" else read_table(given)
    if not isinstance(given, pd.DataFrame):
        return graph.parse(given)
    names = np.array(cell_texts(given, "edge"), dtype=object)
    # MIB names the k and v of every head, even where heads share them.
    inputs = (re.search(r"h(\d+)<[kv]>", name.lower()) for name in names)
    per_head = any(graph.n_kv_heads <= int(own[1]) < graph.n_heads for own in inputs if own)
    names = names[_marked(given)] if has_column(given, "in_graph") else names
    if "n_layers" not in given.attrs and not per_head:
        return graph.parse(names)
    return _grouped(graph, names, given.attrs)


def _marked(table: pd.DataFrame) -> np.ndarray:
    words = [text.strip().lower() for text in cell_texts(table, "in_graph")]
    if others := set(words) - {"true", "false", "1", "0"}:
        raise MechkitError(f'in_graph holds "{min(others)}". Write true or false.')
    return np.isin(words, ["true", "1"])


def _grouped(graph: Graph, names: Iterable[str], settings: Mapping[str, Any]) -> np.ndarray:
    for name, value in _settings(graph).items():
        if settings.get(name, value) != value:
            raise MechkitError(
                f"The graph is another model's: its {name} is {settings[name]}, and this model's "
                f"is {value}. Load the model that it was made for."
            )
    whole, own = _ungrouped(graph)
    kept, shared = whole.mask(whole.parse(names)), np.zeros_like(graph.every)
    shared[:, own] = kept
    if (split := shared[:, own] != kept).any():
        raise MechkitError(
            f'The graph keeps "{whole.names(whole.listed(split))[0]}" for only some of the heads '
            "that share that input. Keep it for all of them, or for none."
        )
    return graph.listed(shared)


def _ungrouped(graph: Graph) -> tuple[Graph, np.ndarray]:
    """The graph with no shared readers, and which of `graph`'s each of its readers is."""
    return replace(graph, n_kv_heads=graph.n_heads), np.repeat(
        np.arange(len(graph.readers)), graph.feeds.sum(1).clip(min=1)
    )


def _settings(graph: Graph) -> dict[str, Any]:
    return {
        "n_layers": graph.n_layers,
        "n_heads": graph.n_heads,
        "parallel_attn_mlp": graph.parallel,
        "d_model": graph.width,
    }
