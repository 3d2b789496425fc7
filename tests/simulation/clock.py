"""An event loop whose time passes only when it is told to."""

import asyncio
from datetime import UTC, datetime, timedelta

EPOCH = datetime(2026, 1, 1, tzinfo=UTC)
NEVER = float("inf")


class Clock(asyncio.BaseEventLoop):
    """It also stands in for the `time` module and the `datetime` class."""

    def __init__(self):
        super().__init__()
        self.seconds = 0.0
        self._selector = self
        self._idle = None

    def time(self):
        return self.seconds

    monotonic = time

    def now(self, _zone=UTC):
        return EPOCH + timedelta(seconds=self.seconds)

    def stamp(self, ahead=0):
        """As the API server writes it: in whole seconds."""
        return (EPOCH + timedelta(seconds=int(self.seconds + ahead))).isoformat()

    async def settle(self):
        """Returns once every other task waits for time to pass."""
        self._idle = self.create_future()
        await self._idle

    def select(self, timeout):
        if timeout != 0:
            self._idle.set_result(None)
        return []

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass


def seconds_of(moment):
    return (moment - EPOCH).total_seconds()
