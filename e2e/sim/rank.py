"""One data-parallel rank: a process that holds GPU memory and produces tokens.

A test cluster runs dozens of these on two cores, so it imports little, and no asyncio.
"""

import json
import os
import select
import signal
import socket
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from e2e.sim.gpu.memory import CudaError, allocate
from e2e.sim.scheduler import CostedScheduler, Scheduler
from e2e.sim.settings import Settings

IMPORT_ROOT = Path(__file__).resolve().parents[2]


class RankSpec(NamedTuple):
    """What the API server tells a new rank. It travels as JSON."""

    rank: int
    server_host: str
    server_port: int
    gpus: int
    mib_per_gpu: int
    max_num_seqs: int
    settings: dict[str, Any]


def command(spec: RankSpec, devices: list[str]) -> list[str]:
    """The command that starts a rank. Run it in IMPORT_ROOT."""
    return [sys.executable, "-S", "-m", "e2e.sim.rank", json.dumps(spec._asdict()), *devices]


def send(server: socket.socket, message: dict[str, Any]) -> None:
    server.sendall(json.dumps(message).encode() + b"\n")


def load(spec: RankSpec, devices: list[str], settings: Settings) -> None:
    if len(devices) < spec.gpus:
        raise CudaError("CUDA error: invalid device ordinal")
    for device in devices:
        allocate(device, spec.mib_per_gpu)
    time.sleep(settings.load_seconds)
    if settings.crash_on_start:
        raise CudaError("CUDA error: an illegal memory access was encountered")


def generate(server: socket.socket, scheduler: Scheduler) -> None:
    """Step until the server hangs up, and sleep while there is nothing new to report."""
    unread = b""
    previous: dict[str, Any] = {}
    next_step: float | None = None
    while True:
        timeout = None if next_step is None else max(0, next_step - time.monotonic())
        if select.select([server], [], [], timeout)[0]:
            if not (received := server.recv(65536)):
                return
            *lines, unread = (unread + received).split(b"\n")
            for line in lines:
                scheduler.handle(json.loads(line))
            next_step = None if scheduler.is_frozen else next_step or time.monotonic()
        if next_step is not None and (now := time.monotonic()) >= next_step:
            report = scheduler.step(now)
            send(server, report)
            settled = report == previous and "gauges" in report and not report["tokens"]
            next_step = None if settled else now + scheduler.step_seconds
            previous = report


def main() -> None:
    spec = RankSpec(**json.loads(sys.argv[1]))
    settings = Settings(**spec.settings)
    server = socket.create_connection((spec.server_host, spec.server_port))
    server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def linger(*_: object) -> NoReturn:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        server.close()
        time.sleep(settings.release_seconds)
        os._exit(0)

    signal.signal(signal.SIGTERM, linger)
    try:
        send(server, {"rank": spec.rank})
        load(spec, sys.argv[2:], settings)
        send(server, {"loaded": True})
        kind = CostedScheduler if settings.has_costs else Scheduler
        generate(server, kind(spec.max_num_seqs, settings))
    except CudaError as error:
        send(server, {"error": str(error)})
        sys.exit(1)
    except ConnectionError:
        pass
    signal.pause()  # like the real one, an orphaned rank keeps its memory


if __name__ == "__main__":
    main()
