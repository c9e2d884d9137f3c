"""A set of edges as a picture: a row for each layer, with the input at the bottom."""

import numpy as np
import pandas as pd

from mechkit.circuits.graph import Graph
from mechkit.figures.chart import Box, Diagram, Link

MOST_DRAWN = 300
KINDS = {"q": "into q", "k": "into k", "v": "into v"}


def diagram(
    graph: Graph, table: pd.DataFrame, title: str, most: int = MOST_DRAWN
) -> tuple[Diagram, str]:
    """The largest of a table of edges, and what a caption must say of the picture."""
    table = table.assign(note="estimate" if "estimate" in table else "")
    if confirmed := [column for column in ("raw_exact", "exact") if column in table][:1]:
        exact = table[confirmed[0]]
        table = table.assign(effect=exact.fillna(table["effect"]))
        table.loc[exact.notna(), ["low", "high", "note"]] = np.nan, np.nan, "exact patch"
    drawn = table.sort_values("effect", key=abs, ascending=False, kind="stable").head(most)
    names, links = [*graph.writers, "logits"], []
    for (writer, reader), row in zip(graph.parse(drawn["edge"]), drawn.itertuples(), strict=True):
        text = f"{row.edge}\n{row.note or 'effect'}: {row.effect:.3g}"
        text += "" if np.isnan(row.low) else f" [{row.low:.3g}, {row.high:.3g}]"
        more = text, row.edge, row.low, row.high, row.note
        kind = KINDS.get(graph.owners[reader][0].site, "")
        for target in np.flatnonzero(graph.feeds[reader]).tolist() or [len(names) - 1]:
            links.append(Link(names[writer], names[target], row.effect, kind, *more))
    shown = {name for link in links for name in (link.source, link.target)}
    boxes = [_box(graph, name, n) for n, name in enumerate(names) if name in shown]
    some = f"The {most} largest of {len(table):,} edges are drawn. " if len(table) > most else ""
    some += "An edge that was confirmed is drawn at its exact effect. " * bool(confirmed)
    key = (
        f"{some}A box such as 9.6 is head 6 of layer 9, and m3 is the MLP of layer 3. An edge runs "
        "upward, and is wider for a larger effect."
    )
    return Diagram([], boxes=boxes, links=links, title=title, key=key), key


def _box(graph: Graph, name: str, number: int) -> Box:
    layer, head = divmod(number - 1, graph.n_heads + 1)
    if name[0] != "a":
        return Box(name, name, 2 * layer + (name != "logits"), shaded=True)
    return Box(name, f"{layer}.{head}", 2 * layer)
