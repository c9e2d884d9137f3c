"""A diagram's geometry, and its page in a browser."""

import numpy as np
import pytest

import mechkit as mk
from mechkit.figures.chart import Box, Diagram, Link
from mechkit.figures.diagrams import BOX_HEIGHT, Placed
from tests.inspection.test_pages import opened
from tests.patching.oracle import with_a_gap


@pytest.fixture(scope="module")
def edges(model):
    return mk.patch_edges(model, with_a_gap(model, 3), method="attribution", confirm=5)


@pytest.mark.parametrize("seed", range(6))
def test_no_edge_crosses_a_box_that_is_not_its_end(seed):
    random = np.random.default_rng(seed)
    rows = np.sort(random.integers(0, 2 + 4 * seed, 60))
    boxes = [Box(str(n), "x" * random.integers(1, 12), int(row)) for n, row in enumerate(rows)]
    ends = [sorted(random.integers(0, 60, 2)) for _ in range(300)]
    kinds = ["", "into q", "into v"]
    links = [
        Link(str(a), str(b), random.normal(), random.choice(kinds))
        for a, b in ends
        if rows[a] < rows[b]
    ]
    placed = Placed(Diagram([], boxes=boxes, links=links), width=random.uniform(200, 500))
    for curve in placed.curves():
        between = np.linspace(0, len(curve.x) - 1, 8 * len(curve.x))
        x, y = (np.interp(between, range(len(own)), own)[:, None] for own in (curve.x, curve.y))
        inside = (abs(x - placed.x) < placed.widths / 2) & (
            abs(y - placed.y) < BOX_HEIGHT / 2 - 1e-9
        )
        assert not inside.any() and 0 <= x.min() <= x.max() <= 1
    apart = abs(placed.x[:, None] - placed.x) >= (placed.widths[:, None] + placed.widths) / 2
    assert (apart | (placed.y[:, None] != placed.y) | np.eye(60, dtype=bool)).all()


def test_a_confirmed_edge_is_drawn_at_its_exact_size(edges):
    drawn = {link.name: link.value for link in edges.chart().panels[0].links}
    confirmed = edges.table.dropna(subset="exact")
    assert [drawn[name] for name in confirmed["edge"]] == confirmed["exact"].tolist()
    assert not np.allclose(confirmed["exact"], confirmed["effect"])


def test_the_largest_edges_alone_with_named_heads(edges):
    figure = edges.figure(edges=3, groups={"the start": "input"})
    assert len(figure.axes[0].lines) >= 3
    assert "the start" in [text.get_text() for text in figure.legends[0].texts]
    assert "3 largest of" in " ".join(text.get_text() for text in figure.texts)


@pytest.mark.parametrize("width", [1300, 390])
def test_the_page_by_click_and_by_key(browser, edges, tmp_path, width):
    page = opened(
        browser, edges.export(tmp_path / "e.html", groups={"<b>ends": "input,logits"}), width
    )
    rows, every = page.locator(".edges tbody tr:visible"), page.evaluate("data.edges.length")

    def names():
        return rows.locator("button").all_inner_texts()

    assert rows.count() == every
    page.locator('.box[data-name="m1"]').click()
    assert (
        all("m1" in name for name in names())
        and 0 < page.locator(".edge.lit").count() == rows.count() < every
    )
    page.keyboard.press("Escape")
    page.locator('.box[data-name="logits"]').press("Enter")
    assert all(name.endswith("logits") for name in names())
    page.keyboard.press("Escape")
    rows.first.locator("button").press("Enter")
    assert page.locator(".edge.lit").get_attribute("data-name") == names()[0]
    page.keyboard.press("Escape")
    page.get_by_role("button", name="Edge", exact=True).press("Enter")
    assert names()[0] == min(names())
    page.get_by_label("negative effect").press("Space")
    assert not any(
        cell.startswith("-") for cell in rows.locator("td:nth-child(2)").all_inner_texts()
    )
    page.get_by_label("negative effect").press("Space")
    page.locator("[name=threshold]").press("End")
    assert rows.count() == 1
    assert page.locator(".group").inner_text() == "<b>ends"
