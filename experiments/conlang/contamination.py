"""Could the answers have been seen in training? Two cheap checks, neither of them a proof."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from nltk import ngrams
from transformers import AutoTokenizer

from mechkit import MechkitError, read_table
from mechkit.scripting import choose

from .rules import Rule

WORDS_IN_AN_NGRAM = 5
LARGEST_FILE = 200_000_000  # bytes; a file is searched whole, so that no match is cut in two


def fragmentation(rules: Mapping[str, Rule], tokenizers: Mapping[str, Any]) -> pd.DataFrame:
    """Tokens per character of each rule's example, and its ratio to the plain English story's."""
    rows = []
    for name, tokenizer in tokenizers.items():
        rates = {
            rule.name: len(tokenizer.tokenize(rule.example)) / len(rule.example)
            for rule in rules.values()
        }
        rows += [(name, rule, rate, rate / rates["comparison-1"]) for rule, rate in rates.items()]
    return pd.DataFrame(rows, columns=["tokenizer", "rule", "tokens_per_character", "ratio"])


def load_tokenizer(name: str) -> Any:
    try:
        return AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise MechkitError(f"No tokenizer could be loaded from {name}: {error}") from None


def corpus_files(corpus: Path) -> list[Path]:
    """The file, or every file under the folder that is not hidden."""
    files = [corpus] if corpus.is_file() else sorted(filter(Path.is_file, corpus.rglob("[!.]*")))
    if not files:
        raise MechkitError(f"There is no corpus at {corpus}. Name a file, or a folder of files.")
    for file in files:
        if file.stat().st_size > LARGEST_FILE:
            raise MechkitError(f"{file} is over {LARGEST_FILE:,} bytes. Split it into a folder.")
    return files


def documents(files: Sequence[Path]) -> Iterator[str]:
    """A JSON Lines or Parquet file holds documents in its column `text`; any other file is one."""
    for file in files:
        if file.suffix in (".jsonl", ".parquet"):
            table = read_table(file).rename(columns=lambda name: name.strip().casefold())
            yield from (
                table[choose("text", table.columns, f"column of {file}")].dropna().astype(str)
            )
            continue
        try:
            yield file.read_text(encoding="utf-8")
        except UnicodeDecodeError:
            raise MechkitError(f"{file} is not UTF-8 text. Unpack, convert or move it.") from None


def overlap(rules: Iterable[Rule], corpus: Iterable[str]) -> pd.DataFrame:
    """How much of each wording and example a corpus holds, apart from case and spacing.

    `prefix` and `suffix` are the longest start and end found in one document, in characters.
    """
    texts = {}
    for rule in rules:
        texts[rule.name, "example"] = _plain(rule.example)
        texts |= {(rule.name, f"wording {n}"): _plain(w) for n, w in enumerate(rule.wordings, 1)}
    grams = {text: _ngrams(text) for text in texts.values()}
    sought = set().union(*grams.values())
    counts: Counter[tuple[str, ...]] = Counter()
    prefix, suffix = dict.fromkeys(grams, 0), dict.fromkeys(grams, 0)
    for document in map(_plain, corpus):
        words = document.split()
        for size in {len(gram) for gram in sought}:
            counts.update(filter(sought.__contains__, ngrams(words, size)))
        for text in grams:
            prefix[text] = _longest(text, document, prefix[text], lambda t, n: t[:n])
            suffix[text] = _longest(text, document, suffix[text], lambda t, n: t[-n:])
    return pd.DataFrame(
        {"rule": rule, "part": part, "characters": len(text)}
        | {"prefix": prefix[text], "suffix": suffix[text], "ngrams": len(grams[text])}
        | {"ngrams_found": len(grams[text] & counts.keys())}
        | {"occurrences": sum(counts[gram] for gram in grams[text])}
        for (rule, part), text in texts.items()
    )


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())


def _ngrams(text: str) -> set[tuple[str, ...]]:
    words = text.split()
    return set(ngrams(words, min(WORDS_IN_AN_NGRAM, len(words))))


def _longest(text: str, document: str, known: int, piece: Callable[[str, int], str]) -> int:
    """The length of the longest piece of `text` in `document`, or `known` if that is more."""
    if piece(text, known + 1) not in document:  # as in nearly every document
        return known
    lengths = range(known + 1, len(text) + 1)
    return known + bisect_left(lengths, True, key=lambda n: piece(text, n) not in document)
