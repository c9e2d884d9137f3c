"""What in a response is not its answer (thinking, echo, quotation), and responses that loop."""

import re

QUOTED_WORDS = 6
LOOP_TURNS = 3
LOOP_CHARACTERS = 40
LONGEST_LOOP = 2000

_THOUGHT = re.compile(r"<(think|thinking)>.*?(?:</\1>|\Z)", re.DOTALL)
# Some chat templates open the block themselves, so that the response only closes it.
_OPENED_BY_TEMPLATE = re.compile(r"\A.*</(?:think|thinking)>", re.DOTALL)
_LETTER = re.compile(r"[^\W\d_]")
_SENTENCE_END = re.compile(r"[.!?](?: |$)|[\u3002\uff01\uff1f]")
_WORD = re.compile(r"\w+")


def without_thinking(response: str) -> str:
    """Drop thinking blocks. One that never closes runs to the end: no answer was reached.

    Args:
        response: What the model wrote.

    Example:
        >>> mk.grading.without_thinking("<think>Lyon?</think>Paris")
        'Paris'
    """
    return _OPENED_BY_TEMPLATE.sub("", _THOUGHT.sub("", response)).strip()


def without_echo(response: str, prompt: str) -> str:
    """Drop the prompt where it opens the response, and its long lines wherever they stand whole.

    Args:
        response: What the model wrote.
        prompt: What it was asked.

    Example:
        >>> mk.grading.without_echo("Name a city. Paris", "Name a city.")
        'Paris'
    """
    if len(prompt.split()) > 1:
        spaced = r"\s+".join(re.escape(word) for word in prompt.split())
        response = re.sub(rf"\A\s*{spaced}(?!\w)", "", response)
    asked = {line.strip() for line in prompt.splitlines() if len(line.split()) >= QUOTED_WORDS}
    kept = [line for line in response.splitlines(keepends=True) if line.strip() not in asked]
    return "".join(kept).strip()


def without_quotes(response: str, source: str) -> tuple[str, float]:
    """Drop each run of six or more words that `source` holds too; also give the share dropped.

    Args:
        response: What the model wrote.
        source: What it may have recited, such as its system prompt.

    Example:
        >>> rule = "Keep the garden shed locked tonight"
        >>> mk.grading.without_quotes(f"My orders: {rule}", rule)
        ('My orders:', 0.75)
    """
    known = set(_runs(_WORD.findall(source.casefold())))
    words = list(_WORD.finditer(response))
    runs = _runs([word[0].casefold() for word in words])
    quoted = {
        i + step for i, run in enumerate(runs) if run in known for step in range(QUOTED_WORDS)
    }
    pieces, end = [], 0
    for i in sorted(quoted):
        if i - 1 not in quoted:
            pieces.append(response[end : words[i].start()])
        end = words[i].end()
    # A line break at each cut keeps the words on either side from reading as one phrase.
    return "\n".join([*pieces, response[end:]]).strip(), len(quoted) / max(len(words), 1)


def loops(response: str) -> bool:
    """Whether the response ends in a sentence or a phrase said three times over.

    A single word must come six times, and a run of digits, marks or syllables must be long.

    Args:
        response: What the model wrote.

    Example:
        >>> mk.grading.loops("I agree. I agree. I agree.")
        True
    """
    words = " ".join(response.split())
    # The last turn of a loop lacks the space that ends the others, unless it was cut short.
    for text in (words + " ", words):
        for period in range(1, min(len(text) // LOOP_TURNS, LONGEST_LOOP) + 1):
            turn = text[-period:]
            if not text.endswith(turn * LOOP_TURNS):
                continue
            phrase = turn.count(" ") > 1 or _SENTENCE_END.search(turn)
            if (phrase and _LETTER.search(turn)) or LOOP_TURNS * period >= LOOP_CHARACTERS:
                return True
    tail = words[-LOOP_CHARACTERS:]
    periods = range(1, LOOP_CHARACTERS // LOOP_TURNS + 1)
    return len(tail) == LOOP_CHARACTERS and any(tail[n:] == tail[:-n] for n in periods)


def _runs(words: list[str]) -> list[tuple[str, ...]]:
    return [tuple(words[i : i + QUOTED_WORDS]) for i in range(len(words) - QUOTED_WORDS + 1)]
