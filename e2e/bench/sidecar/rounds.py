"""`python -m e2e.bench.sidecar.rounds PROGRAMS`, in an empty network: measure, and print JSON.

The name of each measure ends in the number of streams:

- `cpu_us_per_chunk`: the proxy's user and system time, over the chunks that clients received.
- `chunks_per_s`: received. Below 50 a stream, this machine could not keep the pace.
- `first_byte_p50_ms`, `first_byte_p99_ms`, and `added_p50_ms`, which is the median less direct's.
- `new_connection_p50_ms`: the first byte again, but with no connection kept.
- `memory_mib`: the proxy's peak resident set.
- `broken`: streams that ended.

But for `start_s`, from starting the process until it is ready.
"""

import asyncio
import json
import os
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection
from itertools import product
from pathlib import Path

import uvloop

from e2e.bench.sidecar.contenders import Contender, contenders
from e2e.bench.sidecar.load import first_byte_times, streaming
from llmscaler.api.names import ENGINE_PORT, PROXY_PORT

STREAMS = (256, 2560)
WARM_UP_SECONDS = 1
CPU_SECONDS = 3
PROBE_SECONDS = 1.5
START_SECONDS = 30


def main(programs: Path) -> dict[str, dict[str, float]]:
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # The proxy has a core to itself, and the engine and the clients share the rest.
    *others, own = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, others or [own])
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1) as prober:
        # Forked now, it inherits no stream's socket.
        prober.submit(int).result()
        entrants = {"direct": None, **contenders(programs, Path(folder))}
        results: dict[str, dict[str, float]] = {name: {} for name in entrants}
        for count, (name, contender) in product(STREAMS, entrants.items()):
            values = results[name]
            with ExitStack() as stack:
                stack.enter_context(_running(_engine(count)))
                proxy = None
                if contender:
                    proxy, values["start_s"] = stack.enter_context(_running(contender, own))
                for measure, value in uvloop.run(_round(prober, proxy, count)).items():
                    values[f"{measure}_{count}"] = value
            median = f"first_byte_p50_ms_{count}"
            values[f"added_p50_ms_{count}"] = values[median] - results["direct"][median]
    return results


def _engine(streams: int) -> Contender:
    command = [sys.executable, "-m", "e2e.bench.sidecar.engine", str(streams)]
    return Contender([*command], ready_at=(ENGINE_PORT, "/health"))


async def _round(prober: Executor, proxy: int | None, count: int) -> dict[str, float]:
    port = PROXY_PORT if proxy else ENGINE_PORT

    async def probe(*, keep_alive: bool) -> list[float]:
        timing = prober.submit(first_byte_times, port, PROBE_SECONDS, keep_alive=keep_alive)
        return [seconds * 1e3 for seconds in await asyncio.wrap_future(timing)]

    async with streaming(port, count) as tally:
        if tally.ended:
            raise RuntimeError(f"{tally.ended} of {count} streams were refused")
        await asyncio.sleep(WARM_UP_SECONDS)
        # Apart from the timed requests, whose cost is not that of a chunk.
        began, chunks, cpu = time.monotonic(), tally.chunks, cpu_seconds(proxy)
        await asyncio.sleep(CPU_SECONDS)
        chunks, cpu = tally.chunks - chunks, cpu_seconds(proxy) - cpu
        rate = chunks / (time.monotonic() - began)
        kept, fresh = await probe(keep_alive=True), await probe(keep_alive=False)
        values = {
            "chunks_per_s": rate,
            "first_byte_p50_ms": statistics.median(kept),
            "first_byte_p99_ms": statistics.quantiles(kept, n=100, method="inclusive")[-1],
            "new_connection_p50_ms": statistics.median(fresh),
            "broken": tally.ended,
        }
        if proxy:
            values |= {"cpu_us_per_chunk": cpu / chunks * 1e6, "memory_mib": peak_mib(proxy)}
        return values


@contextmanager
def _running(contender: Contender, core: int | None = None) -> Iterator[tuple[int, float]]:
    """Its process ID, and the seconds that it took to be ready."""
    pinning = [] if core is None else ["taskset", "--cpu-list", str(core)]
    began = time.monotonic()
    with subprocess.Popen(
        [*pinning, *contender.command], env=os.environ | contender.env, stdout=sys.stderr
    ) as process:
        try:
            while not _answers(*contender.ready_at):
                if process.poll() is not None or time.monotonic() > began + START_SECONDS:
                    raise RuntimeError(f"{contender.command[0]} did not start")
                time.sleep(0.005)
            yield process.pid, time.monotonic() - began
        finally:
            process.kill()


def _answers(port: int, path: str) -> bool:
    with suppress(OSError), closing(HTTPConnection("127.0.0.1", port, timeout=5)) as connection:
        connection.request("GET", path)
        return connection.getresponse().status == 200
    return False


def cpu_seconds(pid: int | None) -> float:
    if pid is None:
        return 0
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def peak_mib(pid: int) -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


if __name__ == "__main__":
    print(json.dumps(main(Path(sys.argv[1]))))
