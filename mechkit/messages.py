"""What mechkit says to its user: errors, notices and progress, all on standard error."""

import _thread
import difflib
import errno
import io
import logging
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from numbers import Integral
from typing import Any

__all__ = ["MechkitError", "as_command", "choose", "notice"]  # for scripts of your own

SECONDS_BETWEEN_REDRAWS = 0.5
SECONDS_BETWEEN_LOG_LINES = 10.0
BAR = "{desc}: {bar} {n:,} of {total:,}{postfix}"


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
    """Return `name` if it is one of `options`, and otherwise refuse it as an unknown `what`."""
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


@contextmanager
def progress(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yield a function that counts finished units. Quick work stays silent."""
    live = sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")
    interval = SECONDS_BETWEEN_REDRAWS if live else SECONDS_BETWEEN_LOG_LINES
    began = spoke = heard = time.monotonic()
    done = 0
    bar: Any = None  # made late, since in a notebook even a hidden one is several widgets

    def show(finished: int, left: str) -> None:
        nonlocal bar
        if not live:
            of = f" of {total:,}" if total else ""
            print(f"{label}: {finished:,}{of}{left}", file=sys.stderr, flush=True)
            return
        if bar is None:
            from tqdm.auto import tqdm

            look = BAR if total else "{desc}: {n:,}"
            bar = tqdm(desc=label, total=total, initial=finished, leave=False, bar_format=look)
        bar.n = finished
        bar.set_postfix_str(left.removeprefix(", "))

    def advance(count: int) -> None:
        nonlocal done, spoke, heard
        now = time.monotonic()
        if now - spoke >= interval and (total is None or done + count < total):
            spoke = now
            # Units finish in batches. By tqdm's estimate the first of a batch would claim the
            # time of all, so this one rests on those that were finished before it.
            seconds = done and (heard - began) * ((total or 0) - done - count) / done
            show(done + count, f", about {seconds:,.0f} s left" if done and total else "")
        done, heard = done + count, now

    try:
        with interruptible():
            yield advance
    finally:
        if bar is not None:
            bar.close()
