"""One prompt's graph in the JSON that circuit-tracer's viewer reads."""

from typing import Any

import pandas as pd

UNSET: dict[str, Any] = {"token_prob": 0.0, "is_target_logit": False, "clerp": "", "run_idx": 0}
UNSET |= {"reverse_ctx_idx": 0, "influence": None, "activation": None}
# The viewer knows only features, so heads and a dictionary's features are numbered past neurons.
OFFSETS = {"neuron": 0, "head": 10_000_000, "feature": 20_000_000}


def tracer_graph(graph: Any, slug: str) -> dict[str, Any]:
    """`influence` is the share of all effects that a node and the larger ones have."""
    table, last = graph.table, len(graph.tokens) - 1
    shares = table["effect"].abs().cumsum() / (table["effect"].abs().sum() or 1)
    nodes: dict[str, dict[str, Any]] = {}
    for row, share in zip(table.itertuples(), shares, strict=True):
        unit, label = OFFSETS[row.site] + row.unit, f"{row.site} {row.layer}.{row.unit}"
        feature = (row.layer + unit) * (row.layer + unit + 1) // 2 + unit  # Cantor's pairing
        nodes[row.node] = _node(
            row.layer, unit, row.position, feature, "cross layer transcoder"
        ) | {
            "jsNodeId": f"{row.layer}_{unit}-0",
            "clerp": label,
            "influence": share,
            "activation": row.activation,
        }
    for position in graph.positions:
        token = graph.ids[position]
        own = _node("E", token, position, position, "embedding")
        nodes[f"token@{position}"] = own | {"jsNodeId": f"E_{token}-{position}", "influence": 0.0}
    layer, token = graph.manifest["model"]["layers"] + 1, graph.ids[-1]
    nodes["output"] = _node(layer, token, last, token, "logit") | {
        "jsNodeId": f"L_{token}-{last}",
        "clerp": f'Output "{graph.answer}" (p={graph.probability:.3f})',
        "token_prob": graph.probability,
        "is_target_logit": True,
    }
    ends = {
        end: [nodes[name]["node_id"] for name in graph.edges[end]] for end in ("source", "target")
    }
    return {
        "metadata": {
            "slug": slug,
            "scan": graph.manifest["model"]["name"],
            "transcoder_list": [],
            "prompt_tokens": graph.tokens,
            "prompt": "".join(graph.tokens),
            "node_threshold": 1.0,
            "schema_version": 1,
        },
        "qParams": {
            "pinnedIds": [],
            "supernodes": [],
            "linkType": "both",
            "clickedId": "",
            "sg_pos": "",
        },
        "nodes": list(nodes.values()),
        "links": pd.DataFrame({**ends, "weight": graph.edges["effect"]}).to_dict("records"),
    }


def _node(layer: int | str, index: int, position: int, feature: int, kind: str) -> dict[str, Any]:
    return {
        "node_id": f"{layer}_{index}_{position}",
        **{"feature": feature, "layer": str(layer), "ctx_idx": position, "feature_type": kind},
        **UNSET,
    }
