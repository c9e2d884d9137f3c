"""The explorer in real JupyterLab, driven by Chromium on loopback."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import time

import pytest

import mechkit as mk

playwright = pytest.importorskip("playwright.sync_api")
nbformat = pytest.importorskip("nbformat")
expect = playwright.expect

BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "chrome"])), None)
pytestmark = [
    pytest.mark.skipif(BROWSER is None, reason="needs Chromium on PATH"),
    pytest.mark.slow,
]

AWKWARD = "<s><b>x</b></script>$5 or $6\n=1+1 "
PATIENCE = 120_000  # milliseconds; the kernel imports torch
OFFLINE = [
    "--LabApp.news_url=",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
]


@pytest.fixture
def lab(tmp_path):
    """The address of a notebook in `tmp_path`, with a place for its name."""
    token, home = secrets.token_hex(), tmp_path / "jupyter"
    folders = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    flags = ["--no-browser", "--allow-root", "--ip=127.0.0.1", f"--IdentityProvider.token={token}"]
    server = subprocess.Popen(
        [sys.executable, "-m", "jupyterlab", *flags, *OFFLINE],
        cwd=tmp_path,
        env={**os.environ, **dict.fromkeys(folders, str(home))},
    )
    try:
        while not (started := list(home.glob("jpserver-*-open.html"))):
            assert server.poll() is None, "JupyterLab did not start"
            time.sleep(0.2)
        (record,) = started[0].parent.glob("jpserver-*.json")
        yield json.loads(record.read_text())["url"] + "lab/tree/{}?token=" + token
    finally:
        server.terminate()
        server.wait()


@pytest.fixture
def page():
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=BROWSER)
        page = browser.new_page(viewport={"width": 1500, "height": 1100})
        page.set_default_timeout(PATIENCE)
        expect.set_options(timeout=PATIENCE)
        yield page
        browser.close()


def test_the_numbers_on_screen_are_those_of_patch(lab, page, model_folder, pairs, tmp_path):
    rows = pairs.assign(clean=AWKWARD + pairs.clean, corrupt=AWKWARD + pairs.corrupt)
    source = (
        f"import mechkit as mk\nrows = {rows.to_dict('records')!r}\n"
        f"explorer = mk.patch({str(model_folder)!r}, rows).explore()\nexplorer"
    )
    cells = [nbformat.v4.new_code_cell(code) for code in (source, "explorer.selection")]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), tmp_path / "a.ipynb")
    expected = mk.patch(model_folder, rows)
    width = expected.values.shape[1]
    first, second = (1, width - 5), (2, width - 1)

    def run(cell):
        # JupyterLab drops keys, and moves the focus, while it is still starting.
        prompt = page.locator(".jp-InputPrompt").nth(cell)
        for _ in range(30):
            page.locator(".jp-Notebook .cm-content").nth(cell).click()
            page.keyboard.press("Control+Enter")
            with contextlib.suppress(AssertionError):
                return expect(prompt).not_to_have_text("[ ]:", timeout=4000)
        pytest.fail("JupyterLab did not run the cell")

    def square(layer, position):
        return page.locator(f'.mk-explorer [data-cell="{layer * width + position}"]')

    page.goto(lab.format("a.ipynb"))
    # Running a cell before the kernel is attached opens a dialog that asks for one.
    expect(page.get_by_text("Python 3 (ipykernel) | Idle")).to_be_visible()
    run(0)

    square(*first).hover()
    row = expected.table.iloc[expected.grid.index(first)]
    expect(page.locator(".mk-tip")).to_contain_text(f"{row.low:.3f} to {row.high:.3f}")
    square(*first).click()
    expect(page.locator(".mk-effect")).to_have_text(f"{expected.values[first]:.3f}")
    on_screen = page.locator(".mk-pairs td:nth-child(5)").all_inner_texts()
    assert list(map(float, on_screen)) == pytest.approx(expected.per_pair[:, *first], abs=1e-3)
    preserved = f"{expected.confusion(*first).preserved} preserved"
    expect(page.locator('[data-count="preserved"]')).to_have_text(preserved)

    square(*second).click(modifiers=["Shift"])
    together = expected.patch([first, second])
    expect(page.locator(".mk-effect")).to_have_text(f"{together.effect:.3f}")
    assert page.locator(".mk-top code").count() == 10

    ticks = page.locator(".mk-figure svg text").all_text_contents()
    assert "<s> 0" in ticks and f"␣to {width - 1}" in ticks and f"␣to {width - 9}" in ticks
    expect(page.locator(".mk-prompt")).to_contain_text(AWKWARD.replace("\n", "↵"))

    run(1)
    expect(page.locator(".jp-OutputArea-output").last).to_contain_text(str([first, second]))

    page.locator(".mk-explorer select[name=site]").select_option("head")
    expect(page.locator(".mk-explorer [data-cell]")).to_have_count(12)
    page.get_by_text("Edit the prompts").click()
    page.locator("textarea[name=corrupt]").first.fill(rows.clean[0])
    page.get_by_role("button", name="Patch these prompts").click()
    expect(page.locator(".mk-status")).to_contain_text("Row 1: The clean and the corrupted")
    page.locator(".mk-explorer").get_by_role("button", name="Export").click()
    expect(page.locator(".mk-status")).to_have_text("Saved patch_map.pdf")
    assert (tmp_path / "patch_map.pdf").read_bytes().startswith(b"%PDF")
