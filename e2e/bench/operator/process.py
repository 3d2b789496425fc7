"""A contender's process, and what the kernel has counted of it."""

import asyncio
import os
import subprocess
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from e2e.cluster.errors import ClusterError
from e2e.cluster.processes import Argument, tail

PATIENCE_SECONDS = 300
LOOK_SECONDS = 0.05


@dataclass(frozen=True)
class Process:
    child: asyncio.subprocess.Process
    log: Path
    started: float

    @property
    def cpu_seconds(self) -> float:
        user, system = self._read("stat").rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    @property
    def peak_mib(self) -> float:
        return int(self._read("status").partition("VmHWM:")[2].split()[0]) / 1024

    async def until(self, condition: Callable[[], bool], what: str) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            if self.child.returncode is not None or time.monotonic() > deadline:
                raise self.failure(f"gave up waiting for {what}")
            await asyncio.sleep(LOOK_SECONDS)

    def failure(self, what: str) -> ClusterError:
        return ClusterError(f"{what}. {self.log.name} ends:\n{tail(self.log.read_text())}")

    def _read(self, name: str) -> str:
        if self.child.returncode is not None:
            raise self.failure(f"the process exited with status {self.child.returncode}")
        return Path(f"/proc/{self.child.pid}/{name}").read_text()


@asynccontextmanager
async def running(
    command: Sequence[Argument], log: Path, env: Mapping[str, str] | None = None
) -> AsyncIterator[Process]:
    # With these, a client would take itself to be in a pod, and talk to that pod's cluster.
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("KUBERNETES_")}
    started = time.monotonic()
    with log.open("wb") as output:
        child = await asyncio.create_subprocess_exec(
            *command, stdout=output, stderr=subprocess.STDOUT, env={**inherited, **(env or {})}
        )
    try:
        yield Process(child, log, started)
    finally:
        # Gently at first: an operator gives its Lease back, and the next need not wait for it.
        for end in (child.terminate, child.kill):
            with suppress(ProcessLookupError, TimeoutError):
                end()
                await asyncio.wait_for(child.wait(), 30)
