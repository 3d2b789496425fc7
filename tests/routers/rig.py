"""Routers and their members on loopback addresses of their own."""

import asyncio
import os
import random
import shlex
import sys

import httpx
from aiohttp import web

from e2e.sim.local import SIM_DIR
from llmscaler.api.router import Router
from llmscaler.kube.client import KubeError
from llmscaler.state.world import DesiredMembers
from tests.sidecar.rig import eventually

KEY = ("team", "llm")
PORT = 9000
TICK_SECONDS = 0.05
# Set ASCEND_PROXY to the real script's command line to run the same tests against it.
PROXY = shlex.split(os.environ.get("ASCEND_PROXY", "")) or [
    sys.executable,
    str(SIM_DIR / "bin/ascend-proxy"),
]


def loopback():
    return "127." + ".".join(str(random.SystemRandom().randint(1, 254)) for _ in range(3))


async def serve(stack, handle):
    """Returns its address."""
    runner = web.ServerRunner(web.Server(handle, handler_cancellation=True), shutdown_timeout=0.01)
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, ip := loopback(), PORT).start()
    return f"{ip}:{PORT}"


class Member:
    """Answers at once, but holds a request whose prompt is "hold"."""

    async def start(self, stack):
        self.bodies, self.well, self.release = [], True, asyncio.Event()
        self.address = await serve(stack, self.handle)
        return self

    async def handle(self, request):
        if request.method == "GET":
            return web.json_response({}, status=200 if self.well else 503)
        self.bodies.append(body := await request.json())
        if body["prompt"] == "hold":
            await self.release.wait()
        return web.json_response({"choices": [{"text": self.address}]})


class Process:
    """A router's process, which can be restarted at the same address."""

    def __init__(self, client, command, health):
        self.client, self.command, self.health, self.ip = client, command, health, loopback()
        self.url = f"http://{self.ip}:{PORT}"

    async def start(self):
        self.process = await asyncio.create_subprocess_exec(
            *self.command, f"--host={self.ip}", f"--port={PORT}"
        )
        await eventually(self._answers, 120)

    async def stop(self):
        if self.process.returncode is None:
            self.process.kill()
            await self.process.wait()

    async def _answers(self):
        assert self.process.returncode is None, "the router exited"
        try:
            return await self.client.get(self.url + self.health)
        except httpx.TransportError:
            return None


class AscendProxy(Process):
    def __init__(self, client, prefill, decode):
        flags = [f"--waiting-retry-interval={TICK_SECONDS}"]
        for role, member in (("prefiller", prefill), ("decoder", decode)):
            host, port = member.address.split(":")
            flags += [f"--{role}-hosts={host}", f"--{role}-ports={port}"]
        super().__init__(client, PROXY + flags, "/healthcheck")
        self.prefill, self.decode = prefill, decode

    async def change(self, verb, *members, role="decode"):
        body = {"type": role, "instances": [member.address for member in members]}
        return (await self.client.post(f"{self.url}/instances/{verb}", json=body)).json()

    async def listed(self):
        return set((await self.change("add"))["current_decode_instances"])

    async def lists(self, *members):
        async def check():
            return await self.listed() == addresses(*members)

        await eventually(check)

    async def complete(self, prompt="hello"):
        """Returns the address of the member that decoded it."""
        body = {"prompt": prompt, "max_tokens": 9}
        reply = await self.client.post(f"{self.url}/v1/completions", json=body, timeout=120)
        return reply.json()["choices"][0]["text"]

    async def keep_busy(self):
        """Holds a request at its prefill stage, until the function returned is awaited."""
        request = asyncio.create_task(self.complete("hold"))
        await eventually(lambda: any(body["prompt"] == "hold" for body in self.prefill.bodies))

        async def finish(*members):
            for member in (self.prefill, self.decode, *members):
                member.release.set()
            await request

        return finish


def addresses(*members):
    return frozenset(member.address for member in members)


class Cluster:
    """Answers as the API server would for one Service and its pods."""

    def __init__(self):
        self.ips, self.down = [], False

    async def get(self, kind, namespace, name):
        if self.down:
            raise KubeError("no answer")
        port = {"protocol": "TCP", "port": 80, "targetPort": PORT}
        return {"spec": {"selector": {"app": "router"}, "ports": [port]}}

    async def list(self, kind, namespace, selector):
        return [
            {"metadata": {"name": ip, "uid": ip}, "status": {"phase": "Running", "podIP": ip}}
            for ip in self.ips
        ], 1


class Planner:
    """Drives `Routers` as the loop does, and sees only the views that it is woken for."""

    def __init__(self, make_routers, kind="ascend", role="decode"):
        self.router = Router(type=kind, service="router", role=role)
        self.routers, self.views = make_routers(lambda _: self.look()), []
        self.look()

    def look(self):
        self.views.append(self.routers.views(KEY, [self.router])[self.router])
        self.routers.follow(KEY, {self.router})
        return self.views[-1]

    def want(self, *wanted, unwanted=(), isolated=()):
        desired = DesiredMembers(addresses(*wanted), addresses(*unwanted), addresses(*isolated))
        self.routers.set_members(KEY, self.router, desired)
        self.look()

    async def sees(self, check, seconds=20):
        return await eventually(lambda: check(self.views[-1]) and self.views[-1], seconds)

    async def settled(self, *in_use):
        wanted = addresses(*in_use)
        return await self.sees(lambda v: v.known and not v.missing and v.in_use == wanted)

    def stop(self):
        self.routers.follow(KEY, set())
