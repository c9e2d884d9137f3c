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


def opened(browser, result, folder, width=1280):
    page = browser.new_page(offline=True, viewport={"width": width, "height": 800})
    page.requested = []
    page.on("request", lambda request: page.requested.append(request.url))
    page.goto((result.save(folder) / "figure.html").as_uri())
    page.wait_for_selector("g.xtick")
    return page


def hover(page, across, down):
    box = page.locator(".nsewdrag").first.bounding_box()
    page.mouse.move(box["x"] + box["width"] * across, box["y"] + box["height"] * down)
    page.locator(".hovertext .line").first.wait_for()


def test_the_page_works_offline_and_shows_hostile_text_as_text(browser, tmp_path):
    low, high = np.full((4, 10), 0.25), np.full((4, 10), 1.5)
    result = token_map(title=HOSTILE, caption=HOSTILE, label=HOSTILE, low=low, high=high)
    page = opened(browser, result, tmp_path)
    assert page.locator("g.xtick").all_text_contents() == SHOWN
    for where in ("h1", "figcaption", ".cbtitle"):
        assert page.locator(where).text_content() == HOSTILE
    hover(page, 7.5 / 10, 1.5 / 4)
    said = f"layer 1 position &amp; 7 {HOSTILE}: 1 [0.25, 1.5]"
    assert " ".join(page.locator(".hovertext .line").all_text_contents()) == said
    assert [url for url in page.requested if not url.startswith("data:")] == [page.url]


@pytest.mark.parametrize("width", [390, 1280])
def test_a_wide_map_and_its_hover_boxes_fit_the_window(browser, tmp_path, width):
    x = Axis(ticks=[f" word{index}" for index in range(100)], tokens=True)
    panel = Heatmap(np.ones((6, 100)), x=x, label="effect", hover=np.full((6, 100), "more " * 20))
    page = opened(browser, figure_of(panel), tmp_path, width)
    assert page.locator(".main-svg").first.bounding_box()["width"] <= width - 32
    plot = page.locator("#chart").bounding_box()
    for corner in ((0.01, 0.02), (0.5, 0.5), (0.99, 0.98)):
        hover(page, *corner)
        page.wait_for_timeout(150)
        box = page.locator(".hovertext").bounding_box()
        for start, length in (("x", "width"), ("y", "height")):
            assert plot[start] - 1 <= box[start] <= plot[start] + plot[length] - box[length] + 1


def test_a_download_carries_the_title_and_caption_and_nothing_uploads(browser, tmp_path):
    page = opened(browser, token_map(title="My title", caption="My caption."), tmp_path)
    buttons = [own.get_attribute("data-title") for own in page.locator(".modebar-btn").all()]
    assert buttons == ["Download as SVG", "Zoom", "Pan", "Reset axes"]
    with page.expect_download() as download:
        page.locator(".modebar-btn").first.press("Enter")
    saved = download.value.path().read_text()
    assert "My title" in saved and "My caption." in saved
