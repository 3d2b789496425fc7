"""The node agent's server. Only the operator gets its report; anyone may ask whether it works."""

import asyncio
import logging
import math
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from aiohttp import hdrs, web

from llmscaler.api import gpus, names
from llmscaler.api.gpus import AgentHealth, GpuReport
from llmscaler.api.signing import RefusedError, Verifier
from llmscaler.common.http_server import listening
from llmscaler.node_agent import pod_resources
from llmscaler.node_agent.devices import NvmlError, has_nvidia_hardware, read_devices
from llmscaler.node_agent.report import joined

log = logging.getLogger(__name__)

CHECK_SECONDS, RECHECK_SECONDS = 30, 3
# A driver can be busy for a moment, and a leaving pod should wait that out.
TOLERATED_SECONDS = 5
# The container runtime brings the driver in only when a container starts.
RESTART_AFTER_SECONDS = 180
HEALTH_MAX_AGE_SECONDS = 1


class Agent:
    def __init__(self, kubelet_socket: str, idle_mib: int = gpus.IDLE_MIB) -> None:
        self.health = AgentHealth(readable_gpus=0, problem="it has not read its GPUs yet")
        self._kubelet_socket = kubelet_socket
        self._idle_mib = idle_mib
        self._has_worked = False
        self._failing_since, self._read_at = time.monotonic(), -math.inf
        self._one_check = asyncio.Lock()

    @property
    def is_ready(self) -> bool:
        return self._has_worked and self._has_failed_for() < TOLERATED_SECONDS

    async def read(self) -> GpuReport:
        report, health = await self._read()
        if health.problem and health.problem != self.health.problem:
            log.error("cannot read this node's GPUs: %s", health.problem)
        if not self.health.problem:
            self._failing_since = time.monotonic()
        self.health, self._read_at = health, time.monotonic()
        self._has_worked |= not health.problem
        return report.model_copy(update={"is_blind": not self.is_ready})

    async def check(self) -> AgentHealth:
        async with self._one_check:
            if time.monotonic() - self._read_at >= HEALTH_MAX_AGE_SECONDS:
                await self.read()
        return self.health

    async def keep_checking(self, stop: asyncio.Event) -> None:
        """Returns when told to stop, or once only a restart can help."""
        while not stop.is_set() and self._has_failed_for() < RESTART_AFTER_SECONDS:
            if self.health.problem or time.monotonic() - self._read_at >= CHECK_SECONDS:
                await self.check()
            with suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), RECHECK_SECONDS)

    def _has_failed_for(self) -> float:
        return time.monotonic() - self._failing_since if self.health.problem else 0

    async def _read(self) -> tuple[GpuReport, AgentHealth]:
        try:
            pods = await asyncio.to_thread(pod_resources.read, self._kubelet_socket)
        except pod_resources.KubeletError as error:
            health = AgentHealth(readable_gpus=0, problem=str(error), kubelet_answers=False)
            return GpuReport(error=str(error)), health
        try:
            report = joined(pods, await read_devices(), self._idle_mib)
        except NvmlError as error:
            report = GpuReport(allocations=pods.allocations, error=str(error))
        readable = sum(each.used_mib is not None for each in report.devices)
        is_offered = any(each.startswith(gpus.RESOURCE_PREFIX) for each in pods.offered)
        if readable or not (is_offered or has_nvidia_hardware()):
            return report, AgentHealth(readable_gpus=readable)
        errors = (report.error, *(each.error for each in report.devices), "NVML lists no GPU")
        problem = next(filter(None, errors))
        health = AgentHealth(readable_gpus=0, problem=problem)
        return report.model_copy(update={"error": problem}), health


def application(verifier: Verifier, agent: Agent) -> web.Application:
    async def get_report(request: web.Request) -> web.Response:
        try:
            verifier.claims(request.headers.get(hdrs.AUTHORIZATION))
        except RefusedError as error:
            raise web.HTTPForbidden(text=str(error)) from error
        return web.json_response(text=(await agent.read()).to_json())

    async def get_health(_: web.Request) -> web.Response:
        return web.json_response(text=(await agent.check()).to_json())

    async def get_ready(_: web.Request) -> web.Response:
        if not agent.is_ready:
            raise web.HTTPServiceUnavailable(text=agent.health.problem)
        return web.Response()

    app = web.Application()
    app.router.add_get(gpus.REPORT_PATH, get_report)
    app.router.add_get(gpus.HEALTH_PATH, get_health)
    app.router.add_get(gpus.READY_PATH, get_ready)
    return app


async def main(pod_uid: str, public_key: Path, kubelet_socket: str, idle_mib: int) -> None:
    sigterm = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, sigterm.set)
    agent = Agent(kubelet_socket, idle_mib)
    await agent.check()
    async with listening(application(Verifier(public_key, pod_uid), agent), names.NODE_AGENT_PORT):
        await agent.keep_checking(sigterm)
    if not sigterm.is_set():
        sys.exit(agent.health.problem)
