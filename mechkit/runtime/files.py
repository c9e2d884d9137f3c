"""Writing files so that a kill or a full disk never leaves half of one."""

import errno
import glob
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

import psutil
from filelock import FileLock, Timeout

from mechkit.messages import MechkitError, announce

# What NFS with no lock service, Lustre and mounted buckets answer.
NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)


def write_durably(path: Path, content: bytes) -> None:
    """Write and flush to the disk, which is when a network share first admits to being full."""
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def replace_file(path: Path, content: bytes) -> None:
    """Give `path` its new content all at once, or leave it as it was."""
    with _beside(path) as partial:
        write_durably(partial, content)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """`replace_file`, for content that is written a piece at a time."""
    with _beside(path) as partial, partial.open("w+b") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def _beside(path: Path) -> Iterator[Path]:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def new_path(path: Path) -> Iterator[Path]:
    """Yield a draft of a new file or folder, which takes its place only when it is whole."""
    scratch = path.with_name(f".{path.name}.{os.getpid()}.partial")

    def check_free() -> None:
        if os.path.lexists(path):
            raise MechkitError(
                f"{path} exists, and is never overwritten. Name another, or delete it."
            )

    check_free()
    clear_partials(path)
    with writing(path):
        scratch.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch / path.name
            check_free()
            (scratch / path.name).rename(path)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def clear_partials(path: Path) -> None:
    """Remove what `replace_file` left beside `path` in processes that were killed."""
    with suppress(OSError):  # untidiness is no reason to fail
        for partial in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
            pid = partial.name.removeprefix(f".{path.name}.").removesuffix(".partial")
            if re.fullmatch("[0-9]{1,9}", pid) and not psutil.pid_exists(int(pid)):
                shutil.rmtree(partial) if partial.is_dir() else partial.unlink()


def take_lock(path: Path, *, busy: str) -> AbstractContextManager[object]:
    """A lock to hold in a `with`. If another process has it, `busy` is the refusal."""
    try:
        return FileLock(path).acquire(blocking=False)
    except Timeout:
        raise MechkitError(busy) from None
    except (OSError, NotImplementedError) as error:  # older filelocks raise the second for ENOSYS
        if isinstance(error, OSError) and error.errno not in NO_LOCKS:
            raise
    _say_there_are_no_locks()
    return nullcontext()


@cache
def _say_there_are_no_locks() -> None:
    announce("This file system has no locks, so nothing stops two runs from writing to one place.")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the system's refusal to write `path` into a message."""
    try:
        yield
    except OSError as error:
        raise MechkitError(
            f"{path} could not be written: {error.strerror}. "
            "Choose another place, or free some space if the disk is full."
        ) from error
