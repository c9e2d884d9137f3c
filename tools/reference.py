"""Write docs/api.md and docs/commands.md from the source: python -m tools.reference"""

import inspect
import re
import textwrap
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import typer

import mechkit as mk
from mechkit.cli import app
from tests.interface import MODULES, PIN

DOCS = Path(__file__).parents[1] / "docs"
NOTE = "`python -m tools.reference` writes this page from the source."
SHARED = ("ModelFlags", "FramingFlags", "OutputFlags")


def api() -> Iterator[str]:
    yield "# API reference\n\nEvery public name, after `import mechkit as mk`."
    yield f"{NOTE} In the examples, `model` is GPT-2."
    pinned = set(PIN.read_text().splitlines())
    for module in map(import_module, MODULES):
        prefix = module.__name__.replace("mechkit", "mk")
        yield f"## {prefix}"
        for name in sorted(module.__all__, key=lambda name: (name[0].isupper(), name)):
            value = getattr(module, name)
            path = (
                f"result {value.kind}"
                if hasattr(value, "chart") and value is not mk.Result
                else f"{module.__name__}.{name}"
            )
            path = {mk.Result: "result", mk.HookedModel: "model"}.get(value, path)
            yield f"### {prefix}.{name}"
            if any(line.startswith(f"{module.__name__}.{name} takes") for line in pinned):
                yield _call(f"{prefix}.{name}", value)
            yield from _described(value)
            members = (
                re.fullmatch(rf"{re.escape(path)}\.(\w+)(?:\(\))?", line) for line in sorted(pinned)
            )
            yield "\n".join(_member(value, found[1]) for found in members if found)


def _signature(value: Any) -> str:
    own = inspect.signature(value)
    bare = [p.replace(annotation=p.empty) for p in own.parameters.values() if p.name != "self"]
    return str(own.replace(parameters=bare, return_annotation=own.empty))


def _call(name: str, value: Any) -> str:
    return f"```text\n{textwrap.fill(name + _signature(value), 92, subsequent_indent='    ')}\n```"


def _described(value: Any) -> Iterator[str]:
    """A docstring's paragraphs, with its arguments as a table and its example as code."""
    text, *sections = re.split(
        r"^(Args|Example|Raises|Returns):\n", inspect.getdoc(value) or "", flags=re.M
    )
    yield _escaped(text.strip())
    for title, body in zip(sections[::2], map(textwrap.dedent, sections[1::2]), strict=True):
        if title == "Example":
            yield f"```text\n{body.strip()}\n```"
        else:
            rows = (
                " ".join(own.split()).partition(": ") for own in re.split(r"\n(?=\S)", body.strip())
            )
            yield _table("Argument" if title == "Args" else title, [(a, b) for a, _, b in rows])


def _member(owner: Any, name: str) -> str:
    member = inspect.getattr_static(owner, name, None)
    member = getattr(member, "fget", None) or getattr(member, "func", None) or member
    routine = inspect.isroutine(getattr(owner, name, None))
    told = inspect.getdoc(member) if inspect.isroutine(member) else None
    first = f": {_escaped(' '.join(told.split(chr(10) * 2)[0].split()))}" if told else ""
    return f"- `{name}{_signature(getattr(owner, name)) if routine else ''}`{first}"


def commands() -> Iterator[str]:
    every = typer.main.get_command(app).commands
    shared = [
        field
        for name in SHARED
        for field in vars(import_module("mechkit.cli.flags.common"))[name].__dataclass_fields__
    ]
    yield f"# Command reference\n\nEach command says the same under `--help`. {NOTE}"
    yield "## Flags that many commands take"
    common = [p for p in every["patch"].params if p.name in shared]
    yield _table("Flag", list(map(_flag, common)))
    for name, command in every.items():
        arguments = "".join(
            f" {p.name.upper()}" for p in command.params if p.param_type_name == "argument"
        )
        yield f"## mechkit {name}\n\n{_escaped(command.help)}"
        yield f"```text\nmechkit {name}{arguments}\n```"
        same = [p for p in command.params if _flag(p) in map(_flag, common)]
        yield _table("Argument or flag", [_flag(p) for p in command.params if p not in same])
        if same:
            yield f"It also takes {', '.join(f'`{p.opts[0]}`' for p in same)}."


def _flag(p: Any) -> tuple[str, str]:
    name = (
        p.name.upper() if p.param_type_name == "argument" else " / ".join(p.opts + p.secondary_opts)
    )
    default = f" Default: `{p.default}`." * (str(p.default) not in ("None", "", "False"))
    return name, " ".join((p.help or "").split()) + default


def _table(head: str, rows: list[tuple[str, str]]) -> str:
    lines = (f"| `{name}` | {_escaped(told).replace('|', chr(92) + '|')} |" for name, told in rows)
    return "\n".join([f"| {head} | Meaning |", "|---|---|", *lines])


def _escaped(text: str) -> str:
    """Outside code, a bracket such as that of `<v>` would be read as HTML."""
    return re.sub(r"`[^`]*`|<", lambda found: "&lt;" if found[0] == "<" else found[0], text)


def pages() -> dict[Path, str]:
    return {
        DOCS / f"{page.__name__}.md": "\n\n".join(filter(None, page())) + "\n"
        for page in (api, commands)
    }


if __name__ == "__main__":
    for file, content in pages().items():
        file.write_text(content, encoding="utf-8")
