"""Start and stop the rank processes of one machine."""

import asyncio
import signal
import subprocess

from e2e.sim import rank

POLL_SECONDS = 0.2


class RankProcess:
    def __init__(self, spec: rank.RankSpec, devices: list[str]) -> None:
        # Not asyncio's subprocess, which kills the child when the loop closes.
        self._process = subprocess.Popen(rank.command(spec, devices), cwd=rank.IMPORT_ROOT)
        self.pid = self._process.pid
        self.exited = asyncio.create_task(self._reap())

    def stop(self) -> None:
        """Tell the rank to go. It keeps its memory for a while yet."""
        self._process.terminate()
        self._process.send_signal(signal.SIGCONT)  # a frozen rank must go too

    async def _reap(self) -> None:
        while self._process.poll() is None:
            await asyncio.sleep(POLL_SECONDS)
