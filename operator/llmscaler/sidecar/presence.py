"""Whether an operator is watching. Without one, nobody would end a wait for its word."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

# A wait outlasts a change of leader among the operators, but not an operator that is gone.
TAKEOVER_SECONDS = 20


class OperatorPresence:
    def __init__(self) -> None:
        self._watchers = 0
        self._left_at = float("-inf")

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._watchers += 1
        try:
            yield
        finally:
            self._watchers -= 1
            self._left_at = time.monotonic()

    @property
    def is_around(self) -> bool:
        return self._watchers > 0 or time.monotonic() - self._left_at < TAKEOVER_SECONDS
