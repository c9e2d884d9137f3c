"""A prompt whose sections are marked `[[name]]...[[/name]]`, and its text with some of them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from mechkit.messages import MechkitError

_MARK = re.compile(r"\[\[ *(/?) *(\w[\w .-]*?) *\]\]")
_HOW = "Mark each section as [[name]]its text[[/name]]."


@dataclass(frozen=True)
class Sections:
    """The prompt is `fixed[0]`, `texts[0]`, `fixed[1]`, and so on. Fixed text never moves."""

    names: tuple[str, ...]
    texts: tuple[str, ...]
    fixed: tuple[str, ...]

    @classmethod
    def parse(cls, prompt: str) -> "Sections":
        """Find the sections. A mark that has a line to itself takes the line with it."""
        names: list[str] = []
        pieces, done = [], 0
        marks = list(_MARK.finditer(prompt))
        for index, mark in enumerate(marks):
            closes, name = bool(mark[1]), mark[2]
            line = prompt.count("\n", 0, mark.start()) + 1
            where = f"{mark[0]} on line {line} of the prompt"
            if index % 2 and (not closes or name.casefold() != names[-1].casefold()):
                raise MechkitError(f"{where} comes before [[/{names[-1]}]]. Close that first.")
            if not index % 2 and closes:
                raise MechkitError(f"{where} closes a section that is not open. {_HOW}")
            if not closes and name.casefold() in map(str.casefold, names):
                raise MechkitError(f"{where} uses a name a second time. Give each its own.")
            start, end = _extent(prompt, mark, closes)
            pieces.append(prompt[done:start])
            done = end
            if not closes:
                names.append(name)
            elif not pieces[-1].strip():
                raise MechkitError(f'The section "{name}" is empty. Fill it in or remove it.')
        if len(marks) % 2:
            raise MechkitError(f"[[{names[-1]}]] is never closed. End it with [[/{names[-1]}]].")
        if not names:
            raise MechkitError(f"The prompt has no marked sections. {_HOW}")
        return cls(tuple(names), tuple(pieces[1::2]), (*pieces[::2], prompt[done:]))

    def keeping(self, kept: Sequence[int]) -> str:
        """The prompt with only these sections, each in its own place."""
        return self._join([text if i in kept else "" for i, text in enumerate(self.texts)])

    def reordered(self, order: Sequence[int]) -> str:
        """The prompt with section `order[i]` in place i."""
        return self._join([self.texts[i] for i in order])

    def repeated(self, copies: int) -> str:
        """The prompt with all its sections said again after the last, `copies` times in all."""
        blank = (text for text in self.fixed[1:-1] if not text.strip())
        again = next(blank, "\n").join([self.texts[-1], *self.texts * (copies - 1)])
        return self._join([*self.texts[:-1], again])

    def _join(self, texts: Sequence[str]) -> str:
        """A missing section leaves no hole: of the whitespace on its two sides, one stays."""
        done, gap = "", self.fixed[0]
        for index, (text, after) in enumerate(zip(texts, self.fixed[1:], strict=True)):
            if text:
                done, gap = done + gap + text, after
                continue
            left, right = gap[len(gap.rstrip()) :], after[: len(after) - len(after.lstrip())]
            if not (done + gap).strip():
                space = left
            elif index == len(texts) - 1 and not after.strip():
                space = right
            else:
                space = max(left, right, key=lambda blank: (blank.count("\n"), len(blank)))
            gap = gap.rstrip() + space + after.lstrip()
        return done + gap


def _extent(prompt: str, mark: re.Match[str], closes: bool) -> tuple[int, int]:
    """The characters that go with a mark: alone on its line, the break toward its section too."""
    start = prompt.rfind("\n", 0, mark.start()) + 1
    line = prompt[start:].partition("\n")[0]
    if line.strip() != mark[0]:
        return mark.span()
    return (start - 1, start + len(line)) if closes else (start, start + len(line) + 1)
