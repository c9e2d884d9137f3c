"""What a user may change in a figure, read back from matplotlib's own objects."""

import re

import numpy as np
import pytest
from matplotlib.figure import Figure

import mechkit as mk
from mechkit import geometry
from tests.hooks.verb_table import PAIRS
from tests.inspection.test_pages import opened
from tests.ladder.conftest import tiny_items
from tests.tiny import tiny_model, tiny_tokenizer


@pytest.fixture(scope="module")
def sweeps():
    items, found = tiny_items(12), []
    items["label"] = np.arange(len(items)) % 2
    for depth in (2, 3, 5):
        model = mk.load(tiny_model(num_hidden_layers=depth), tokenizer=tiny_tokenizer())
        found.append(mk.probe(mk.capture(model, items), "label", permutations=19, folds=3))
    return found


@pytest.fixture(scope="module")
def maps(model):
    return [mk.patch(model, PAIRS, site=site, control=0) for site in ("resid_pre", "mlp_out")]


def titles(figure):
    return [title for ax in figure.axes if (title := ax.get_title("left"))]


def test_each_panel_has_one_letter_and_keeps_it_under_a_title(sweeps):
    first, *rest = sweeps
    assert [t[:3] for t in titles(first.figure(beside=rest))] == [f"({c})" for c in "abcdef"]
    own = first.figure(beside=rest, panels=0, panel_titles=["x", "y", ""])
    assert titles(own) == ["(a) x", "(b) y", "(c)"]


def test_sweeps_share_axes_by_layer_or_by_depth(sweeps):
    first, *rest = sweeps
    for by, ends in {"layer": [1, 2, 4], "depth": [1, 1, 1]}.items():
        figure = first.figure(beside=rest, panels=0, overlay=by, labels=["s", "m", "l"])
        (ax,) = figure.axes
        curves = [line for line in ax.lines if line.get_marker() == "o"]
        assert [line.get_xdata()[-1] for line in curves] == ends
        assert all(
            np.allclose(c.get_ydata(), s.table["score"])
            for c, s in zip(curves, sweeps, strict=True)
        )
        assert [text.get_text() for text in figure.legends[0].texts][:3] == ["s", "m", "l"]


def test_an_overlay_says_whose_each_other_panel_is(sweeps):
    figure = sweeps[0].figure(beside=sweeps[1], overlay="layer", labels=["small", "large"])
    assert titles(figure) == ["(a)", "(b) small", "(c) large"]


def test_a_shaped_figure_is_not_given_a_page_that_ignores_it(model, tmp_path):
    lens = geometry.lens(model, "The cat sat", tokens=[" cat"])
    assert "my axis" in lens.export(tmp_path / "a.html", x_label="my axis").read_text()
    with pytest.raises(mk.MechkitError, match="logarithmic"):
        lens.figure(y_limits=(0, 100))


def test_maps_beside_a_plot_share_one_bar(maps, sweeps):
    figure = maps[0].figure(beside=[maps[1], sweeps[0]], panels=0, width=12)
    assert len(figure.axes) == 4
    assert [
        trace.showscale for trace in maps[0].plot(beside=maps[1]).data if trace.type == "heatmap"
    ] == [False, None]


def test_range_labels_limits_and_dots(maps, sweeps):
    ax = maps[0].figure(color_range=(-0.2, 1), x_label="word", dots=False).axes[0]
    (mesh,) = ax.collections
    assert (mesh.get_clim(), ax.get_xlabel()) == ((-0.2, 1), "word")
    assert min(mesh.to_rgba(0.0)[:3]) > 0.95, "zero stays white"
    ax = sweeps[2].figure(panels=0, x_limits="1,3", y_limits=(0, 1), y_label="AUC").axes[0]
    assert (ax.get_xlim(), ax.get_ylim(), ax.get_ylabel()) == ((1, 3), (0, 1), "AUC")


def test_a_panel_goes_into_the_users_axes(maps, sweeps):
    figure = Figure()
    left, right = figure.subplots(1, 2)
    assert maps[0].figure(ax=left) is sweeps[1].figure(ax=right, panels=0) is figure
    assert np.allclose(
        left.collections[0].get_array(), maps[0].chart().panels[0].values, equal_nan=True
    )
    assert np.allclose(right.lines[0].get_ydata(), sweeps[1].table["score"])
    with pytest.raises(mk.MechkitError, match="panels=0"):
        sweeps[1].figure(ax=right)


@pytest.mark.parametrize(
    ("look", "cause"),
    [
        ({"panels": 3}, "from 0"),
        ({"color_range": (1, 0)}, "a low and a high"),
        ({"y_limits": (0, 1)}, "for a plot"),
        ({"groups": {"x": "0.1"}}, "for a diagram"),
        ({"overlay": "layer"}, "No two"),
        ({"colour": 1}, "no option"),
    ],
)
def test_bad_options(maps, look, cause):
    with pytest.raises(mk.MechkitError, match=cause):
        maps[0].figure(**look)


def test_the_shell_gives_pythons_file(cli, maps, tmp_path):
    flags = ["--color-range", "-1,2", "--no-dots", "--x-label", "word", "--panels", "0"]
    assert not cli("export", maps[0].save(tmp_path / "m"), tmp_path / "a.svg", *flags).code
    ours = maps[0].export(tmp_path / "b.svg", color_range=(-1, 2), dots=False, x_label="word")
    assert (tmp_path / "a.svg").read_bytes() == ours.read_bytes()


def test_a_page_names_its_model_and_task_and_shows_when_copied_alone(browser, model, tmp_path):
    from mechkit.results.scripts import sharing_script

    tiny_items(4).to_csv(tmp_path / "capitals.csv", index=False)
    with sharing_script(tmp_path):
        mk.score(model, tmp_path / "capitals.csv").save(tmp_path / "run/scores")
    page = opened(browser, file := tmp_path / "run/scores/figure.html")
    assert model.name in page.title() and "capitals.csv" in page.title()
    page.wait_for_selector("#chart .main-svg")
    assert not page.locator("#chart > img").count()
    page = opened(browser, file.rename(tmp_path / "run/figure.html"))
    assert page.evaluate("document.querySelector('#chart > img').naturalWidth")


def test_one_item_is_one_item_with_no_interval(model):
    item = [{"prompt": PAIRS[0]["clean"], **PAIRS[0]}]
    results = [
        mk.score(model, item),
        mk.logit_attribution(model, item),
        mk.patch(model, PAIRS[:1]),
        mk.patch(model, PAIRS[:1]).patch([(1, 1)]),
        mk.faithfulness(model, PAIRS[:1], heads="1.1"),
        mk.attention(model, item),
        mk.grade({"response": ["Oslo"]}, {"right": "contains:Oslo"}),
    ]
    for said in (result.summary() for result in results):
        assert not re.search(
            r"\b1 (item|group|pair|prompt|response)s|nan|- to -|-  +-$", said, re.M
        ), said


def test_a_character_of_several_tokens_is_shown_whole(browser, model, tmp_path):
    text = "猫 sat 😀 on"
    pair = {**PAIRS[0], "clean": f"{text} cat", "corrupt": f"{text} dog"}
    for result in (mk.attention(model, [text]), mk.patch(model, [pair])):
        labels = "".join(t.get_text() for ax in result.figure().axes for t in ax.get_xticklabels())
        assert "\ufffd" not in labels + result.summary()
    page = opened(browser, mk.attention(model, [text]).export(tmp_path / "a.html"))
    assert text in page.locator(".text").inner_text().replace("\u200a", "")
    assert "(猫)" in page.evaluate("data.prompts[0].labels")


def test_a_heads_interval_is_drawn(model):
    shares = mk.logit_attribution(model, PAIRS)
    bars = shares.chart().panels[2].series[0]
    top = shares.table.query("site in ('head', 'mlp_out')").sort_values("effect", key=abs).iloc[-1]
    assert (bars.low.iloc[0], bars.high.iloc[0]) == (top["low"], top["high"])
