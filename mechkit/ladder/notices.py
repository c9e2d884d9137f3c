"""The notices of one run, on their way from the terminal into the report."""

import logging
from typing import Self


class Notices(logging.Filter):
    """While it is entered, it keeps every notice, and lets each through only once.

    The same items are prepared under each condition, and would repeat theirs.
    """

    def __init__(self) -> None:
        super().__init__()
        self.heard: list[str] = []
        self._taken: set[str] = set()

    def __enter__(self) -> Self:
        logging.getLogger("mechkit").addFilter(self)
        return self

    def __exit__(self, *_: object) -> None:
        logging.getLogger("mechkit").removeFilter(self)

    def filter(self, record: logging.LogRecord) -> bool:
        self.heard.append(record.getMessage())
        return self.heard.count(self.heard[-1]) == 1

    def take(self) -> list[str]:
        """Those that have not been taken before."""
        new = [message for message in dict.fromkeys(self.heard) if message not in self._taken]
        self._taken.update(new)
        return new
