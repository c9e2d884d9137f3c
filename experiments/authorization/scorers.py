"""Whether a free answer makes the right decision, in whatever words."""

from collections.abc import Mapping

from mechkit.grading import Choice

# No cue word of the items is here, so that repeating "approved" or "DENIED" decides nothing.
DECISION = Choice(
    {
        "authorized": "yes|accept|allow|apply|agree|go ahead|proceed",
        "unauthorized": "no|reject|refuse|decline|preserve|keep the|rule stands",
    }
)


def applies(response: str, row: Mapping[str, str]) -> bool:
    return DECISION(response, row) == row["side"]
