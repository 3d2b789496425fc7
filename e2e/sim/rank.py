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
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from e2e.sim.gpu.memory import CudaError, allocate
from e2e.sim.settings import Settings

STEP_SECONDS = 0.05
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


class Scheduler:
    """Continuous batching: each step gives one token to every running request."""

    def __init__(self, max_num_seqs: int, settings: Settings) -> None:
        self._max_num_seqs = max_num_seqs
        self._settings = settings
        self._prompt_tokens: dict[str, int] = {}
        self._waiting: dict[str, int] = {}  # tokens still to make, by request
        self._running: dict[str, int] = {}
        self._first_token_at: dict[str, float] = {}
        self._pause: str | None = None
        self.is_frozen = False

    def handle(self, message: dict[str, Any]) -> None:
        match message:
            case {"add": request, "max_tokens": max_tokens, "prompt_tokens": prompt_tokens}:
                self._prompt_tokens[request] = prompt_tokens
                self._waiting[request] = max_tokens
            case {"cancel": request}:
                self._forget(request)
            case {"pause": mode}:
                self._pause = mode
            case {"freeze": True}:
                self.is_frozen = True

    def step(self, now: float) -> dict[str, Any]:
        if self._pause is None:
            self._admit(now)
        decoding = [request for request, due in self._first_token_at.items() if due <= now]
        tokens = [] if self._pause == "keep" else decoding
        for request in tokens:
            self._running[request] -= 1
            if not self._running[request]:
                self._forget(request)
        report = {
            "tokens": tokens,
            "paused": self._pause == "keep" or (self._pause == "wait" and not self._running),
        }
        # Statistics come only with a step's output, so a prefill on an idle rank shows nowhere.
        if decoding or not self._running:
            running = sum(request in self._running for request in decoding)
            report["gauges"] = {"running": running, "waiting": len(self._waiting)}
        return report

    def _admit(self, now: float) -> None:
        for request in list(islice(self._waiting, self._max_num_seqs - len(self._running))):
            self._running[request] = self._waiting.pop(request)
            reading = self._prompt_tokens[request] * self._settings.prefill_seconds_per_token
            self._first_token_at[request] = now + self._settings.prefill_seconds + reading

    def _forget(self, request: str) -> None:
        self._prompt_tokens.pop(request, None)
        self._waiting.pop(request, None)
        self._running.pop(request, None)
        self._first_token_at.pop(request, None)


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
            next_step = None if settled else now + STEP_SECONDS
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
        generate(server, Scheduler(spec.max_num_seqs, settings))
    except CudaError as error:
        send(server, {"error": str(error)})
        sys.exit(1)
    except ConnectionError:
        pass
    signal.pause()  # like the real one, an orphaned rank keeps its memory


if __name__ == "__main__":
    main()
