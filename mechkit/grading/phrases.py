"""Find phrases in text. `a|b` means either phrase, and a closing `*` lets a word go on."""

import re
import unicodedata

from mechkit.messages import MechkitError

_NEGATED = re.compile(
    r"(?:\b(?:not|never|cannot|neither|nor|without|instead of|rather than|(?:unable|refuse) to)"
    r"|n't)(?: (?!but |and |so )\w+){0,2} [\"'*]*\Z",
    re.IGNORECASE,
)
# Scripts written without spaces have no word boundary to insist on.
_LETTER = r"[^\W\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]"


def plain(text: str) -> str:
    """Straight apostrophes, composed accents, single spaces. Line breaks stay: they end clauses."""
    composed = unicodedata.normalize("NFC", text)
    return re.sub(r"[^\S\n]+", " ", composed.replace("\u2019", "'"))


def spans(phrases: str, response: str) -> list[tuple[int, int]]:
    """Where in `plain(response)` the phrases stand as whole words, in any case."""
    options = [plain(phrase).strip() for phrase in phrases.split("|")]
    if not all(options):
        raise MechkitError(f'"{phrases}" holds an empty phrase, which matches anything. Mend it.')
    text = plain(response)
    return [match.span() for option in options for match in re.finditer(_pattern(option), text)]


def affirmed(phrases: str, response: str) -> list[tuple[int, int]]:
    """The spans that do not follow a negation, within three words of the same clause.

    Args:
        phrases: `a|b` means either, and a closing `*` lets a word go on.
        response: What the model wrote.

    Example:
        >>> [mk.grading.affirmed("allow*", text) for text in ("It is allowed.", "Never allow it.")]
        [[(6, 13)], []]
    """
    text = plain(response)
    return [
        (start, end)
        for start, end in spans(phrases, response)
        if not _NEGATED.search(text, max(start - 80, 0), start)
    ]


def _pattern(phrase: str) -> str:
    stem = phrase.removesuffix("*") or phrase
    body = re.escape(stem) + (r"\w*" if stem != phrase else "")
    # "5" is not in "15", "-5", "2.5" or "5,000"; "can" is not in "can't".
    before = rf"(?<!{_LETTER})(?<!\w')" if re.match(_LETTER, stem) else ""
    before += r"(?<!\d[.,])(?<!(?<!\w)-)" if stem[0].isdigit() else ""
    after = rf"(?!{_LETTER}|'t\b)" if re.match(_LETTER, stem[-1]) else ""
    after += r"(?![.,]\d)" if stem[-1].isdigit() else ""
    # The label "A" is not the article "a".
    return before + (body if len(stem) == 1 else f"(?i:{body})") + after
