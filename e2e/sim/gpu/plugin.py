"""A kubelet device plugin that advertises simulated devices as `nvidia.com/gpu`."""

import argparse
import asyncio
import logging
import shutil
import signal
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import grpc

from e2e.sim.gpu import dra
from e2e.sim.gpu.memory import DEFAULT_STATE_DIR, create_devices, state_dir

SOCKET_NAME = "sim-gpu.sock"
POLL_SECONDS = 0.5

log = logging.getLogger("sim-gpu-plugin")

# Compiled on import, from a path relative to sys.path.
messages: Any
services: Any
messages, services = grpc.protos_and_services("e2e/sim/gpu/device_plugin.proto")


class DevicePlugin:
    def __init__(self, devices: list[str]) -> None:
        self._devices = devices

    async def GetDevicePluginOptions(self, request: Any, context: Any) -> Any:  # noqa: N802
        return messages.Empty()

    async def ListAndWatch(self, request: Any, context: Any) -> AsyncIterator[Any]:  # noqa: N802
        yield messages.DeviceList(devices=[{"id": d, "health": "Healthy"} for d in self._devices])
        await asyncio.Event().wait()  # the kubelet withdraws the devices when this stream ends

    async def Allocate(self, request: Any, context: Any) -> Any:  # noqa: N802
        mount = {"container_path": str(DEFAULT_STATE_DIR), "host_path": str(state_dir())}
        return messages.AllocateResponse(
            containers=[
                {"envs": {"NVIDIA_VISIBLE_DEVICES": ",".join(c.device_ids)}, "mounts": [mount]}
                for c in request.containers
            ]
        )


def install_library(library: Path) -> None:
    """Replace the node's copy in one step, as a running process may have the old one mapped."""
    folder = state_dir() / "lib"
    folder.mkdir(exist_ok=True)
    staged = folder / "staged"
    shutil.copy(library, staged)
    staged.replace(folder / "libnvidia-ml.so.1")


async def register(kubelet_dir: Path) -> None:
    request = messages.RegisterRequest(
        version="v1beta1", endpoint=SOCKET_NAME, resource_name="nvidia.com/gpu"
    )
    async with grpc.aio.insecure_channel(f"unix:{kubelet_dir}/kubelet.sock") as channel:
        await services.RegistrationStub(channel).Register(request, timeout=10)


async def serve_one_kubelet(plugin: DevicePlugin, kubelet_dir: Path) -> None:
    """Serve until the kubelet restarts, which it announces by deleting every plugin's socket."""
    socket = kubelet_dir / SOCKET_NAME
    server = grpc.aio.server()
    services.add_DevicePluginServicer_to_server(plugin, server)
    server.add_insecure_port(f"unix:{socket}")
    await server.start()
    try:
        await register(kubelet_dir)
        log.info("registered with the kubelet")
        while socket.exists():
            await asyncio.sleep(POLL_SECONDS)
    finally:
        await server.stop(grace=None)


async def serve(plugin: DevicePlugin, kubelet_dir: Path) -> None:
    while True:
        try:
            await serve_one_kubelet(plugin, kubelet_dir)
        except grpc.aio.AioRpcError as error:
            log.warning("cannot register yet: %s", error.details())
            await asyncio.sleep(POLL_SECONDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--node", required=True, help="makes the device ids distinct")
    parser.add_argument("--count", type=int, required=True)
    parser.add_argument("--claimable", type=int, default=0, help="further ones, for DRA")
    parser.add_argument("--library", type=Path, required=True)
    parser.add_argument("--kubelet-dir", type=Path, default="/var/lib/kubelet/device-plugins")
    args = parser.parse_args()

    logging.basicConfig(level=logging.INFO)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    devices = create_devices(state_dir(), args.node, args.count + args.claimable)
    install_library(args.library)

    async def serve_both() -> None:
        by_claim = [dra.serve(args.node, devices[args.count :])] if args.claimable else []
        await asyncio.gather(
            serve(DevicePlugin(devices[: args.count]), args.kubelet_dir), *by_claim
        )

    asyncio.run(serve_both())


if __name__ == "__main__":
    main()
