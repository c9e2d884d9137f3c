"""The explorer in real JupyterLab, driven by a browser on loopback, with real key presses."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

import mechkit as mk
from mechkit.results.text import cell_text

playwright = pytest.importorskip("playwright.sync_api")
nbformat = pytest.importorskip("nbformat")
expect = playwright.expect

pytestmark = pytest.mark.slow

AWKWARD = "<s><b>x</b></script>$5 or $6\n=1+1 "
PATIENCE = 120_000  # milliseconds; the kernel imports torch
OFFLINE = [
    "--LabApp.news_url=",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
]


ROWS = [
    {
        "clean": f"{AWKWARD}{a} and {b} went to the shop, {a} gave the bag to",
        "corrupt": f"{AWKWARD}{a} and {b} went to the shop, {b} gave the bag to",
        "answer": b,
        "wrong": a,
    }
    for a, b in [
        ("John", "hot"),
        ("mat", "hot"),
        ("good", "bag"),
    ]  # the tiny model has a gap on these
]
OWN = {"clean": "The cat sat on", "corrupt": "The dog sat on", "answer": "mat", "wrong": "bag"}
# The metric takes its time while the file "slow" is there.
SOURCE = """import os, time
import mechkit as mk
def mine(log_probs, row):
    while os.path.exists("slow"):
        time.sleep(0.05)
    return log_probs[7]
explorer = mk.patch({model!r}, {rows!r}, metric=["logit_diff", mine]).explore()
explorer"""
STATE = 'print(len(explorer._made), "maps"); explorer.selection'
# As in the notebook patch_ioi, on fewer layers. The first cell's explorer makes way.
ON_IOI = """explorer.close()
mk.patch("openai-community/gpt2", mk.patching.ioi(8), bos=True, layers="10:").explore()"""
CAPITALS = {
    "clean": "The capital of France is",
    "corrupt": "The capital of Italy is",
    "answer": "Paris",
    "wrong": "Rome",
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("lab")


@pytest.fixture(scope="module")
def address(home):
    token, own = secrets.token_hex(), home / "jupyter"
    folders = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    flags = ["--no-browser", "--allow-root", "--ip=127.0.0.1", f"--IdentityProvider.token={token}"]
    server = subprocess.Popen(
        [sys.executable, "-m", "jupyterlab", *flags, *OFFLINE],
        cwd=home,
        env={**os.environ, **dict.fromkeys(folders, str(own))},
    )
    try:
        while not list(own.glob("jpserver-*-open.html")):
            assert server.poll() is None, "JupyterLab did not start"
            time.sleep(0.2)
        (record,) = own.glob("jpserver-*.json")
        yield json.loads(record.read_text())["url"] + "lab/tree/a.ipynb?token=" + token
    finally:
        server.terminate()
        server.wait()


@pytest.fixture(scope="module")
def notebook(browser, address, home, model_folder):
    """One kernel serves every test, since it takes long to start."""
    sources = SOURCE.format(model=str(model_folder), rows=ROWS), STATE, ON_IOI
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    cells = list(map(nbformat.v4.new_code_cell, sources))
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), home / "a.ipynb")
    page = browser.new_page(viewport={"width": 1500, "height": 900})
    page.set_default_timeout(PATIENCE)
    expect.set_options(timeout=PATIENCE)
    page.goto(address)
    # Running a cell before the kernel is attached opens a dialog that asks for one.
    expect(page.get_by_text("Python 3 (ipykernel) | Idle")).to_be_visible()
    return page


def run(page, cell):
    # JupyterLab drops keys, and moves the focus, while it is still starting.
    prompt = page.locator(".jp-InputPrompt").nth(cell)
    before = prompt.inner_text()
    for _ in range(30):
        page.locator(".jp-Notebook .cm-content").nth(cell).click()
        page.keyboard.press("Control+Enter")
        with contextlib.suppress(AssertionError):
            expect(prompt).not_to_have_text(before, timeout=4000)
            return expect(prompt).not_to_have_text("[*]:")
    pytest.fail("JupyterLab did not run the cell")


@pytest.fixture
def ui(notebook):
    """A new explorer."""
    page = notebook
    page.set_viewport_size({"width": 1500, "height": 900})
    run(page, 0)
    root = page.locator(".mk-explorer")
    expect(root.locator("[data-cell]").first).to_be_visible()

    def settled():
        expect(page.locator('.mk-explorer[data-status="ready"]')).to_be_visible()

    def choose(name, value):
        root.locator(f"select[name={name}]").select_option(value)
        settled()

    def square(index):
        return root.locator(f'[data-cell="{index}"]')

    return SimpleNamespace(
        page=page, find=root.locator, square=square, choose=choose, settled=settled
    )


def test_the_numbers_on_screen_are_those_of_patch(ui, model):
    expected, find = mk.patch(model, ROWS), ui.find
    width = expected.values.shape[1]
    first, second = (1, width - 5), (2, width - 1)
    ui.square(expected.grid.index(first)).hover()
    row = expected.table.iloc[expected.grid.index(first)]
    expect(find(".mk-tip")).to_contain_text(f"{cell_text(row.low)} to {cell_text(row.high)}")
    ui.square(expected.grid.index(first)).click()
    expect(find(".mk-effect")).to_have_text(cell_text(expected.values[first]))
    on_screen = find(".mk-pairs td:nth-child(5)").all_inner_texts()
    assert list(map(float, on_screen)) == pytest.approx(expected.per_pair[:, *first], abs=1e-3)
    preserved = f"{expected.confusion(*first).preserved} preserved"
    expect(find('[data-count="preserved"]')).to_have_text(preserved)
    # When denoising, it is the corrupt prompt that was run.
    expect(find(".mk-prompt")).to_have_text(
        "The corrupt run: " + ROWS[0]["corrupt"].replace("\n", "↵")
    )

    ui.square(expected.grid.index(second)).click(modifiers=["Shift"])
    expect(find(".mk-effect")).to_have_text(cell_text(expected.patch([first, second]).effect))
    assert find(".mk-top code").count() == 10
    ticks = find(".mk-figure svg text").all_text_contents()
    assert "<s> 0" in ticks and f"␣to {width - 1}" in ticks
    run(ui.page, 1)
    expect(ui.page.locator(".jp-OutputArea-output").last).to_contain_text(str([first, second]))

    ui.square(width - 5).click()  # the name that differs, in the embedding: it restores every pair
    expect(find(".mk-pairs td:nth-child(7)")).to_have_text(["1.000"] * 3)
    expect(find(".mk-each")).to_contain_text("its own gap")


def test_the_editor_maps_ones_own_pair_keeps_its_text_and_shows_errors_in_view(ui, model):
    find = ui.find
    find("summary").click()
    for name, text in OWN.items():
        find(f"textarea[name={name}]").first.click()
        ui.page.keyboard.press("Control+a")
        ui.page.keyboard.type(text)
    ui.choose("mode", "noise")
    expect(find("textarea[name=clean]").first).to_have_value(OWN["clean"])
    find("text=Patch these prompts").click()
    expect(find(".mk-caption")).to_contain_text("n = 1 pair.")
    expected = mk.patch(model, [OWN], mode="noise")
    assert find(".mk-foot text").all_text_contents()[1] == "␣cat 1"
    ui.square(5).click()
    expect(find(".mk-effect")).to_have_text(cell_text(expected.values[1, 1]))

    find("text=Add a pair").click()
    for text in (OWN["clean"], OWN["clean"], "mat", "bag"):
        ui.page.keyboard.type(text)
        ui.page.keyboard.press("Tab")
    find("text=Patch these prompts").click()
    expect(find(".mk-editor-status")).to_contain_text("Row 4: The clean and the corrupted")
    expect(find(".mk-editor-status")).to_be_in_viewport()
    find('[aria-label="Remove this pair"]').last.click()
    find("text=Tick all").click()
    find("text=Patch these prompts").click()
    expect(find(".mk-caption")).to_contain_text("n = 3 pairs")


def test_the_editor_numbers_rows_keeps_a_corruption_and_outlives_a_reload(ui):
    find = ui.find
    ui.choose("corruption", "zero")
    find("summary").click()
    find("textarea[name=answer]").nth(2).fill(" ")
    find("text=Patch these prompts").click()
    expect(find(".mk-editor-status")).to_contain_text('Row 3: "answer" is only white space')
    expect(find(".mk-wrong td").first).to_have_text("3")
    for name, text in OWN.items():
        find(f"textarea[name={name}]").nth(2).fill(text)
    find("text=Patch these prompts").click()
    expect(find(".mk-caption")).to_contain_text("n = 1 pair.")
    expect(find("select[name=corruption]")).to_have_value("zero")
    ui.page.keyboard.press("Escape")
    ui.page.get_by_role("button", name="Save and create checkpoint").click()
    expect(ui.page.locator(".jp-mod-dirty")).to_have_count(0)
    ui.page.reload()
    find("summary").click()
    expect(find("textarea[name=clean]").nth(2)).to_have_value(OWN["clean"])
    expect(find("text=1 of 3 pairs are ticked")).to_be_visible()


def test_a_walk_down_a_menu_makes_one_map_and_enter_exports(ui, home):
    (home / "slow").touch()
    for _ in range(5):
        ui.find("select[name=site]").press("ArrowDown")
    expect(ui.find("progress")).to_be_visible()
    (home / "slow").unlink()
    ui.settled()
    expect(ui.find("select[name=site]")).to_have_value("head")
    ui.find("input[name=file]").fill("walked.csv")
    ui.find("input[name=file]").press("Enter")
    expect(ui.find(".mk-status")).to_have_text("Saved walked.csv")
    run(ui.page, 1)
    expect(ui.page.locator(".jp-OutputArea").nth(1)).to_contain_text("2 maps")


def test_a_click_on_the_old_map_is_ignored_while_a_new_one_is_made(ui, home):
    (home / "slow").touch()
    ui.find("select[name=site]").select_option("head")
    ui.square(2).click()
    (home / "slow").unlink()
    expect(ui.find("[data-cell]")).to_have_count(12)
    ui.settled()
    assert ui.find(".mk-outlines rect").count() == ui.find(".mk-effect").count() == 0
    ui.square(6).click()
    expect(ui.find(".mk-head")).to_contain_text("Head 1.2 on pair 0")
    expect(ui.find(".mk-shaded")).to_have_count(2)


def test_two_exports_make_two_files_with_the_selection(ui, home):
    ui.find("input[name=file]").fill("mine.svg")
    ui.square(ui.find("[data-cell]").count() - 1).click()
    effect = ui.find(".mk-effect").inner_text()
    ui.find("text=Export").click()
    expect(ui.find(".mk-status")).to_have_text("Saved mine.svg")
    ui.choose("mode", "noise")
    ui.find("text=Export").click()
    expect(ui.find(".mk-status")).to_have_text("Saved mine-2.svg")
    first, second = ((home / name).read_text() for name in ("mine.svg", "mine-2.svg"))
    assert effect in first and "outlined" in first and "#e69f00" in first
    assert "denoising" in first and "denoising" not in second


def test_keys_go_to_the_explorer_and_not_to_jupyter(ui):
    page, site = ui.page, ui.find("select[name=site]")
    ui.find("select[name=by]").focus()
    page.keyboard.press("Shift+Tab")
    for key, value in (("m", "mlp_out"), ("ArrowDown", "head")):
        page.keyboard.press(key)
        expect(ui.find(".mk-figure > b")).to_have_text(value)
        ui.settled()
        expect(site).to_be_focused()
    ui.square(5).click()
    page.keyboard.press("b")
    page.keyboard.press("ArrowRight")
    expect(ui.find(".mk-detail > b")).to_contain_text("(1, 2)")
    expect(ui.find(".mk-grid")).to_have_css("outline-style", "solid")
    assert page.locator(".jp-CodeCell").count() == page.locator(".jp-Cell").count() == 3


@pytest.mark.parametrize("width", [700, 390])
def test_labels_and_the_hover_box_stay_in_view_in_a_narrow_window(ui, width):
    ui.choose("site", "head")
    ui.choose("by", "head,position")
    ui.page.set_viewport_size({"width": width, "height": 420})
    if ui.page.locator("#filebrowser").is_visible():
        ui.page.locator('.lm-TabBar-tab[data-id="filebrowser"].lm-mod-current').click()
    last = ui.find(".mk-foot text").count() - 1
    ui.find(".mk-grid").evaluate(
        "grid => { grid.scrollIntoView({block: 'center'}); grid.scrollLeft = grid.scrollWidth }"
    )
    box = ui.square(last).bounding_box()  # in Firefox, `hover` would scroll the page again
    ui.page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    for part in (ui.find(".mk-tip"), ui.find(".mk-side text").first, ui.find(".mk-foot text").last):
        expect(part).to_be_in_viewport(ratio=0.9, timeout=5000)


@pytest.mark.real
def test_a_pair_of_ones_own_can_be_added_to_the_built_in_task(ui, gpt2):
    run(ui.page, 2)
    expect(ui.find(".mk-caption")).to_contain_text("n = 8 pairs")
    ui.find("text=Edit the prompts").click()
    ui.find("text=Add a pair").click()
    for text in CAPITALS.values():
        ui.page.keyboard.type(text)
        ui.page.keyboard.press("Tab")
    ui.find("text=Patch these prompts").click()
    expect(ui.find(".mk-caption")).to_contain_text("n = 1 pair.")
    expected = mk.patch(gpt2, [CAPITALS], bos=True, layers="10:")
    ui.square(5).click()
    expect(ui.find(".mk-effect")).to_have_text(cell_text(expected.values[0, 5]))
    ui.find("text=Tick all").click()
    ui.find("text=Patch these prompts").click()
    expect(ui.find(".mk-caption")).to_contain_text("n = 9 pairs")
    ui.page.get_by_role("menuitem", name="Edit", exact=True).click()
    ui.page.locator('.lm-Menu [data-command="editmenu:clear-all"]').click()


def test_a_kernel_that_was_shut_down_is_reported(ui):
    """This one comes last."""
    ui.page.get_by_role("menuitem", name="Kernel").click()
    ui.page.locator('.lm-Menu [data-command="kernelmenu:shutdown"]').click()
    expect(ui.page.get_by_text("No Kernel").first).to_be_visible()
    ui.square(3).click()
    ui.find("select[name=mode]").select_option("noise")
    expect(ui.find(".mk-status")).to_contain_text("The kernel does not answer")
    expect(ui.find("select[name=mode]")).to_have_value("denoise")
    assert ui.find(".mk-outlines rect, .mk-pending rect").count() == 0
