"""Several calls side by side in this process, each on its share of torch's threads.

A small matrix keeps one core busy but not many, and the Python around it uses only one.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Answer = TypeVar("Answer")


def side_by_side(
    function: Callable[[Item], Answer], items: Iterable[Item], most: int
) -> Iterator[Answer]:
    """`map`, with up to `most` calls at once, and no more than torch has threads."""
    import torch

    cores = torch.get_num_threads()
    if (count := min(most, cores)) == 1:
        yield from map(function, items)
        return
    running: deque[Future[Answer]] = deque()
    try:
        with ThreadPoolExecutor(count, "mechkit", torch.set_num_threads, (cores // count,)) as pool:
            for item in items:
                if len(running) == count:
                    yield running.popleft().result()
                running.append(pool.submit(function, item))
            yield from (future.result() for future in running)
    finally:
        torch.set_num_threads(cores)  # or any thread that starts later would get only a share
