"""An outside router's pod and Service, as its owner would run them."""

import asyncio
import signal
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import aiohttp

from e2e.harness.kubectl import Json, KubectlError
from e2e.harness.namespace import PATIENCE_SECONDS, GaveUpError, Namespace

NAME = "router"
PORT = 9000


@dataclass(frozen=True)
class RouterPod:
    space: Namespace
    kind: str
    url: str

    @classmethod
    async def start(
        cls, space: Namespace, kind: str, image: str, command: Sequence[str]
    ) -> "RouterPod":
        await space.apply(*_objects(image, command))
        ip = await space.until(
            lambda: space.all_pods.get(NAME, {}).get("status", {}).get("podIP"), "the router's pod"
        )
        return cls(space, kind, f"http://{ip}:{PORT}")

    def entry(self, role: str) -> list[Json]:
        """A `routers` section."""
        return [{"type": self.kind, "service": NAME, "role": role}]

    async def send(self, number: signal.Signals) -> None:
        await self.space.signal_process(NAME, self.kind, number)

    async def crash(self) -> None:
        """Returns once its container has been restarted."""
        try:
            await self.send(signal.SIGKILL)
        except KubectlError as error:
            # The container may end before the command that ended it does.
            if "exit code 137" not in str(error):
                raise
        await self.space.until(
            lambda: self.space.all_pods[NAME]["status"]["containerStatuses"][0]["restartCount"],
            "the router to restart",
        )

    async def call(self, method: str, path: str, body: Json | None = None) -> Json:
        timeout = aiohttp.ClientTimeout(10)
        async with aiohttp.request(method, self.url + path, json=body, timeout=timeout) as reply:
            answer: Json = await reply.json()
        return answer

    async def members(self, role: str) -> set[str]:
        if self.kind == "ascend":
            lists = await self.call("POST", "/instances/add", {"type": role, "instances": []})
            return set(lists[f"current_{role}_instances"])
        workers = (await self.call("GET", "/workers"))["workers"]
        return {w["url"].removeprefix("http://") for w in workers if w["worker_type"] == role}

    async def lists(self, role: str, members: set[str]) -> None:
        """Wait until its list is exactly this."""
        listed = None
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                while listed != members:
                    await asyncio.sleep(0.2)
                    with suppress(aiohttp.ClientError):
                        listed = await self.members(role)
        except TimeoutError:
            raise GaveUpError(f"the router lists {listed} as {role}, not {members}") from None


def addresses(space: Namespace, name: str) -> set[str]:
    return {f"{pod['status']['podIP']}:8000" for pod in space.pods(name).values()}


async def all_busy(space: Namespace, name: str) -> None:
    """Wait until each pod has been seen with a request."""
    idle = set(space.pods(name))
    async with asyncio.timeout(PATIENCE_SECONDS):
        while idle := idle - {pod for pod, n in (await space.requests_by_pod(name)).items() if n}:
            await asyncio.sleep(0.05)


def _objects(image: str, command: Sequence[str]) -> list[Json]:
    container = {
        # The name that `signal_process` looks for.
        "name": "engine",
        "image": image,
        # Under a shell, since a container's first process ignores signals from within.
        "command": ["sh", "-c", '"$@"; exit', "-", *command, "--host=0.0.0.0", f"--port={PORT}"],
        "ports": [{"name": "http", "containerPort": PORT}],
    }
    head = {"apiVersion": "v1", "metadata": {"name": NAME, "labels": {"app": NAME}}}
    pod = {"terminationGracePeriodSeconds": 1, "containers": [container]}
    service = {"selector": {"app": NAME}, "ports": [{"port": 80, "targetPort": "http"}]}
    return [head | {"kind": "Pod", "spec": pod}, head | {"kind": "Service", "spec": service}]
