"""Other people's text, with every character in sight."""

from collections.abc import Sequence

_SIGNS = {"\n": "↵", "\t": "⇥"}


def visible(value: object) -> str:
    """One line in which every character can be seen: `↵` for a newline, `\\x00` for a NUL."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else _SIGNS.get(c, ascii(c)[1:-1]) for c in text)


def visible_lines(value: object) -> str:
    """As `visible`, but a newline breaks the line."""
    return "\n".join(map(visible, str(value).split("\n")))


def visible_token(token: object) -> str:
    """As `visible`, with spaces shown too, since ` Mary` and `Mary` are different tokens."""
    return visible(token).replace(" ", "␣")


def token_labels(tokens: Sequence[object]) -> list[str]:
    """A character that takes several tokens is spelled at the last, and the others point to it."""
    labels = list(map(visible_token, tokens))
    for place in reversed(range(len(labels) - 1)):
        labels[place] = labels[place] or f"({labels[place + 1].strip('()␣')})"
    return labels


def shorten(text: str, length: int) -> str:
    """Cut the middle out of a long text: prompts often differ only at their end."""
    tail = (length - 1) // 2
    return text if len(text) <= length else f"{text[: length - 1 - tail]}…{text[-tail:]}"
