"""What mechkit says to its user: errors and notices, on standard error."""

import _thread
import difflib
import errno
import io
import logging
import sys
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from numbers import Integral
from typing import Any

_COLLECTIONS: ContextVar[tuple[list[str], ...]] = ContextVar("collections", default=())


class MechkitError(Exception):
    """A mistake that the user can mend. The message names the thing, the cause and the way out."""


def announce(message: str) -> None:
    """Say, in one line, something about the run that does not bear on its result."""
    logging.getLogger("mechkit").warning(message)


def notice(message: str) -> None:
    """Say something that changes how a result should be read. The result keeps it, as a caveat.

    Args:
        message: One or two sentences.

    Example:
        >>> def short(response, row):
        ...     mk.scripting.notice("Length is counted in characters.")
        ...     return len(response) < 9
        >>> mk.grade({"response": ["Yes."]}, {"short": short}).caveats[0]
        'Length is counted in characters.'
    """
    collections = _COLLECTIONS.get()
    if not collections or message not in collections[0]:
        announce(message)
    for notices in collections:
        if message not in notices:
            notices.append(message)


@contextmanager
def collecting_notices() -> Iterator[list[str]]:
    """Yield the list of the notices that are given meanwhile. Each is said only once."""
    notices: list[str] = []
    token = _COLLECTIONS.set((*_COLLECTIONS.get(), notices))
    try:
        yield notices
    finally:
        _COLLECTIONS.reset(token)


@contextmanager
def as_command() -> Iterator[None]:
    """Label notices, and end a mistake of the user's with one message and exit status 2.

    Example:
        >>> with mk.scripting.as_command():
        ...     raise mk.MechkitError("Name a model.")
        Traceback (most recent call last):
        SystemExit: 2
    """
    logger, handler = logging.getLogger("mechkit"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("note: %(message)s"))
    logger.addHandler(handler)
    if isinstance(sys.stdout, io.TextIOWrapper):  # redirected on Windows, it holds only cp1252
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with interruptible():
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
    """Return `name` if it is one of `options`, and otherwise refuse it as an unknown `what`.

    Args:
        name: What the user gave.
        options: What they may give. The error suggests the nearest.
        what: A noun for the error, such as "rule".

    Example:
        >>> mk.scripting.choose("tune", ["tune", "test"], "half")
        'tune'
    """
    if name not in options:
        raise MechkitError(f'There is no {what} "{name}". {suggest(name, options)}')
    return name


def check_seed(seed: Any, *, bits: int | None = None) -> int:
    """`seed` as an int. Numpy takes any size, torch 64 `bits`, and scikit-learn and pandas 32."""
    if not isinstance(seed, Integral) or int(seed) < 0 or (bits and int(seed) >= 2**bits):
        span = f"from 0 to {2**bits - 1:,}" if bits else "of 0 or more"
        raise MechkitError(f"seed must be a whole number {span}, not {seed!r}.")
    return int(seed)


@contextmanager
def interruptible() -> Iterator[None]:
    """Keep a Ctrl-C that lands in a finalizer or a weak reference's callback, as Python won't."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    usual, lost = sys.unraisablehook, list[None]()

    def press_again() -> None:
        time.sleep(0.05)  # any sooner, it would land in the hook and be dropped once more
        with suppress(IndexError):
            lost.pop()
            _thread.interrupt_main()

    def hook(unraisable: Any) -> None:
        if issubclass(unraisable.exc_type, KeyboardInterrupt):
            lost[:] = [None]
            _thread.start_new_thread(press_again, ())
        else:
            usual(unraisable)

    sys.unraisablehook = hook
    try:
        yield
    finally:
        sys.unraisablehook = usual
        if lost:
            lost.clear()
            raise KeyboardInterrupt


def counted(count: int, noun: str) -> str:
    """Such as "1 pair" or "1,200 pairs"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def told_apart(one: float, other: float) -> tuple[str, str]:
    """Two numbers with two decimals, or as many more as show that they differ."""
    places = next((n for n in range(2, 7) if f"{one:.{n}f}" != f"{other:.{n}f}"), 2)
    return f"{one:.{places}f}", f"{other:.{places}f}"
