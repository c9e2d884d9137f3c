"""The commands follow from the verbs, and readers are shown nothing but what is public."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import mechkit as mk
from mechkit.cli import JOBS, every_command
from mechkit.declarations import verbs
from tools.reference import PUBLIC

ROOT = Path(__file__).parent.parent
SHOWN = ("README.md", "docs/*.md", "experiments/*/*.md", "notebooks/*.ipynb")
RECIPES = ("hooks/*.py", "probes/*.py", "patching/*.py")
COMMANDS = {name: command.built() for name, command in every_command().items()}


def flags_of(command):
    return {flag for p in COMMANDS[command].params for flag in p.opts + p.secondary_opts}


@pytest.mark.parametrize(
    "name", sorted(name for name in COMMANDS if hasattr(mk, name.replace("-", "_")))
)
def test_every_option_of_a_verb_has_a_flag(name):
    if inspect.ismodule(verb := getattr(mk, name.replace("-", "_"))):
        verb = verb.separation
    optional = [p for p in inspect.signature(verb).parameters.values() if p.default is not p.empty]
    offered = {p.name for p in COMMANDS[name].params}
    assert {p.name for p in optional} - offered <= {"cells", "judge", "judged"}  # these are objects


@pytest.mark.parametrize("name", sorted(COMMANDS))
def test_every_flag_is_described(name):
    assert [p.name for p in COMMANDS[name].params if len(p.help.partition("[")[0]) < 8] == []


def test_the_help_lists_every_command_under_its_job_and_imports_nothing_heavy():
    code = (
        "import sys; from mechkit.cli import app; app(['--help'], standalone_mode=False); "
        "assert not {'numpy', 'pandas', 'torch'} & set(sys.modules)"
    )
    shown = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    sections = dict(re.findall(r"^(\w.*):\n((?:  .*\n)+)", shown.stdout, flags=re.M))
    assert list(sections) == ["Options", *JOBS]
    for name, (_, job) in verbs().items():
        assert f"  {name.replace('_', '-')}  " in sections[job]


def test_every_command_that_readers_are_shown_has_its_flags():
    text = "\n".join(file.read_text() for pattern in SHOWN for file in ROOT.glob(pattern))
    shown = re.findall(r"(?:^|`)mechkit ([\w-]+)((?:[^\n`#\\]|\\\n)*)(?:`|$|#)", text, flags=re.M)
    shown = [(name, rest) for name, rest in shown if " --" in rest and name in COMMANDS]
    assert shown
    for name, rest in shown:
        assert set(re.findall(r" (--[\w-]+)", rest)) <= {"--help", *flags_of(name)}, name + rest


def test_readers_are_told_to_import_only_what_is_public():
    public = {f"{module.__name__}.{name}" for module, names in PUBLIC.items() for name in names}
    for file in (
        file for pattern in (*SHOWN, *RECIPES, "experiments/**/*.py") for file in ROOT.glob(pattern)
    ):
        text = file.read_text()
        imports = re.findall(r"from (mechkit[\w.]*) import \(?\s*(\w+(?:,\s+\w+)*)", text)
        used = {
            f"{module}.{name.split()[0]}" for module, names in imports for name in names.split(",")
        }
        used |= {f"mechkit.{name}" for name in re.findall(r"\bmk\.(\w+)", text)}
        if file.name != "architecture.md":  # it is for those who change mechkit
            assert used <= public, f"{file.relative_to(ROOT)} uses {used - public}"


def test_no_two_classes_share_a_name():
    trees = (ast.parse(file.read_text()) for file in ROOT.glob("mechkit/**/*.py"))
    names = [node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)]
    assert sorted({name for name in names if names.count(name) > 1}) == []
