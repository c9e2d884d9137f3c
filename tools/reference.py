"""Write the reference from the source, and figures from benchmarks: python -m tools.reference"""

import inspect
import re
import textwrap
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

import mechkit as mk
from mechkit.cli import app, every_command
from mechkit.options import MEANINGS, Framing, Loading, PairOptions
from tools.measured import filled

DOCS = Path(__file__).parents[1] / "docs"
NOTE = "`python -m tools.reference` writes this page from the source."
PUBLIC = {module: module.__all__ for module in (mk, mk.geometry, mk.patching, mk.grading)} | {
    mk.stats: ["holm", "mean_interval", "sign_flip"],
    mk.scripting: mk.scripting.__all__,
}
# Members that only other parts of mechkit use. What this page does not show is not promised.
INTERNAL = """
    add_note against_null answers apart applying args as_check block_flops by_token can_resume
    capture cell change changed changes_since check_fits closeness coder columns contents contexts
    count described_as details dose_caption drawn effects epoch exclusively extras fields_of find
    first_use fit_patterns flattened fold_probes framed given gradient graph grid group_names
    has_answers has_wrong headline home_layer index label live needs_tokenizer no_areas_because
    not_run not_testable notices of of_mean opened own_layer page paired panel panels places
    positive probes raw record refresh rows_of saying seen settle shown sign stop_tokens stored that
    token_reader too_few toward_model training warnings weak_families with_traceback within
    carried labels names others top_ids top_probabilities
    alike each_writes judged_on limits parts source were_seen
    corruptions fields ids positions removals resampled roles searched
""".split()  # noqa: SIM905
SHARED = {
    name: MEANINGS[name] for name in PairOptions.__annotations__ if name not in ("seed", "edits")
}
CALLED = (mk.Task, mk.Judge, mk.Endpoint, mk.patching.Cell, mk.grading.Choice)
OF_A_MODEL = ("name", "revision", "tokenizer", "width", "n_heads", "context")


def api() -> Iterator[str]:
    yield "# API reference\n\nEvery public name, after `import mechkit as mk`."
    yield f"{NOTE} In the examples, `model` is GPT-2."
    yield f"## Shared keywords\n\n{_table('Argument', list(SHARED.items()))}"
    for module, names in PUBLIC.items():
        prefix = module.__name__.replace("mechkit", "mk")
        yield f"## {prefix}"
        yield "" if module is mk else str(module.__doc__).split("\n\n")[0]
        for name in sorted(names, key=lambda name: (name[0].isupper(), name)):
            if inspect.ismodule(value := getattr(module, name)):
                continue
            yield f"### {prefix}.{name}"
            if inspect.isfunction(value) or _is_called(value):
                yield _call(f"{prefix}.{name}", value)
            yield from _described(value)
            yield _returned(value) if inspect.isfunction(value) else ""
            yield "\n".join(_member(value, member) for member in _members(value))


def _is_called(kind: type) -> bool:
    """Whether users make one themselves."""
    is_edit = issubclass(kind, mk.Edit) and kind is not mk.Edit
    return is_edit or kind in CALLED or _is_chart(kind)


def _is_chart(kind: type) -> bool:
    return kind.__module__ == mk.scripting.Chart.__module__


def _members(value: Any) -> list[str]:
    if not inspect.isclass(value) or _is_chart(value):
        return []
    ours = (base for base in value.__mro__ if base.__module__.startswith("mechkit"))
    names = {
        *(name for base in ours for name in vars(base)),
        *getattr(value, "__dataclass_fields__", ()),
    }
    if value is mk.HookedModel:
        names = {*names, *OF_A_MODEL} - {"cells", "generate", "lens", "run", "weights"}
    if issubclass(value, mk.Result) and value is not mk.Result:
        names -= set(_members(mk.Result))
    return sorted(name for name in names - set(INTERNAL) if not name.startswith("_"))


def _signature(value: Any) -> str:
    own = inspect.signature(value)
    bare = [p.replace(annotation=p.empty) for p in own.parameters.values() if p.name != "self"]
    return str(own.replace(parameters=bare, return_annotation=own.empty))


def _call(name: str, value: Any) -> str:
    return f"```text\n{textwrap.fill(name + _signature(value), 92, subsequent_indent='    ')}\n```"


def _described(value: Any) -> Iterator[str]:
    """A docstring's paragraphs, with its arguments as a table and its example as code."""
    text, *sections = re.split(
        r"^(Args|Example|Notes|Raises|Returns):\n", inspect.getdoc(value) or "", flags=re.M
    )
    yield _escaped(text.strip())
    for title, body in zip(sections[::2], map(textwrap.dedent, sections[1::2]), strict=True):
        if title == "Example":
            yield f"```text\n{body.strip()}\n```"
        elif title == "Notes":
            yield _escaped(body.strip())
        else:
            rows = (
                " ".join(own.split()).partition(": ") for own in re.split(r"\n(?=\S)", body.strip())
            )
            meanings = {name: meaning for name, _, meaning in rows}
            shared = [name for name, meaning in meanings.items() if SHARED.get(name) == meaning]
            own = [(name, meaning) for name, meaning in meanings.items() if name not in shared]
            yield _table("Argument" if title == "Args" else title, own)
            if shared:
                listed = ", ".join(f"`{name}`" for name in shared)
                yield f"It also takes the [shared keywords](#shared-keywords) {listed}."


def _member(owner: Any, name: str) -> str:
    member = inspect.getattr_static(owner, name, None)
    member = getattr(member, "fget", None) or getattr(member, "func", None) or member
    routine = callable(getattr(owner, name, None)) and inspect.isroutine(getattr(owner, name))
    told = inspect.getdoc(member) if inspect.isroutine(member) else None
    if told and owner is mk.Result and re.search("^(Args|Notes):", told, flags=re.M):
        return "\n\n".join([f"\n`{name}(...)`: " + next(parts := _described(member)), *parts, ""])
    first = f": {_escaped(' '.join(told.split(chr(10) * 2)[0].split()))}" if told else ""
    return f"- `{name}{_signature(getattr(owner, name)) if routine else ''}`{first}"


def _linked(page: str) -> str:
    """Each public name that stands in code, outside a block of it, as a link to its entry."""
    anchors, used = {}, Counter[str]()
    for name in re.findall(r"^#+ (mk.*)$", page, re.M):
        slug = name.lower().replace(".", "")
        anchor = f"{slug}-{used[slug]}" if used[slug] else slug
        used[slug] += 1
        short = name.removeprefix("mk.")
        anchors |= dict.fromkeys(
            [name, short] if "." in short or short[0].isupper() else [name], anchor
        )

    def link(found: re.Match[str]) -> str:
        return f"[{found[0]}](#{anchors[found[1]]})" if found[1] in anchors else found[0]

    return re.sub(r"```.*?```|`([\w.]+)(?:\([^`]*\))?`|`[^`]*`", link, page, flags=re.S)


def _returned(function: Any) -> str:
    kind = inspect.signature(function).return_annotation
    name = getattr(kind, "__name__", str(kind))
    homes = (module for module, names in PUBLIC.items() if name in names)
    return next((f"Returns `{m.__name__.replace('mechkit', 'mk')}.{name}`." for m in homes), "")


def commands() -> Iterator[str]:
    every = {name: every_command()[name].built() for name in app.list_commands(click.Context(app))}
    shared = {*Loading.__annotations__, *Framing.__annotations__, "model", "revision"}
    shared |= {"ids", "out", "json"}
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
    return name, re.sub(r"\[default: (.*)\]", r"Default: `\1`.", " ".join((p.help or "").split()))


def _table(head: str, rows: list[tuple[str, str]]) -> str:
    lines = (f"| `{name}` | {_escaped(told).replace('|', chr(92) + '|')} |" for name, told in rows)
    return "\n".join([f"| {head} | Meaning |", "|---|---|", *lines])


def _escaped(text: str) -> str:
    """Outside code, a bracket such as that of `<v>` would be read as HTML."""
    return re.sub(r"`[^`]*`|<", lambda found: "&lt;" if found[0] == "<" else found[0], text)


def for_models() -> str:
    """The site's llms.txt: each page's source, under the question that it answers."""
    lines = [
        "# mechkit",
        "",
        "> A toolkit for mechanistic interpretability, with controls on by default.",
    ]
    index = (DOCS.parent / "index.rst").read_text(encoding="utf-8")
    for caption, name in re.findall(r"^   (?::caption: (.*)|([\w/-]+))$", index, re.M):
        if name:
            text = (DOCS.parent / f"{name}.md").read_text(encoding="utf-8")
            lines.append(f"- [{re.findall('^# (.*)', text, re.M)[0]}](_sources/{name}.md.txt)")
        elif caption != "Studies":
            lines += ["", f"## {caption}", ""]
    return "\n".join(lines) + "\n"


def pages() -> dict[Path, str]:
    measured = (DOCS / "performance.md", DOCS / "calibration.md")
    return (
        {DOCS / "llms.txt": for_models()}
        | {page: filled(page.read_text("utf-8")) for page in measured}
        | {
            DOCS / f"{page.__name__}.md": _linked("\n\n".join(filter(None, page()))) + "\n"
            for page in (api, commands)
        }
    )


if __name__ == "__main__":
    for file, content in pages().items():
        file.write_text(content, encoding="utf-8")
