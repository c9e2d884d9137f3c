"""Everyday sentences that bear on no task: a filler, and a sample of ordinary text."""

from pathlib import Path

from mechkit.data.text_files import read_text

NEUTRAL_TEXT = Path(__file__).with_name("neutral.txt")


def neutral_sentences() -> list[str]:
    return read_text(NEUTRAL_TEXT).splitlines()
