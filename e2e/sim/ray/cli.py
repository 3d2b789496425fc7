"""`ray start`, for a head or a worker node."""

import argparse
import asyncio
import os
import signal
import sys
from collections.abc import Callable

from e2e.sim import settings
from e2e.sim.gpu.memory import visible_devices
from e2e.sim.ray import client
from e2e.sim.ray.gcs import Gcs
from e2e.sim.ray.raylet import Raylet

VERSION = "2.61.0"
GCS_PORT = 6379
# Real options that change nothing here.
INERT_OPTIONS = (
    "dashboard-agent-listen-port",
    "labels",
    "max-worker-port",
    "memory",
    "metrics-export-port",
    "min-worker-port",
    "node-manager-port",
    "object-manager-port",
    "object-store-memory",
    "ray-client-server-port",
    "resources",
    "temp-dir",
)


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="ray", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"ray, version {VERSION}")
    commands = parser.add_subparsers(required=True, dest="command")
    add = commands.add_parser("start", allow_abbrev=False).add_argument
    add("--head", action="store_true")
    add("--address")
    add("--port", type=int)
    add("--node-ip-address", default="127.0.0.1")
    add("--num-cpus", type=int)
    add("--num-gpus", type=int, default=len(visible_devices()))
    add("--include-dashboard", type=str.lower, choices=("true", "false"))
    add("--dashboard-host", default="127.0.0.1")
    add("--dashboard-port", type=int, default=8265)
    add("--disable-usage-stats", action="store_true")
    add("--block", action="store_true")
    for name in INERT_OPTIONS:
        add(f"--{name}")
    flags = parser.parse_args(argv)
    if flags.head == bool(flags.address):
        sys.exit("give either `--head` or `--address`")
    if not flags.head and (flags.port or flags.include_dashboard):
        sys.exit("`--port` and `--include-dashboard` are only for `--head`")
    return flags


async def start_head(flags: argparse.Namespace) -> str:
    from e2e.sim.ray import dashboard  # workers are spared the cost of importing aiohttp

    gcs, port = Gcs(client.token()), flags.port or GCS_PORT
    await asyncio.start_server(gcs.serve, flags.node_ip_address, port)
    if flags.include_dashboard != "false":
        await dashboard.start(gcs, flags.dashboard_host, flags.dashboard_port)
    return f"{flags.node_ip_address}:{port}"


async def run_node(flags: argparse.Namespace, on_started: Callable[[], None]) -> None:
    address = await start_head(flags) if flags.head else flags.address
    link = await client.connect(
        address, role="node", ip=flags.node_ip_address, gpus=flags.num_gpus, is_head=flags.head
    )
    print("Ray runtime started.", flush=True)
    on_started()
    raylet = asyncio.create_task(Raylet(link).run())
    if not settings.from_environment().hang_on_exit:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, raylet.cancel)
    await raylet


def fork_daemon() -> Callable[[], None]:
    """Go on in a child. The parent exits once the child calls the result, or fails."""
    started_read, started_write = os.pipe()
    if os.fork():
        os.close(started_write)
        os._exit(0 if os.read(started_read, 1) else 1)

    def on_started() -> None:
        nowhere = os.open(os.devnull, os.O_WRONLY)
        for stream in (sys.stdout, sys.stderr):
            os.dup2(nowhere, stream.fileno())
        os.write(started_write, b"1")

    return on_started


def main() -> None:
    flags = parse(sys.argv[1:])
    if settings.from_environment().hang_on_exit:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    on_started = (lambda: None) if flags.block else fork_daemon()
    try:
        asyncio.run(run_node(flags, on_started))
    except asyncio.CancelledError:
        sys.exit(1)  # Ray's status after SIGTERM
    except (RuntimeError, ValueError, OSError) as error:
        sys.exit(f"{type(error).__name__}: {error}")
