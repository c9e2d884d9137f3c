"""The axes of a map, and the cells that each of its entries patches."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from numbers import Integral
from typing import Any

from mechkit.data.positions import split_offset
from mechkit.hooks import HookedModel
from mechkit.hooks.sites import HEAD_SITES, Layers, parse_layers
from mechkit.interchange.pairs import LAST_OUTSIDE_SPANS, Pair
from mechkit.interchange.trial import Cell
from mechkit.messages import MechkitError, choose

BY = ("position", "head", "span", "head,position", "head,span", "layer", "unit")
MAX_CELLS = 100_000

Where = int | str | Sequence[int | str] | None


@dataclass(frozen=True, eq=False)
class Grid:
    """`axes` holds the layers, then any heads or units, then any positions or spans."""

    site: str
    axes: dict[str, list[Any]]
    window: int
    n_layers: int
    over: list[Any]  # the positions that a map with no such axis patches together
    together: list[Any]  # and the heads
    last_apart: bool = False  # "last" leaves a token to the span that holds it, if one does
    counts: tuple[int, ...] = ()  # of the heads or units in each layer, if layers differ in that

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes.values()))

    def entries(self) -> list[tuple[Any, ...]]:
        """The labels of each entry, in the order of a flattened map."""
        return list(product(*self.axes.values()))

    def index(self, entry: Sequence[Any]) -> int:
        """Where an entry, given by its labels, lies in a flattened map."""
        if len(entry) != len(self.axes):
            raise MechkitError(f"A cell of this map is ({', '.join(self.axes)}), not {entry}.")
        flat = 0
        for (name, labels), label in zip(self.axes.items(), entry, strict=True):
            names = [str(label) for label in labels]
            flat = flat * len(labels) + names.index(choose(str(label), names, f"mapped {name}"))
        return flat

    def cells(self, entry: Sequence[Any]) -> list[Cell]:
        """What one entry patches: its window of layers, centred and cut off at the ends."""
        named = dict(zip(self.axes, entry, strict=True))
        layers = _window(named["layer"], self.window, self.n_layers)
        places = [named["position"]] if "position" in named else self.over
        if self.last_apart and places == ["last"]:
            places = [LAST_OUTSIDE_SPANS]
        heads = [named["head"]] if "head" in named else self.together
        return [
            Cell(self.site, layer, place, head, unit)
            for layer, place, head, unit in product(layers, places, heads, [named.get("unit")])
            if not self.counts or (head or unit or 0) < self.counts[layer]
        ]


def make_grid(
    model: HookedModel,
    pairs: Sequence[Pair],
    *,
    site: str,
    by: str,
    layers: Layers,
    heads: Layers,
    at: Where,
    window: int,
    units: Layers = "all",
) -> Grid:
    spots = model.cells(site, layers)
    if len(sites := {name for name, _ in spots}) > 1:
        raise MechkitError("A map has one site. Make one for each, and export them with beside=.")
    if window < 1 or (window > 1 and "final_norm" in sites):
        raise MechkitError("A window is 1 or more layers, and final_norm has only one.")
    site = sites.pop()
    axes: dict[str, list[Any]] = {"layer": [layer for _, layer in spots]}
    together: list[Any] = [None]
    counts = [0] * model.n_layers
    for layer in model.layers_of(site):
        by_head = site in HEAD_SITES and by != "unit"
        counts[layer] = (
            len(model.head_columns(site, layer)) if by_head else model.site_width(site, layer)
        )
    fullest = max(axes["layer"], key=counts.__getitem__)
    if by == "unit":
        if window > 1 or str(heads) != "all" or site == "pattern":
            raise MechkitError(
                'by="unit" maps single neurons, or dimensions. It takes no window or heads, and '
                "not the pattern."
            )
        axes["unit"] = parse_layers(units, counts[fullest], "unit")
    elif str(units) != "all":
        raise MechkitError('units chooses among those that are mapped. Give by="unit".')
    elif "head" in by:
        axes["head"] = parse_heads(model, site, fullest, heads)
    elif str(heads) != "all":
        together = parse_heads(model, site, fullest, heads)
    places = _spans(pairs, at) if "span" in by else _positions(pairs, at)
    if "span" in by or "position" in by:
        axes["position"] = places
    if (count := prod(map(len, axes.values()))) > MAX_CELLS:
        raise MechkitError(
            f"This map has {count:,} cells, and the limit is {MAX_CELLS:,}. Ask for a part of it "
            'with layers, heads, units or at, or use by="span".'
        )
    over = [None] if at is None else places
    ends_in_span = any(not pair.positions(LAST_OUTSIDE_SPANS) for pair in pairs)
    last_apart = "span" in by and at is None and ends_in_span
    uneven = tuple(counts) if len(set(counts)) > 1 else ()
    return Grid(site, axes, window, model.n_layers, over, together, last_apart, uneven)


def _window(layer: int, size: int, n_layers: int) -> range:
    first = layer - size // 2
    return range(max(0, first), min(n_layers, first + size))


def parse_heads(model: HookedModel, site: str, layers: Layers, heads: Layers) -> list[int]:
    if site not in HEAD_SITES:
        raise MechkitError(f'"{site}" has no heads. Use site="head".')
    return parse_layers(heads, len(model.head_columns(site, layers)), "head")


def as_cells(cells: Any) -> list[Cell]:
    try:
        given = [cell if isinstance(cell, Cell) else Cell(**cell) for cell in cells]
    except TypeError:
        given = []
    if not given:
        raise MechkitError('Give a list of one or more cells, such as [Cell("mlp_out", 9, -1)].')
    return given


def checked_cells(model: HookedModel, pairs: Sequence[Pair], cells: Sequence[Cell]) -> list[Cell]:
    """A user's cells, checked and canonical. One with a range, such as "-3:", stands for each."""
    if any(cell.head is not None and cell.unit is not None for cell in cells):
        raise MechkitError("Give a cell a head or a unit, not both.")
    found = [
        Cell(site, layer, position, head, unit)
        for cell in cells
        for site, layer in model.cells(cell.site, cell.layer)
        for position in ([None] if cell.position is None else _positions(pairs, cell.position))
        for head in ([None] if cell.head is None else parse_heads(model, site, layer, cell.head))
        for unit in (
            [None]
            if cell.unit is None
            else parse_layers(cell.unit, model.site_width(site, layer), "unit")
        )
    ]
    return list(dict.fromkeys(found))


def _names(pairs: Sequence[Pair]) -> list[str]:
    return [*(name.removeprefix("span:") for name in pairs[0].clean.marks), "last", "other"]


def _named(part: str, names: Sequence[str], what: str) -> str:
    """One of `names`, or a token some way from its last, as in "S1+1"."""
    name, offset = (part, 0) if part in names else split_offset(part)
    return choose(name, names, what) + (f"{offset:+d}" if offset else "")


def _parts(at: int | str | Sequence[int | str]) -> Iterable[str]:
    parts = str(at).split(",") if isinstance(at, str | int | Integral) else at
    return (str(part).strip().removeprefix("span:") for part in parts)


def _spans(pairs: Sequence[Pair], at: Where) -> list[Any]:
    names = _names(pairs)
    if not pairs[0].clean.marks:
        raise MechkitError('by="span" needs spans: name the column that holds the text of each.')
    chosen = names if at is None else [_named(part, names, "span") for part in _parts(at)]
    return list(dict.fromkeys(chosen)) or names


def _positions(pairs: Sequence[Pair], at: Where) -> list[Any]:
    """Among prompts of several lengths, indices count from the end that `at` counts from."""
    lengths = {len(pair.clean.stem) for pair in pairs}
    longest = max(lengths)
    every = range(longest) if len(lengths) == 1 else range(-longest, 0)
    places: list[Any] = []
    for part in ["all"] if at is None else _parts(at):
        if part == "all" or set(part) <= set("0123456789-: "):
            try:
                chosen = parse_layers(part, longest)
            except MechkitError as error:
                message = str(error).replace("this model's", "the prompts'")
                raise MechkitError(message.replace("layer", "position")) from None
            from_start = "-" not in part and part not in ("all", ":")
            places += [index if from_start else every[index] for index in chosen]
        else:
            places.append(_named(part, _names(pairs), "position or span"))
    if not places:
        raise MechkitError("at names no position. Leave it out to patch them all.")
    return list(dict.fromkeys(places))
