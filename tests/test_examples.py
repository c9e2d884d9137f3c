"""Every example that a reader might copy is run: docs, recipes and notebooks."""

import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

import mechkit as mk
from mechkit.cli import every_command
from mechkit.hooks import loading
from mechkit.ladder.study.file import STUDIES, read_study
from tools import reference, release
from tools.notebooks import execute
from tools.pictures import AFTER

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("experiments/*/*.md")])
MANUAL = [page for page in PAGES if "experiments" not in page.relative_to(ROOT).parts]
RECIPES = sorted(
    file for name in ("hooks", "probes", "patching") for file in ROOT.glob(f"{name}/*.py")
)
RELEASED = json.loads(release.KEPT.read_text())
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
# What these call is run by a guide or by another recipe too.
LONG = {
    "trait.py",
    "fine_tune.py",
    "ioi_circuit.ipynb",
    "paper_figures.ipynb",
    "one_transcript.ipynb",
}


def name(path):
    return str(path.relative_to(ROOT))


def marked(files):
    return [pytest.param(file, marks=[pytest.mark.long] * (file.name in LONG)) for file in files]


def execute_example(example, namespace):
    """From a file, since nnsight reads the source of a trace."""
    file = Path(f"example_{abs(hash(example))}.py").resolve()
    file.write_text(example)
    exec(compile(example, file, "exec"), namespace)


def examples(page):
    return release.examples(page.read_text())


@pytest.fixture
def reader(tmp_path, monkeypatch, load_once):
    """An empty folder, in which a model that is asked for by name alone is loaded only once."""

    def load(model, **options):
        return (
            load_once(model)
            if isinstance(model, str) and not options
            else loading.load(model, **options)
        )

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(mk, "load", load)
    return tmp_path


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), flags=re.M | re.S)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "")
    return [shlex.split(line, comments=True) for line in re.findall(r"\bmechkit (.*)", lines)]


def run_recipe(recipe, capsys):
    runpy.run_path(str(recipe), run_name="__main__")
    assert capsys.readouterr().out.strip()
    assert re.search(r"^ *assert ", recipe.read_text(), flags=re.M), "It must check its own claim."


@pytest.mark.real
@pytest.mark.parametrize("page", [p for p in MANUAL if examples(p) or commands(p)], ids=name)
def test_a_pages_examples_run_and_print_what_it_shows(page, reader, capsys, cli):
    """An example fails by raising, or by an output that is not the one right below it."""
    namespace = {"__name__": "__main__"}
    if page in AFTER:
        run_recipe(AFTER[page], capsys)
    for example in examples(page):
        capsys.readouterr()
        execute_example(example, namespace)
        if shown := re.search(
            rf"{re.escape(example)}```\n```text\n(.*?)```", page.read_text(), re.S
        ):
            printed = words_and_numbers(capsys.readouterr().out)
            assert printed == pytest.approx(words_and_numbers(shown[1]), abs=0.005)
    for command, *arguments in commands(page):
        if command == "run":  # that takes minutes, so test_starter.py runs it on a tiny model
            every_command()["run"].built().make_context("run", list(arguments))
            command, arguments = "check", arguments[:1] or [STUDIES / "starter"]
        assert (done := cli(command, *arguments)).code == 0, done.err


def words_and_numbers(text):
    parts = re.split(r"\s*(-?\d+\.?\d*)\s*|\s+", text)
    return [float(part) if re.match(r"-?\d", part) else part for part in parts if part]


def changed_since_the_release():
    """Examples that a page still begins with are run by the test above."""
    for page, then in RELEASED["examples"].items():
        if not (ROOT / page).exists() or examples(ROOT / page)[: len(then)] != then:
            yield page


@pytest.mark.real
@pytest.mark.parametrize("page", list(changed_since_the_release()))
def test_the_released_examples_still_run(page, reader):
    namespace = {"__name__": "__main__"}
    for example in RELEASED["examples"][page]:
        execute_example(example, namespace)


def test_the_released_commands_are_still_understood():
    assert RELEASED["commands"]
    for line in RELEASED["commands"]:
        _, command, *arguments = shlex.split(re.split(r" [|>&]", line)[0], comments=True)
        every_command()[command].built().make_context(command, arguments)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_every_block_is_of_a_kind_that_is_run_or_is_output(page):
    fences = re.findall(r"^[ >]*(?:```+|~~~+)(.*)", page.read_text(), flags=re.M)
    assert set(fences[::2]) <= {"python", "sh", "yaml", "text"}


@pytest.mark.parametrize("page", [page for page in MANUAL if blocks(page, "yaml")], ids=name)
def test_the_keys_that_a_page_shows_make_a_study(page, tmp_path):
    shutil.copy(STUDIES / "starter/items.csv", tmp_path)
    least = yaml.safe_load(blocks(ROOT / "docs/study-file.md", "yaml")[0])
    for block in blocks(page, "yaml"):
        rest = {key: value for key, value in least.items() if key not in yaml.safe_load(block)}
        (tmp_path / "study.yaml").write_text(block + (yaml.safe_dump(rest) if rest else ""))
        assert read_study(tmp_path / "study.yaml").model_fields_set >= set(yaml.safe_load(block))


def test_there_are_examples_of_every_kind():
    """With none found, the tests of them would be skipped, and pass."""
    assert examples(ROOT / "README.md") and RECIPES and NOTEBOOKS


@pytest.mark.real
@pytest.mark.parametrize("recipe", marked(r for r in RECIPES if r not in AFTER.values()), ids=name)
def test_a_recipe_runs_and_shows_something(recipe, reader, capsys):
    run_recipe(recipe, capsys)


@pytest.mark.real
@pytest.mark.parametrize("notebook", marked(NOTEBOOKS), ids=name)
def test_a_notebook_runs_and_shows_figures(notebook, reader):
    """In this process, where the model is loaded. The explorer's test has a real kernel."""
    from IPython.core.formatters import DisplayFormatter

    ran = execute(json.loads(notebook.read_text())["cells"], quick=True)
    shown = [DisplayFormatter().format(value)[0] for *_, value in ran if value is not None]
    assert any("<img" in data.get("text/html", "") for data in shown)


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=name)
def test_a_notebook_can_be_read_unrun_and_is_small(notebook):
    assert "image/png" in notebook.read_text() and notebook.stat().st_size < 500_000


def test_the_reference_is_that_of_the_source_and_every_recipe_is_listed():
    for file, content in reference.pages().items():
        assert file.read_text() == content, "Run `python -m tools.reference`."
    index = (ROOT / "docs" / "recipes.md").read_text()
    assert [name(file) for file in (*RECIPES, *NOTEBOOKS) if name(file) not in index] == []


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_a_pages_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), flags=re.M)
            slugs = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
            assert anchor in slugs or slugs.count(anchor.removesuffix("-1")) > 1
