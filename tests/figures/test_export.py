import errno
import os
import re
import shutil
import subprocess
import sys
from itertools import combinations
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import Image

import mechkit as mk
from mechkit.results import Axis, Bars, Direction, Heatmap, Lines, Reference, Scatter, Series
from tests.results.examples import HOSTILE, SHOWN, example, figure_of, token_map

LONG = [f" w{i % 7}" for i in range(200)]
CAPTION = "Denoising resid_pre in a model with a long name. Metric: logit difference; n = 8 pairs."
CONFUSION = Heatmap(
    np.array([[51, 34], [2, 93]]),
    x=Axis("after", ticks=["success", "failure"]),
    y=Axis("before", ticks=["failure", "success"]),
    scale="sequential",
    text=[["corrected\n51", "34"], ["2", "93"]],
)
CURVE = Series(y=[0.5, 0.9, 0.7], low=[0.4, 0.8, 0.75], high=[0.6, 1, 0.8], name="_$5 or $6")
MIXED = figure_of(
    CONFUSION,
    Lines([CURVE], x=Axis("layer"), y=Axis("AUC"), references=[Reference(0.5, "chance")]),
    Bars([CURVE, Series(y=[1, 2, 3], name="<b>")], x=Axis(ticks=["two words", "b", "c"])),
    Scatter([Series(x=[1, 1000], y=[-0.0025, 0.001])], x=Axis("n", log=True), y=Axis("tiny")),
    title=HOSTILE,
    caption=CAPTION,
)


def texts(svg):
    return [node.text for node in ElementTree.parse(svg).iter() if node.tag.endswith("}text")]


def cell_colours(svg):
    """The fill of each cell of each mesh: maps and colour bars, in the order drawn."""
    groups = [g for g in ElementTree.parse(svg).iter() if g.get("id", "").startswith("QuadMesh")]
    return [[re.search(r"fill: (#?\w+)", cell.get("style"))[1] for cell in g] for g in groups]


def poppler(tool, *arguments):
    if not shutil.which(tool):
        pytest.skip(f"needs {tool}, from poppler")
    return subprocess.run([tool, *arguments], capture_output=True, encoding="utf-8", check=True)


@pytest.fixture
def lettering(monkeypatch):
    """Each text with its size and box, as matplotlib finally draws it."""
    drawn, draw = [], Text.draw

    def record(text, renderer):
        draw(text, renderer)
        if text.get_visible() and text.get_text():
            drawn.append((text.get_text(), text.get_size(), text.get_window_extent(renderer)))

    monkeypatch.setattr(Text, "draw", record)
    return drawn


def test_hostile_tokens_stay_text_and_stay_apart_in_svg(tmp_path):
    found = texts(token_map(title=HOSTILE).export(tmp_path / "a.svg", width="page"))
    assert [text for text in found if text in SHOWN] == SHOWN
    assert HOSTILE in found


@pytest.mark.slow
def test_a_pdf_has_the_size_asked_for_vector_cells_and_editable_text(tmp_path):
    pdf = token_map(caption=CAPTION).export(tmp_path / "a.pdf", width="3.3in", height="2.5in")
    assert b"/MediaBox [ 0 0 237.6 180 ]" in pdf.read_bytes()
    assert b"/Subtype /Image" not in pdf.read_bytes()
    assert b"/Type3" not in pdf.read_bytes()
    found = poppler("pdftotext", pdf, "-").stdout.replace(" ", "").splitlines()
    assert {label.replace(" ", "") for label in SHOWN} <= set(found)


@pytest.mark.parametrize(
    ("width", "pixels"),
    [("column", 990), ("5.08 CM", 600), ("127mm", 1500), (2, 600), ("144pt", 600)],
)
def test_a_png_has_300_pixels_to_the_inch(tmp_path, width, pixels):
    png = example().export(tmp_path / "a.PNG", width=width)
    assert Image.open(png).width == pytest.approx(pixels, abs=1)


@pytest.mark.parametrize(
    ("result", "options"),
    [
        (token_map(title=HOSTILE, caption=CAPTION), {"width": "column"}),
        (token_map(caption=CAPTION), {"beside": [token_map(), token_map()]}),
        (token_map(LONG, layers=36, caption=CAPTION), {}),
        (token_map(LONG, layers=36), {"width": "column", "height": "3in"}),
        (token_map(["W" * 500, "b", "c"], caption="x" * 300, label=CAPTION), {"width": "column"}),
        (MIXED, {}),
        (MIXED, {"width": "column"}),
    ],
)
@pytest.mark.slow
def test_type_is_readable_on_the_page_and_never_overlaps(tmp_path, lettering, result, options):
    width, height = Image.open(result.export(tmp_path / "a.png", **options)).size
    for text, size, box in lettering:
        assert size >= 6, text
        assert box.x0 >= -2 and box.x1 <= width + 2 and box.y0 >= -2 and box.y1 <= height + 2, text
    # A box includes the leading of its line, about a point.
    boxes = [(text, box.padded(-3)) for text, _, box in lettering]
    assert [(a, b) for (a, one), (b, other) in combinations(boxes, 2) if one.overlaps(other)] == []


@pytest.mark.slow
def test_a_36_by_200_map_keeps_every_cell_and_every_token_on_one_page(tmp_path, caplog):
    result = token_map(LONG, layers=36)
    svg = result.export(tmp_path / "a.svg")
    assert [text for text in texts(svg) if "␣" in text] == [f"␣w{i % 7} {i}" for i in range(200)]
    first, _bar, *others = cell_colours(svg)
    strips = np.hstack([np.reshape(strip, (36, -1)) for strip in (first, *others)])
    expected = matplotlib.colormaps["RdBu"]((result.chart().panels[0].values + 1) / 2)
    assert strips.ravel().tolist() == list(map(matplotlib.colors.to_hex, expected.reshape(-1, 4)))
    assert float(ElementTree.parse(svg).getroot().get("height").removesuffix("pt")) <= 9.001 * 72
    assert not caplog.text


@pytest.mark.slow
def test_where_labels_must_go_the_strongest_column_keeps_its_own(tmp_path, caplog):
    svg = token_map(LONG, layers=36).export(tmp_path / "a.svg", width="column", height="2in")
    assert "␣w1 197" in texts(svg)
    assert caplog.text.count("Not all of the 200 columns") == 1


def test_a_map_too_fine_to_print_says_so(tmp_path, caplog):
    pdf = figure_of(Heatmap(np.eye(30, 4000))).export(tmp_path / "a.pdf")
    assert b"/Subtype /Image" in pdf.read_bytes()
    assert "drawn as an image" in caplog.text
    assert "thinner than a printed pixel" in caplog.text


def test_zero_is_neutral_signs_are_opposite_and_a_missing_cell_is_neither(tmp_path):
    values = np.array([[0, 2, -0.0, np.nan, np.inf, -np.inf]])
    cells, _ = cell_colours(figure_of(Heatmap(values)).export(tmp_path / "a.svg"))
    assert cells == ["#f6f7f7", "#053061", "#f6f7f7", "none", "#053061", "#67001f"]


def test_maps_beside_one_another_share_one_scale_and_one_caption(tmp_path):
    weak = token_map(gain=0.5, title="Weak", caption="At attn_out. On 8 pairs.")
    strong = token_map(title="Strong", caption="At resid_pre. On 8 pairs.")
    svg = weak.export(tmp_path / "a.svg", beside=strong)
    first, second, _one_bar = cell_colours(svg)
    half, full = (matplotlib.colors.to_hex(matplotlib.colormaps["RdBu"](x)) for x in (0.75, 1.0))
    assert (first[17], second[17]) == (half, full)
    caption = "(a) At attn_out. (b) At resid_pre. On 8 pairs."
    assert {"(a) Weak", "(b) Strong", caption} <= set(texts(svg))


def test_maps_of_different_things_get_a_scale_each_and_a_notice(tmp_path, caplog):
    svg = token_map().export(tmp_path / "a.svg", beside=[token_map(gain=0.5, label="KL")])
    first, _, second, _ = cell_colours(svg)
    assert first == second
    assert "different things (KL; effect)" in caplog.text


def test_a_dot_falls_on_its_own_cell(tmp_path, monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    marks = np.zeros((4, 200), dtype=bool)
    marks[1, 197] = marks[3, 2] = True
    token_map(LONG, marks=marks).export(tmp_path / "a.png")
    maps = [ax for ax in figures[0].axes if ax.get_ylabel() == "layer"]
    assert [xy for ax in maps for xy in ax.collections[1].get_offsets().tolist()] == [
        [2, 3],
        [197, 1],
    ]


@pytest.mark.slow
def test_another_script_gets_a_font_or_a_notice(tmp_path, caplog):
    pdf = token_map(["日本", "Ж", "a"]).export(tmp_path / "a.pdf")
    has_font = any("CJK" in font.name for font in matplotlib.font_manager.fontManager.ttflist)
    if has_font:
        assert "No installed font" not in caplog.text
    assert (b"LastResort" in pdf.read_bytes()) == ("No installed font has 日" in caplog.text)
    extracted = poppler("pdftotext", pdf, "-")
    assert "日本" in extracted.stdout
    assert not extracted.stderr  # poppler warns of a font that is embedded as the wrong type


def test_a_character_that_no_font_has_is_named(tmp_path, caplog, monkeypatch):
    manager = matplotlib.font_manager.fontManager
    monkeypatch.setattr(manager, "ttflist", [f for f in manager.ttflist if "DejaVu" in f.name])
    token_map(["日", "a", "b"]).export(tmp_path / "a.png")
    assert "No installed font has 日 (U+65E5)" in caplog.text


@pytest.mark.parametrize("suffix", ["pdf", "svg"])
@pytest.mark.slow
def test_the_users_matplotlib_settings_neither_matter_nor_change(tmp_path, suffix):
    usual = MIXED.export(tmp_path / f"a.{suffix}").read_bytes()
    with matplotlib.rc_context({"text.usetex": True, "savefig.bbox": "tight", "font.size": 30}):
        before = dict(matplotlib.rcParams)
        assert MIXED.export(tmp_path / f"b.{suffix}").read_bytes() == usual
        assert dict(matplotlib.rcParams) == before


@pytest.mark.parametrize("suffix", ["svg", "html"])
@pytest.mark.parametrize(
    "panels",
    [
        [Heatmap(np.zeros((1, 1)))],
        [Heatmap(np.full((2, 2), np.nan), scale="sequential")],
        [Heatmap(np.zeros((0, 0)))],
        [Lines([]), Bars([Series(y=[])], x=Axis(ticks=[])), Scatter([Series(y=[np.nan])])],
        [],
    ],
)
@pytest.mark.slow
def test_a_figure_of_next_to_nothing_is_still_drawn(tmp_path, panels, suffix):
    file = figure_of(*panels, title="Nothing").export(tmp_path / f"a.{suffix}")
    assert "Nothing" in file.read_text(encoding="utf-8")


def test_tables_beside_one_another_are_stacked(tmp_path):
    other = example(pd.DataFrame({"m": ["=1+1"]}))
    lines = example().export(tmp_path / "a.csv", beside=[other]).read_text().splitlines()
    assert lines == ["panel,n,m", "a,1,", "a,2,", "b,,'=1+1"]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a.jpg", {}, "End it with .pdf"),
        ("a.pdf", {"width": "wide"}, "not a length"),
        ("a.pdf", {"width": 800}, "800 inches"),
        ("a.pdf", {"height": "column"}, "not a length"),
        ("a.pdf", {"height": "1in", "caption": CAPTION * 5}, "in of height"),
        ("a.pdf", {"width": "1in", "beside": MIXED}, "in of width"),
        ("a.pdf", {"panel_titles": ["a", "b"]}, "one for each panel"),
        ("a.pdf", {"beside": ["runs/b"]}, "mk.open"),
    ],
)
def test_a_bad_request_is_refused_and_writes_nothing(tmp_path, name, options, message):
    with pytest.raises(mk.MechkitError, match=message):
        token_map().export(tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


def test_a_full_disk_leaves_the_earlier_export(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "a.csv").write_text("earlier")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(mk.MechkitError, match="No space left"):
        example().export(tmp_path / "a.csv")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_an_export_clears_up_after_a_killed_one_and_after_no_other(tmp_path):
    ended = subprocess.Popen([sys.executable, "-S", "-c", ""])
    ended.wait()
    kept = [
        f".a[1].csv.{os.getppid()}.partial",
        ".a[1].csv.mine.partial",
        f".b.{ended.pid}.partial",
    ]
    for name in (*kept, f".a[1].csv.{ended.pid}.partial"):
        (tmp_path / name).touch()
    example().export(tmp_path / "a[1].csv")
    assert {path.name for path in tmp_path.iterdir()} == {*kept, "a[1].csv"}


def test_the_command_takes_several_results_and_your_own_words(cli, tmp_path):
    a, b = (Direction.of([1, n], layer=n).save(tmp_path / str(n)) for n in (1, 2))
    svg = tmp_path / "new" / "a.svg"
    words = [
        "--title",
        "Mine",
        "--caption",
        "",
        "--panel-titles",
        "Left",
        "--panel-titles",
        "Right",
    ]
    assert cli("export", a, b, svg, "--width", "text", *words).code == 0
    assert ElementTree.parse(svg).getroot().get("width") == "396pt"
    assert {"Mine", "(a) Left", "(b) Right"} <= set(texts(svg))
    assert not any("Direction" in text for text in texts(svg))
