"""Waiting and concurrency, arranged so that one failure or Ctrl-C stops every step."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from contextvars import ContextVar

from e2e.cluster.errors import ClusterError

POLL_SECONDS = 0.05

# One event for each call of `concurrently` that the current thread runs under.
_cancellations: ContextVar[tuple[threading.Event, ...]] = ContextVar("cancellations", default=())


def raise_if_cancelled() -> None:
    if any(event.is_set() for event in _cancellations.get()):
        raise CancelledError


def wait_until(condition: Callable[[], bool], what: str, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    pause = POLL_SECONDS
    while not condition():
        raise_if_cancelled()
        if time.monotonic() > deadline:
            raise ClusterError(f"waited {seconds:.0f} s in vain for {what}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.5)


def concurrently(*steps: Callable[[], object]) -> None:
    """Run the steps in threads. Returns or raises only once all of them have ended."""
    cancellation = threading.Event()
    inherited = (*_cancellations.get(), cancellation)
    with ThreadPoolExecutor(len(steps), initializer=lambda: _cancellations.set(inherited)) as pool:
        try:
            futures = [pool.submit(step) for step in steps]
            for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                future.result()
        finally:
            cancellation.set()
