"""What a balancer costs a request and a stream, before stand-ins that do nothing but stream."""

import asyncio
import os
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import uvloop

from e2e.bench.balancer.stage import FRONT, Process, Stage, running
from e2e.bench.contenders import OURS
from e2e.bench.results import Figures
from e2e.bench.sidecar.load import first_byte_times, streaming
from e2e.bench.sidecar.rounds import CPU_SECONDS, WARM_UP_SECONDS, cpu_seconds, peak_mib
from llmscaler.api.names import ENGINE_PORT, PROXY_PORT

PODS = [f"127.0.1.{number}" for number in range(1, 65)]
STREAMS = (256, 2560)
PROBE_SECONDS = 3
MOVABLE = "all movable"
ADDED = "ms added to first byte, both hops"


def measure(stage: Stage) -> Figures:
    figures: Figures = {OURS: {ADDED: _added_ms(stage)}, MOVABLE: {}, "nginx": {}}
    for count in STREAMS:
        balancer = stage.balancer(FRONT, PODS)
        fronts = {OURS: balancer, MOVABLE: balancer, "nginx": stage.nginx(PODS)}
        for name, front in fronts.items():
            pods = running(_stand_in(count, PODS))
            with pods as [stand_ins], running(front) as [pid], _own_core(pid, stand_ins):
                values = uvloop.run(_under_streams(pid, count, movable=name == MOVABLE))
            figures[name] |= {f"{measure}_{count}": value for measure, value in values.items()}
    return figures


def _added_ms(stage: Stage) -> float:
    def median(ip: str, port: int) -> float:
        return statistics.median(first_byte_times(port, PROBE_SECONDS, keep_alive=True, ip=ip))

    engine = "127.0.0.1"
    with (
        running(_stand_in(1, [])),
        running(stage.sidecar(engine)),
        running(stage.balancer(FRONT, [engine])),
    ):
        return 1e3 * (median(FRONT, PROXY_PORT) - median(engine, ENGINE_PORT))


def _stand_in(streams: int, pods: Sequence[str]) -> Process:
    command = [sys.executable, "-m", "e2e.bench.sidecar.engine", str(streams), *pods]
    address = (pods[-1], PROXY_PORT) if pods else ("127.0.0.1", ENGINE_PORT)
    return Process(command, (*address, "/health"))


@contextmanager
def _own_core(pid: int, stand_ins: int) -> Iterator[None]:
    *others, own = cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(pid, [own])
    for each in (0, stand_ins):
        os.sched_setaffinity(each, others or [own])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


async def _under_streams(pid: int, count: int, *, movable: bool) -> dict[str, float]:
    # Until it has heard from every engine.
    await asyncio.sleep(WARM_UP_SECONDS)
    async with streaming(PROXY_PORT, count, FRONT, movable=movable) as tally:
        await asyncio.sleep(WARM_UP_SECONDS)
        began, chunks, cpu = time.monotonic(), tally.chunks, cpu_seconds(pid)
        await asyncio.sleep(CPU_SECONDS)
        chunks, cpu = tally.chunks - chunks, cpu_seconds(pid) - cpu
        return {
            "chunks_per_s": chunks / (time.monotonic() - began),
            "cpu_us_per_chunk": cpu / chunks * 1e6,
            "memory_mib": peak_mib(pid),
            "broken": tally.ended,
        }
