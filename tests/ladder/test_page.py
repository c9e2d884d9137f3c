"""report.html in a browser, for a study whose edit works and does harm."""

import json
import re
import shutil
import subprocess
from dataclasses import replace

import pandas as pd
import pytest

import mechkit as mk
from benchmarks.calibration.edits import write_study
from benchmarks.calibration.network import Wiring
from mechkit.ladder.report.page import render_page

HYPOTHESIS, TASK = (
    "Being told to try makes the model use what it knows.",
    "Name the word's partner.",
)
SCREENS = [(1280, 720), (390, 844)]


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    home = tmp_path_factory.mktemp("page")
    wiring = Wiring(spread=1.5, refuse=0.3)
    model = write_study(home, wiring, 0, "requests", hypothesis=HYPOTHESIS, task=TASK)
    mk.run(home, out=home / "out", model=model)
    return home / "out"


def opened(browser, out, width=1280, height=720):
    page = browser.new_page(offline=True, viewport={"width": width, "height": height})
    page.goto((out / "report.html").as_uri())
    return page


def unfold(page):
    page.eval_on_selector_all("details", "all => all.forEach(one => one.open = true)")


@pytest.mark.parametrize("screen", SCREENS)
def test_the_first_screen_says_what_was_tested_and_what_was_found(browser, out, screen):
    page = opened(browser, out, *screen)
    header = page.locator("header")
    assert header.bounding_box()["y"] + header.bounding_box()["height"] <= screen[1]
    for words in (HYPOTHESIS, TASK, mk.open(out).claim, "try items0", "idle items0"):
        assert words in header.inner_text()
    claim = page.inner_text("#claim")
    assert len(re.findall(r"\.(?: |$)", claim)) == 2 and "does harm: accuracy on refusal" in claim


def test_nothing_runs_past_a_phones_edge(browser, out):
    page = opened(browser, out, *SCREENS[1])
    unfold(page)
    assert page.evaluate("document.documentElement.scrollWidth") <= SCREENS[1][0]


def test_each_rung_opens_with_a_question_an_answer_and_at_most_one_picture(browser, out):
    page = opened(browser, out)
    for rung in page.locator("section.rung").all():
        assert (
            rung.locator("h3").inner_text().endswith("?") and rung.locator(".answer").is_visible()
        )
        assert (
            rung.locator("img:visible").count() <= 1 and not rung.locator("table:visible").count()
        )
    assert page.locator("img:visible").count() == 5  # rung 4 has nothing unseen to show
    page.eval_on_selector_all(".rung details", "all => all.forEach(one => one.open = true)")
    assert not re.findall(r"\w+_\w+", page.inner_text("body"))


def test_the_page_says_what_verdicts_json_says(browser, out):
    page = opened(browser, out)
    unfold(page)
    for verdict in json.loads((out / "verdicts.json").read_text()):
        rung = page.locator(f"#rung-{verdict['rung']}")
        assert rung.locator(".badge").inner_text() == verdict["verdict"].replace("_", " ")
        assert rung.locator(".reason").inner_text() == verdict["reason"]
        assert rung.locator(".warning").all_inner_texts() == verdict["warnings"]
        assert verdict.get("link", {}).get("reason", "") in rung.inner_text()


def test_a_count_leads_to_its_items_which_sort_and_search_by_keyboard(browser, out):
    page, judged = opened(browser, out), mk.open(out / "intervention").table
    corrected = judged[judged["change"] == "corrected"].sort_values("margin_after")
    listed = page.locator("#rung-5 .items").first
    assert listed.locator("summary").inner_text() == f"{len(corrected)} corrected"
    assert f"corrected {len(corrected)} of" in page.inner_text("#rung-5 .answer")
    listed.locator("summary").press("Enter")
    listed.get_by_role("button", name="margin after").press("Enter")
    after = list(map(float, listed.locator("td:last-child").all_inner_texts()))
    assert after == sorted(after) == pytest.approx(list(corrected["margin_after"]), rel=0.01)
    wanted = max(corrected["prompt"], key=len)
    listed.get_by_role("searchbox").press_sequentially(wanted.upper())
    assert listed.locator("td:first-child:visible").all_inner_texts() == [wanted]

    battery = mk.open(out / "battery.refusal").table.query("answer == 'yes'")
    lost = (battery["correct_before"] & ~battery["correct_after"]).sum()
    assert f'{lost} lost on refusal ("yes" items)' in page.inner_text("#rung-6")


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs poppler")
def test_in_print_the_tests_are_unfolded_and_the_long_lists_are_not(browser, out, tmp_path):
    opened(browser, out).pdf(path=tmp_path / "report.pdf", format="A4")
    printed = subprocess.check_output(["pdftotext", tmp_path / "report.pdf", "-"], text=True)
    assert HYPOTHESIS in printed.split("\f")[0] and printed.count("\f") <= 12
    assert "The confusion table" in printed and "items100" not in printed


def test_it_says_only_what_was_tested_and_heads_every_column(browser, out):
    unfold(page := opened(browser, out))
    assert page.inner_text("#rung-4 h3") == "Does that hold on material that the probe never saw?"
    report = mk.open(out)
    rungs = [*report.rungs]
    rungs[3] = rungs[3].beside({"Axes": pd.DataFrame({"axis": ['the paraphrase "short"']})})
    assert "hold on the paraphrase &#34;short&#34;?" in render_page(replace(report, rungs=rungs))
    headings = page.locator("#rung-5 th").all_inner_texts()
    assert {"before, 95% low", "after, 95% high", "mean of the first 8 placebos"} <= set(headings)
    assert not {"from", "to"} & set(headings)
    assert not re.search(
        r"\b0 permutations|add [\d.]+ of|from (\S+) to \1\b", page.inner_text("main")
    )


def test_a_filter_is_stated_in_print_and_a_wide_table_says_that_it_scrolls(browser, out):
    unfold(page := opened(browser, out, 390))
    cue = page.locator("#rung-5 .tests .cue:visible").first
    assert "sideways" in cue.inner_text()
    listed = page.locator("#rung-5 .items").first
    listed.get_by_role("searchbox").fill("items1")
    page.emulate_media(media="print")
    assert 'those that hold "items1"' in listed.locator("output:visible").inner_text()
    assert not cue.count()
