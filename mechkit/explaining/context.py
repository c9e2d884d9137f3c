"""A prompt as spans that can be removed or rewritten, while its messages and calls stay whole."""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from mechkit.data import Words
from mechkit.data.chats import REASONING, TOOLS, arguments_of, as_json, calls_of, function_of
from mechkit.data.spans import occurrences
from mechkit.messages import MechkitError

_ABBREVIATIONS = "|".join(["Mr", "Mrs", "Ms", "Dr", "Prof", "St", "vs", r"e\.g", r"i\.e", "Fig"])
_NO_END = re.compile(rf"(?:\b(?:{_ABBREVIATIONS}|[A-Z])|^\s*\d+)\.$")
_END = re.compile(
    r"""[.!?\u2026]+["'\u201d\u2019)\]*]*(?=\s)|[\u3002\uff01\uff1f]+[\u201d\u300d]*|\n"""
)


class Span(NamedTuple):
    """Characters of a message's text: its words, reasoning, arguments and tools, a line each."""

    message: int
    start: int
    end: int


@dataclass(frozen=True)
class Field:
    """A piece of free text in a message. `path` leads to it, and it begins at `start`."""

    message: int
    label: str
    path: tuple[str | int, ...]
    text: str
    start: int


def sentences(text: str) -> list[tuple[int, int]]:
    """Where each begins and ends. A line ends one; an initial or a list's number does not."""
    cuts = [0]
    for end in _END.finditer(text):
        if end[0] == "\n" or not _NO_END.search(text[cuts[-1] : end.end()]):
            cuts.append(end.end())
    return [found for cut in pairwise([*cuts, len(text)]) for found in _stripped(text, *cut)]


class Context:
    """`fields` are all that can be changed. Raw text is one message."""

    def __init__(self, content: Words) -> None:
        self._content = content
        self._messages = [{"role": "", "content": content}] if isinstance(content, str) else content
        self.roles: list[str] = [message["role"] for message in self._messages]
        self.fields: list[Field] = []
        self.texts: list[str] = []
        for index, message in enumerate(self._messages):
            texts: list[str] = []
            for label, path, text in _free_text(_parsed(message)):
                if text:
                    self.fields.append(
                        Field(index, label, path, text, sum(map(len, texts)) + len(texts))
                    )
                    texts.append(text)
            self.texts.append("\n".join(texts))

    def text(self, span: Span) -> str:
        return self.texts[span.message][span.start : span.end]

    def spans(self, by: str) -> list[Span]:
        """Each message, sentence or word."""
        cut = {
            "message": lambda text: _stripped(text, 0, len(text)),
            "sentence": sentences,
            "word": lambda text: [word.span() for word in re.finditer(r"\S+", text)],
        }[by]
        return [Span(index, *found) for index, text in enumerate(self.texts) for found in cut(text)]

    def find(self, phrases: Sequence[str]) -> list[Span]:
        """Every place where one of `phrases` stands."""
        spans: set[Span] = set()
        for phrase in map(str.strip, phrases):
            found = {
                Span(index, *place)
                for index, text in enumerate(self.texts if phrase else ())
                for place in occurrences(phrase, text, 0)
            }
            if not found:
                raise MechkitError(
                    f'The span "{phrase}" is not in the prompt. Spell it exactly as the prompt '
                    "does."
                )
            spans |= found
        for one, other in pairwise(sorted(spans)):
            if one.message == other.message and other.start < one.end:
                raise MechkitError(
                    f'The spans "{self.text(one)}" and "{self.text(other)}" overlap. Leave one out.'
                )
        return sorted(spans)

    def rewritten(self, changes: Mapping[Span, str]) -> Words:
        """The prompt with other text in these spans. One of no length is a place to insert at."""
        texts: dict[Field, str] = {}
        for span in sorted(changes, reverse=True):
            new = changes[span]
            for field in self.fields:
                start, end = span.start - field.start, span.end - field.start
                if (
                    field.message == span.message
                    and start < len(field.text)
                    and max(end, start + 1) > 0
                ):
                    text = texts.get(field, field.text)
                    texts[field] = _joined(text[: max(start, 0)], new, text[end:])
                    new = ""  # a span of several fields has its new text in the first
        messages = list(self._messages)
        for field, text in texts.items():
            messages[field.message] = _with_text(messages[field.message], field.path, text)
        return messages[0]["content"] if isinstance(self._content, str) else messages


def _stripped(text: str, start: int, end: int) -> list[tuple[int, int]]:
    part = text[start:end]
    first = start + len(part) - len(part.lstrip())
    return [(first, start + len(part.rstrip()))] if part.strip() else []


def _joined(left: str, new: str, right: str) -> str:
    """Where nothing is left between them, one of the two gaps goes too: the lesser."""
    if new:
        return left + new + right
    gaps = left[len(left.rstrip()) :], right[: len(right) - len(right.lstrip())]
    if left.strip() and right.strip():
        gap = max(gaps, key=lambda gap: (gap.count("\n"), len(gap)))
    else:
        gap = gaps[bool(left.strip())]
    return left.rstrip() + gap + right.lstrip()


def _parsed(message: dict[str, Any]) -> dict[str, Any]:
    calls = [
        {"function": {**function_of(c), "arguments": arguments_of(c)}} for c in calls_of(message)
    ]
    return {**message, "tool_calls": calls}


def _free_text(message: dict[str, Any]) -> Iterator[tuple[str, tuple[str | int, ...], str]]:
    content = message.get("content") or ""
    if isinstance(content, str):
        yield "", ("content",), content
    else:
        yield from (("", ("content", n, "text"), part["text"]) for n, part in enumerate(content))
    yield from (
        ("reasoning", (k,), message[k]) for k in REASONING if isinstance(message.get(k), str)
    )
    for n, call in enumerate(message["tool_calls"]):
        function = call["function"]
        for path, value in _leaves(function["arguments"]):
            label = f"{function['name']}({'.'.join(map(str, path))})"
            text = value if isinstance(value, str) else as_json(value)
            yield label, ("tool_calls", n, "function", "arguments", *path), text
    for path, value in _leaves(message.get(TOOLS) or []):
        if path[-1] == "description" and isinstance(value, str):
            yield f"tool {function_of(message[TOOLS][path[0]]).get('name')}", (TOOLS, *path), value


def _leaves(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if not isinstance(value, dict | list):
        yield path, value
        return
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _leaves(inner, (*path, key))


def _with_text(holder: Any, path: tuple[Any, ...], text: str) -> Any:
    """A copy with `text` at the end of `path`. Arguments that came as JSON go back as JSON."""
    if not path:
        return text
    if isinstance(holder, str):
        return as_json(_with_text(arguments_of({"arguments": holder}), path, text))
    changed = copy.copy(holder)
    changed[path[0]] = _with_text(holder[path[0]], path[1:], text)
    return changed
