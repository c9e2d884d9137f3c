"""What mechkit says to its user: errors, notices and progress, all on standard error."""

import difflib
import errno
import logging
import sys
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

SECONDS_BETWEEN_LOG_LINES = 10.0


class MechkitError(Exception):
    """A mistake that the user can mend. The message names the thing, the cause and the way out."""


def notice(message: str) -> None:
    """Say, in one line, something that changes how a result should be read."""
    logging.getLogger("mechkit").warning(message)


@contextmanager
def as_command() -> Iterator[None]:
    """Label notices, and end a mistake of the user's with one message and exit status 2."""
    logger, handler = logging.getLogger("mechkit"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("note: %(message)s"))
    logger.addHandler(handler)
    try:
        yield
    except MechkitError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
            raise
        print(f"error: {error}. Free some space or choose another place.", file=sys.stderr)
        sys.exit(2)
    finally:
        logger.removeHandler(handler)


def suggest(name: str, options: Collection[str]) -> str:
    """The sentence that follows "there is no such thing": the nearest option, or all of them."""
    by_case = {str(option).casefold(): option for option in options}
    if close := difflib.get_close_matches(str(name).casefold(), by_case, n=1):
        return f'Did you mean "{by_case[close[0]]}"?'
    listed = [str(option) for option in options]
    return f"Choose from: {', '.join(listed[:20])}{', ...' if len(listed) > 20 else ''}."


def choose(name: str, options: Collection[str], what: str) -> str:
    """Return `name` if it is one of `options`, and otherwise refuse it as an unknown `what`."""
    if name not in options:
        raise MechkitError(f'There is no {what} "{name}". {suggest(name, options)}')
    return name


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that counts finished units. Quick work stays silent."""
    live = sys.stderr.isatty()
    interval = 0.5 if live else SECONDS_BETWEEN_LOG_LINES
    began = spoke = heard = time.monotonic()
    done = 0

    def advance(count: int) -> None:
        nonlocal done, spoke, heard
        now = time.monotonic()
        # Units finish in batches. The first of a batch would claim the time of all, so the
        # estimate rests on those that were finished before it.
        if now - spoke >= interval and done < total - count:
            spoke = now
            line = f"{label}: {done + count:,} of {total:,}"
            if done:
                line += f", about {(heard - began) * (total - done - count) / done:,.0f} s left"
            print(f"\r\033[K{line}" if live else f"{line}\n", end="", file=sys.stderr, flush=True)
        done, heard = done + count, now

    try:
        yield advance
    finally:
        if live and spoke > began:
            print("\r\033[K", end="", file=sys.stderr, flush=True)
