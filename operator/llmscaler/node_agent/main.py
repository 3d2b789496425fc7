"""The node agent's server. It answers the operator alone."""

import asyncio
import signal
from pathlib import Path

from aiohttp import hdrs, web

from llmscaler.api import gpus, names
from llmscaler.api.gpus import GpuReport
from llmscaler.api.signing import RefusedError, Verifier
from llmscaler.common.http_server import listening
from llmscaler.node_agent.devices import NvmlError, read_devices
from llmscaler.node_agent.pod_resources import KubeletError, read_allocations


async def report(kubelet_socket: str) -> GpuReport:
    try:
        allocations = await asyncio.to_thread(read_allocations, kubelet_socket)
    except KubeletError as error:
        return GpuReport(error=str(error))
    try:
        return GpuReport(allocations=allocations, devices=await read_devices())
    except NvmlError as error:
        return GpuReport(allocations=allocations, error=str(error))


def application(verifier: Verifier, kubelet_socket: str) -> web.Application:
    async def get_report(request: web.Request) -> web.Response:
        try:
            verifier.claims(request.headers.get(hdrs.AUTHORIZATION))
        except RefusedError as error:
            raise web.HTTPForbidden(text=str(error)) from error
        return web.json_response(text=(await report(kubelet_socket)).to_json())

    app = web.Application()
    app.router.add_get(gpus.REPORT_PATH, get_report)
    return app


async def main(pod_uid: str, public_key: Path, kubelet_socket: str) -> None:
    sigterm = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, sigterm.set)
    app = application(Verifier(public_key, pod_uid), kubelet_socket)
    async with listening(app, names.NODE_AGENT_PORT):
        await sigterm.wait()
