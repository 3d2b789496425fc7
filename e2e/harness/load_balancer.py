"""Real HAProxy in front of pods, with the lagging member list of a cloud's load balancer."""

import asyncio
import os
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from e2e.cluster.images import load_image
from e2e.harness.departures import condition
from e2e.harness.endpoints import Endpoints
from e2e.harness.kubectl import Json
from e2e.harness.namespace import POLL_SECONDS, Namespace

NAME = "haproxy"
# As in e2e/haproxy/haproxy.cfg.
PORT = 8000
RUNTIME_API_PORT = 9999


class LoadBalancer:
    def __init__(self, space: Namespace, endpoints: Endpoints, address: str) -> None:
        self.url = f"http://{address}:{PORT}"
        self.members: set[str] = set()
        self._space = space
        self._endpoints = endpoints
        self._address = address
        self._added: set[str] = set()

    @classmethod
    @asynccontextmanager
    async def start(
        cls, space: Namespace, service: str, lag_seconds: float
    ) -> AsyncIterator["LoadBalancer"]:
        image = os.environ["HAPROXY_IMAGE"]
        await asyncio.to_thread(load_image, image)
        await space.apply(_pod(image))
        await space.until(
            lambda: condition(space.all_pods.get(NAME, {}), "Ready").get("status") == "True",
            "HAProxy to listen",
        )
        async with Endpoints.follow(space, service) as endpoints, asyncio.TaskGroup() as tasks:
            balancer = cls(space, endpoints, space.all_pods[NAME]["status"]["podIP"])
            await balancer._set_members(balancer._targets())
            following = tasks.create_task(balancer._follow(lag_seconds))
            yield balancer
            following.cancel()

    def _targets(self) -> set[str]:
        """By the rule of AWS's controller, which pays no heed to a readiness gate."""

        def containers_are_ready(endpoint: Json) -> bool:
            pod = self._space.all_pods.get(endpoint["targetRef"]["name"], {})
            return condition(pod, "ContainersReady").get("status") == "True"

        return {
            address
            for address, endpoint in self._endpoints.listed.items()
            if not endpoint["conditions"].get("terminating")
            and (endpoint["conditions"]["ready"] or containers_are_ready(endpoint))
        }

    async def _follow(self, lag_seconds: float) -> None:
        history: deque[tuple[float, set[str]]] = deque()
        while True:
            history.append((time.monotonic(), self._targets()))
            while time.monotonic() - history[0][0] > lag_seconds and len(history) > 1:
                await self._set_members(history.popleft()[1])
            await asyncio.sleep(POLL_SECONDS)

    async def _set_members(self, addresses: set[str]) -> None:
        for address in addresses - self._added:
            await self._command(f"add server pods/{address} {address}:{PORT}", "registered")
        self._added |= addresses
        for address in addresses - self.members:
            await self._command(f"enable server pods/{address}")
        # Its open requests go on, as with a deregistration delay.
        for address in self.members - addresses:
            await self._command(f"disable server pods/{address}")
        self.members = addresses

    async def _command(self, line: str, expected: str = "") -> None:
        reader, writer = await asyncio.open_connection(self._address, RUNTIME_API_PORT)
        try:
            writer.write(f"{line}\n".encode())
            answer = (await reader.read()).decode().strip()
        finally:
            writer.close()
        assert expected in answer if expected else not answer, f"{line}: {answer}"


def _pod(image: str) -> Json:
    probe = {"tcpSocket": {"port": PORT}, "periodSeconds": 1}
    container = {"name": NAME, "image": image, "startupProbe": probe}
    spec = {"terminationGracePeriodSeconds": 1, "containers": [container]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": NAME}, "spec": spec}
