"""What `help()` shows of the public functions is complete, and its examples run."""

import doctest
import inspect
import re

import pytest

import mechkit as mk
from mechkit.data import Prompter
from mechkit.interchange.setup import Setup
from mechkit.options import DEFAULTS, Framing, PatchOptions
from tools import reference
from tools.reference import INTERNAL

PUBLIC = {
    name: getattr(module, name) for module, names in reference.PUBLIC.items() for name in names
}
FUNCTIONS = sorted(name for name, value in PUBLIC.items() if inspect.isfunction(value))
WITH_EXAMPLES = sorted(name for name, value in PUBLIC.items() if ">>>" in (value.__doc__ or ""))


def section(value, title):
    found = re.search(rf"^{title}:\n((?:    .*\n)+)", f"{inspect.getdoc(value)}\n", flags=re.M)
    return found[1] if found else ""


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_says_what_each_argument_is(name):
    function = PUBLIC[name]
    named = set(re.findall(r"^    (\w+): \S", section(function, "Args"), flags=re.M))
    assert named == set(inspect.signature(function).parameters)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_has_an_example_that_calls_it_and_shows_a_result(name):
    examples = doctest.DocTestParser().get_examples(section(PUBLIC[name], "Example"))
    run = [example for example in examples if not example.options.get(doctest.SKIP)]
    assert any(f".{name}(" in example.source for example in run)
    assert any(example.want for example in run)


@pytest.mark.real
@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_an_example_gives_what_it_shows(name, gpt2, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, report = {"mk": mk, "model": gpt2}, []
    test = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, names, name, None, None)
    failed = doctest.DocTestRunner(verbose=False).run(test, out=report.append).failed
    assert not failed, "".join(report)


def test_help_shows_the_keywords_of_patching_and_of_framing():
    parameters = inspect.signature(mk.patch).parameters
    shown = {name: parameters[name].default for name in ("clean", "mode", "bos")}
    assert shown == {"clean": "clean", "mode": None, "bos": None}
    assert {parameters[name].kind for name in shown} == {inspect.Parameter.KEYWORD_ONLY}


def test_no_public_function_or_method_hides_its_keywords():
    classes = filter(inspect.isclass, PUBLIC.values())
    members = [member for cls in classes for member in vars(cls).values()]
    for function in filter(inspect.isfunction, [*PUBLIC.values(), *members]):
        kinds = {parameter.kind for parameter in inspect.signature(function).parameters.values()}
        if function.__name__ not in INTERNAL and not function.__name__.startswith("_"):
            assert inspect.Parameter.VAR_KEYWORD not in kinds, function.__qualname__


def test_the_defaults_that_help_shows_are_the_true_ones(model):
    framing = {name: DEFAULTS.get(name) for name in Framing.__annotations__}
    assert Prompter(model.tokenizer, **framing).describe() == Prompter(model.tokenizer).describe()
    every = {name: DEFAULTS.get(name) for name in PatchOptions.__annotations__}
    assert Setup.of("logit_diff", (), every) == Setup.of("logit_diff", (), {})
