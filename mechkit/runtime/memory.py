"""How much memory this process may still take."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

LARGEST_REUSED = 2**25 - 2**16  # bytes, of a block that the allocator hands out again
MEMBERSHIP = Path("/proc/self/cgroup")
GROUPS = Path("/sys/fs/cgroup")
# By controller, which version 2 leaves unnamed: the limit, the use, and the page cache's prefix.
_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def free_memory() -> int:
    """In bytes. psutil sees the host's memory, but a container or a Slurm job is killed sooner."""
    free = [psutil.virtual_memory().available]
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller in _FILES:
            group = Path(path.lstrip("/"))
            for level in (group, *group.parents):
                with suppress(OSError, ValueError):  # it is hidden from here, or its limit is "max"
                    free.append(_left(GROUPS / controller / level, *_FILES[controller]))
    return max(0, min(free))


@cache
def reuse_freed_pages() -> None:
    """Have the allocator keep the memory of one layer's temporaries for those of the next.

    glibc returns free memory to the system once it is twice the largest block yet freed, up to 32
    MiB, and mapping it again at every layer takes up to a fifth of a run. So free such a block.
    """
    bytes(LARGEST_REUSED)  # never touched, so it takes no time


def is_out_of_memory(error: BaseException) -> bool:
    words = ("out of memory", "can't allocate memory")
    return isinstance(error, MemoryError) or any(word in str(error) for word in words)


def _left(group: Path, limit: str, used: str, prefix: str) -> int:
    left = int((group / limit).read_text()) - int((group / used).read_text())
    counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    return left + sum(int(counts.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))


def batches_by_length(lengths: Sequence[int], batch_tokens: int) -> list[list[int]]:
    """Indices in batches of like length, longest first, so that little of a batch is padding."""
    batches: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        if batches and (len(batches[-1]) + 1) * lengths[batches[-1][0]] <= batch_tokens:
            batches[-1].append(index)
        else:
            batches.append([index])
    return batches
