"""Ctrl-C and its relatives: the first one unwinds the program, and none cuts the clean-up short."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Interrupted(BaseException):
    def __init__(self, number: int) -> None:
        self.number = number
        self.exit_status = 128 + number


def raise_on_first_signal() -> None:
    def interrupt(number: int, _frame: FrameType | None) -> None:
        for each in SIGNALS:
            signal.signal(each, _ignore)
        raise Interrupted(number)

    for each in SIGNALS:
        signal.signal(each, interrupt)


@contextmanager
def uninterrupted() -> Iterator[None]:
    previous = {each: signal.signal(each, _ignore) for each in SIGNALS}
    try:
        yield
    finally:
        for each, handler in previous.items():
            signal.signal(each, handler)


def _ignore(_number: int, _frame: FrameType | None) -> None:
    """Unlike SIG_IGN, this is not inherited, and absorbs a signal that is already pending."""
