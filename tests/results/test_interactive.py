import shutil

import numpy as np
import pytest

from mechkit.results import Axis, Bars, Heatmap, Series
from tests.results.examples import HOSTILE, SHOWN, figure_of, token_map


def test_a_repeated_token_keeps_a_column_of_its_own():
    result = token_map()
    figure = result.plot()
    np.testing.assert_array_equal(figure.data[0].z, result.chart().panels[0].values)
    assert figure.layout.xaxis.tickvals == tuple(range(10))
    assert (figure.data[0].zmin, figure.data[0].zmax) == (-1, 1)


def test_tokens_are_numbered_by_their_place_in_the_prompt():
    x = Axis(ticks=[" a", " a"], tokens=True, positions=[7, -1])
    figure = figure_of(Heatmap(np.ones((1, 2)), x=x, text=[["\n", " b"]], tokens=True)).plot()
    assert figure.layout.xaxis.ticktext == ("␣a 7", "␣a -1")
    assert figure.data[1].text == ("↵", "␣b")


def test_a_scale_can_be_centred_on_chance():
    [cells] = figure_of(Heatmap(np.array([[0.45, 0.98]]), center=0.5)).plot().data
    assert (cells.zmin, cells.zmax) == (0, 1)


def test_each_interval_stands_on_its_own_bar_even_if_it_misses_the_estimate():
    bars = Bars([Series(y=[1, 2]), Series(y=[3, 4], low=[3.5, 3], high=[5, 6])])
    first, second, whiskers = figure_of(bars).plot().data
    np.testing.assert_allclose([first.x, second.x], [[-0.2, 0.8], [0.2, 1.2]])
    np.testing.assert_allclose(whiskers.x[::3], second.x)
    np.testing.assert_array_equal(whiskers.y, [3.5, 5, np.nan, 3, 6, np.nan])


def test_bars_move_aside_only_for_one_another():
    first, second = figure_of(Bars([Series(y=[1]), Series(x=[1, 2], y=[3, 4])])).plot().data
    assert [*first.x, *second.x] == [0, 1, 2]


def test_the_page_works_offline_and_shows_hostile_text_as_text(tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    low, high = np.full((4, 10), 0.25), np.full((4, 10), 1.5)
    result = token_map(title=HOSTILE, caption=HOSTILE, label=HOSTILE, low=low, high=high)
    url = (result.save(tmp_path) / "figure.html").as_uri()
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium).new_page(offline=True)
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url)
        page.wait_for_selector("g.xtick")
        assert page.locator("g.xtick").all_text_contents() == SHOWN
        for where in ("h1", "figcaption", ".cbtitle"):
            assert page.locator(where).text_content() == HOSTILE
        box = page.locator(".nsewdrag").bounding_box()
        page.mouse.move(box["x"] + box["width"] * 7.5 / 10, box["y"] + box["height"] * 1.5 / 4)
        hover = page.locator(".hovertext .line")
        hover.first.wait_for()
        assert hover.all_text_contents() == [
            "layer 1",
            "position &amp; 7",
            f"{HOSTILE}: 1 [0.25, 1.5]",
        ]
    assert [request for request in requests if not request.startswith("data:")] == [url]
