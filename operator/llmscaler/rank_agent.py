"""Runs the ranks of an elastic vLLM that has no Ray: one `vllm serve` for each.

Every pod's agent reports to the leader's, which says which ranks it is to run. Like the launcher,
it runs on the engine's own Python: the standard library alone, and no syntax newer than 3.9.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import hmac
import json
import os
import signal
import socket
import sys
import threading
import time
import urllib.request
import uuid
from dataclasses import asdict, dataclass
from functools import partial
from http.client import HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

TOKEN_ENV = "LLMSCALER_RANK_TOKEN"
REPORT_SECONDS = 0.25
LOST_AFTER_SECONDS = 15.0
# For a removed rank to exit.
STOP_SECONDS = 30.0
MAX_BODY_BYTES = 1 << 16

Json = dict[str, Any]


@dataclass(frozen=True)
class Rank:
    agent: str
    # Which share of its pod's GPUs it has, and so which port.
    slot: int
    number: int
    # The size of the engine that it starts in, and whether that engine runs already.
    size: int
    joins: bool
    # Tells it from an earlier one in the same place.
    id: str


@dataclass(frozen=True)
class Report:
    agent: str
    ip: str
    # 0 from one that exits.
    slots: int
    # The slots that have a process, and those among them whose port is open.
    busy: list[int]
    listening: list[int]


class Head:
    """The leader's table of pods and ranks. It ends with the leader's container, as they do."""

    def __init__(self, own: Report, launch_size: int, gpus_per_rank: int) -> None:
        self.lock = threading.Lock()
        self._launch_size = launch_size
        self._gpus_per_rank = gpus_per_rank
        self._reports = {own.agent: (own, time.monotonic())}
        self._ranks: list[Rank] = []

    def hear(self, report: Report) -> list[Json]:
        self._reports[report.agent] = report, time.monotonic()
        if not self._ranks:
            self.resize(self._launch_size)
        return [asdict(rank) for rank in self._ranks if rank.agent == report.agent]

    def resize(self, size: int) -> bool:
        """All or nothing. Pods are filled in the order in which they came."""
        taken = {(rank.agent, rank.slot) for rank in self._ranks}
        free = [
            (each.agent, slot)
            for each in self._alive().values()
            for slot in range(each.slots)
            if slot not in each.busy and (each.agent, slot) not in taken
        ]
        if len(self._ranks) + len(free) < size:
            return False
        joins, numbers = bool(self._ranks), range(len(self._ranks), size)
        new = [Rank(*at, n, size, joins, uuid.uuid4().hex) for n, at in zip(numbers, free)]
        self._ranks = self._ranks[:size] + new
        return True

    def table(self) -> Json:
        alive, ranks = self._alive(), []
        for rank in self._ranks:
            report = self._reports[rank.agent][0]
            state = {"alive": rank.agent in alive, "listens": rank.slot in report.listening}
            ranks.append({**asdict(rank), "ip": report.ip, **state})
        pods = [asdict(each) for each in alive.values()]
        return {"ranks": ranks, "pods": pods, "gpus_per_rank": self._gpus_per_rank}

    def _alive(self) -> dict[str, Report]:
        since = time.monotonic() - LOST_AFTER_SECONDS
        heard = {agent: r for agent, (r, at) in self._reports.items() if r.slots and at > since}
        # A restarted container takes the place of the one before it.
        latest = {report.ip: agent for agent, (report, _) in self._reports.items()}
        return {agent: report for agent, report in heard.items() if latest[report.ip] == agent}


class HeadRoutes(BaseHTTPRequestHandler):
    timeout = 5

    def __init__(self, head: Head, *arguments: Any) -> None:
        self._head = head
        super().__init__(*arguments)

    def do_POST(self) -> None:
        offered = self.headers.get("Authorization", "").encode()
        if not hmac.compare_digest(offered, authorization().encode()):
            self.send_error(403)
            return
        body = json.loads(self.rfile.read(min(int(self.headers["Content-Length"]), MAX_BODY_BYTES)))
        with self._head.lock:
            if self.path == "/report":
                answer: object = self._head.hear(Report(**body))
            elif self.path == "/size":
                answer = self._head.resize(body["size"])
            else:
                answer = self._head.table()
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_: object) -> None:
        """There are several requests a second."""


def authorization() -> str:
    return f"Bearer {os.environ[TOKEN_ENV]}"


def serve_head(head: Head, ip: str, port: int) -> None:
    ThreadingHTTPServer.address_family = socket.AF_INET6 if ":" in ip else socket.AF_INET
    server = ThreadingHTTPServer((ip, port), partial(HeadRoutes, head))
    threading.Thread(target=server.serve_forever, daemon=True).start()


async def pass_on(
    leader_ip: str, port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    """A rank listens on loopback, as its admin routes need no key. Only the leader gets through."""

    async def copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        with contextlib.closing(sink), contextlib.suppress(OSError):
            while data := await source.read(1 << 16):
                sink.write(data)
                await sink.drain()

    with contextlib.closing(writer), contextlib.suppress(OSError):
        if writer.get_extra_info("peername")[0] == leader_ip:
            from_rank, to_rank = await asyncio.open_connection("127.0.0.1", port)
            await asyncio.gather(copy(reader, to_rank), copy(from_rank, writer))


class Agent:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._name = uuid.uuid4().hex
        self._running: dict[Rank, asyncio.subprocess.Process] = {}
        self._stopping: dict[Rank, asyncio.Task[None]] = {}
        self._listening: set[Rank] = set()

    async def run(self) -> str | None:
        """Returns why it cannot go on, or None after SIGTERM."""
        options, head = self._options, None
        if options.ip == options.leader:
            head = Head(self._report(), options.size, options.gpus_per_rank)
            serve_head(head, options.ip, options.head_port)
        else:
            for port in range(options.port, options.port + options.slots):
                await asyncio.start_server(partial(pass_on, options.leader, port), options.ip, port)
        told_to_stop, fault = asyncio.Event(), None
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, told_to_stop.set)
        while not (told_to_stop.is_set() or (fault := self._fault(head))):
            if (wanted := await self._send(self._report())) is not None:
                await self._follow([Rank(**each) for each in wanted])
            await asyncio.sleep(REPORT_SECONDS)
        await self._send(Report(self._name, options.ip, 0, [], []))
        await asyncio.gather(*map(self._stop, self._running.values()))
        return fault

    def _fault(self, head: Head | None) -> str | None:
        for rank, process in self._running.items():
            if process.returncode is not None and rank not in self._stopping:
                return f"rank {rank.number} exited with status {process.returncode}"
        # Once the engine is up, its sidecar deals with a loss.
        if head is None or self._listening:
            return None
        with head.lock:
            lost = (each for each in head.table()["ranks"] if not each["alive"])
        return next((f"rank {each['number']} on {each['ip']} is gone" for each in lost), None)

    def _report(self) -> Report:
        for rank in self._running.keys() - self._listening:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self._options.port + rank.slot)) == 0:
                    self._listening.add(rank)
        busy, listening = ([r.slot for r in ranks] for ranks in (self._running, self._listening))
        return Report(self._name, self._options.ip, self._options.slots, busy, listening)

    async def _send(self, report: Report) -> list[Json] | None:
        leader = self._options.leader
        host = f"[{leader}]" if ":" in leader else leader
        request = urllib.request.Request(
            f"http://{host}:{self._options.head_port}/report",
            json.dumps(asdict(report)).encode(),
            {"Authorization": authorization()},
        )

        def post() -> list[Json]:
            # The engine's container may have a proxy set, for downloads.
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(request, timeout=3) as reply:
                return list(json.load(reply))

        try:
            return await asyncio.to_thread(post)
        except (OSError, ValueError, HTTPException):
            return None

    async def _follow(self, wanted: list[Rank]) -> None:
        for rank in self._running.keys() - set(wanted):
            if rank not in self._stopping:
                self._stopping[rank] = asyncio.create_task(self._stop(self._running[rank]))
            elif self._stopping[rank].done():
                del self._stopping[rank], self._running[rank]
                self._listening.discard(rank)
        for rank in set(wanted) - self._running.keys():
            self._running[rank] = await asyncio.create_subprocess_exec(
                *self._command(rank), env=self._environment(rank), start_new_session=True
            )

    def _command(self, rank: Rank) -> list[str]:
        ours = {
            "--port": self._options.port + rank.slot,
            "--data-parallel-size": rank.size,
            "--data-parallel-rank": rank.number,
            "--data-parallel-address": self._options.leader,
        }
        others = [word for word in self._options.command if word.partition("=")[0] not in ours]
        return [*others, *(f"{flag}={value}" for flag, value in ours.items())]

    def _environment(self, rank: Rank) -> dict[str, str]:
        values = {**os.environ, "VLLM_ELASTIC_EP_SCALE_UP_LAUNCH": str(int(rank.joins))}
        slots, gpus = self._options.slots, self._options.gpus_per_rank
        if slots > 1:
            listed = values.get("CUDA_VISIBLE_DEVICES")
            devices = listed.split(",") if listed else [str(n) for n in range(slots * gpus)]
            values["CUDA_VISIBLE_DEVICES"] = ",".join(devices[rank.slot * gpus :][:gpus])
        return values

    async def _stop(self, process: asyncio.subprocess.Process) -> None:
        with contextlib.suppress(ProcessLookupError, asyncio.TimeoutError):
            process.terminate()
            await asyncio.wait_for(process.wait(), STOP_SECONDS)
        # Its workers, which hold the GPUs, can outlive it.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()


def main() -> str | None:
    parser = argparse.ArgumentParser(description="Run the ranks of an elastic vLLM.")
    for name in ("ip", "leader"):
        parser.add_argument(f"--{name}", required=True)
    for name in ("head-port", "port", "slots", "gpus-per-rank", "size"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("command", nargs="+")
    return asyncio.run(Agent(parser.parse_args()).run())


if __name__ == "__main__":
    sys.exit(main())
