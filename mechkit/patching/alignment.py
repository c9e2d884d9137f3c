"""Which token of one prompt stands for which token of another."""

from collections.abc import Iterator

from mechkit._messages import MechkitError
from mechkit.data import Prompt, shared_start


def align(clean: Prompt, other: Prompt, *, by_spans: bool) -> dict[int, int]:
    """Map positions of `clean` to those of `other`. A token with no counterpart is left out.

    The start that both share stays in place. The rest is matched from its end, or, by spans,
    each span and each stretch between spans is matched from its own end.
    """
    names = sorted(clean.marks, key=lambda name: clean.marks[name].start) if by_spans else []
    shared = len(shared_start([clean.stem[:-1], other.stem[:-1]]))
    matched = {position: position for position in range(shared)}
    for mine, theirs in zip(_stretches(clean, names), _stretches(other, names), strict=True):
        pairs = zip(reversed(mine), reversed(theirs), strict=False)
        matched.update((a, b) for a, b in pairs if min(a, b) >= shared)
    return dict(sorted(matched.items()))


def _stretches(prompt: Prompt, names: list[str]) -> Iterator[range]:
    end = 0
    for name in names:
        span = prompt.marks[name]
        if span.start < end:
            raise MechkitError(
                f'The span "{name[5:]}" overlaps another, or the two prompts have their spans in '
                'another order. Mend the spans, or use align="end".'
            )
        yield from (range(end, span.start), span)
        end = span.stop
    yield range(end, len(prompt.stem))
