"""The pages and figures of attention and of coloured text."""

from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest

import mechkit as mk

AWKWARD = "<s><b>x</b></script>$5 or $6\n猫 the cat the cat"


def opened(browser, file, width=390, **settings):
    page, errors = browser.new_page(viewport={"width": width, "height": 800}, **settings), []
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(file.as_uri())
    assert not errors and page.evaluate("document.documentElement.scrollWidth") <= width
    return page


def test_a_head_opens_by_click_and_by_key_and_shows_its_own_weights(browser, model, tmp_path):
    found = mk.attention(model, ["hot: cold", AWKWARD])
    page = opened(browser, found.export(tmp_path / "a.html"))
    page.select_option("select[name=prompt]", index=1)
    page.click("#head-5")
    page.locator(".heads").press("ArrowDown")
    page.locator(".text").press("ArrowLeft")
    row = found.get(1, 2)[1, -2]
    assert page.inner_text("h2") == "Head 2.1"
    assert f" {row.argmax()}: {row.max():.3f}." in page.inner_text(".status")
    assert page.inner_text(".text").replace("\u200a", "") == AWKWARD.replace("\n", "↵")
    assert page.locator(".keys div").count() == page.locator(".queries div").count() == len(row)


def test_a_page_of_144_heads_on_128_tokens_is_small(browser, model, tmp_path):
    heads = pd.DataFrame(product(range(12), repeat=2), columns=["layer", "head"])
    weights = np.tril(np.random.default_rng(0).random((4, 144, 128, 128), dtype=np.float32))
    small = mk.attention(model, ["the cat the"])
    table = heads.assign(**small.table.iloc[0, 2:])
    large = replace(small, table=table, tokens=[["a"] * 128] * 4, weights=weights.ravel())
    file = large.export(tmp_path / "a.html")
    page = opened(browser, file, 1280)
    assert file.stat().st_size < 10e6 and page.locator(".heads canvas").count() == 144
    assert "holds 2 of the 4 prompts" in page.inner_text(".caption")


def luminance(rgb):
    shares = np.asarray(rgb) / 255
    linear = np.where(shares < 0.04045, shares / 12.92, ((shares + 0.055) / 1.055) ** 2.4)
    return linear @ [0.2126, 0.7152, 0.0722] + 0.05


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_coloured_text_stays_text_and_legible(browser, model, tmp_path, theme):
    found = mk.highlight(model, [AWKWARD], layer=1, unit=3)
    page = opened(browser, found.export(tmp_path / "a.html"), color_scheme=theme)
    assert page.inner_text(".passage").replace("\u200a", "").replace("↵", "") == AWKWARD
    colours = r"""own => ["color", "backgroundColor"].map(
        name => getComputedStyle(own)[name].match(/[\d.]+/g).map(Number))"""
    ink, paper = page.locator("body").evaluate(colours)
    for _, (*tint, alpha) in (own.evaluate(colours) for own in page.locator(".passage span").all()):
        both = luminance(ink), luminance(alpha * np.array(tint) + (1 - alpha) * np.array(paper))
        assert max(both) / min(both) > 4.5
    for _ in range(2):
        page.locator(".passage").press("ArrowRight")
    assert page.inner_text(".readout").endswith(f"{found.table['value'][1]:.4g}")


@pytest.mark.filterwarnings("error")
def test_a_figure_of_text_keeps_it_as_text(model, tmp_path):
    found = mk.top_examples(model, [AWKWARD], layer=1, units=3, k=2)
    assert ">$<" in found.export(tmp_path / "a.svg").read_text()
    assert "<b>x" not in found._repr_html_() + found.export(tmp_path / "a.html").read_text()
    assert found.plot().data[0].type == "bar"
