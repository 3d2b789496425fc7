"""Steps that several scenarios share."""

import asyncio
import json
from typing import Any

from e2e.harness.departures import condition
from e2e.harness.kubectl import Json
from e2e.harness.load import Reply, complete_once
from e2e.harness.namespace import Namespace
from e2e.harness.objects import node_tool


async def serving(space: Namespace, replicas: int = 1, name: str = "llm", **spec: Any) -> str:
    """Deploy, wait until it serves, and return its address."""
    await space.deploy(name, replicas=replicas, **spec)
    await space.settled(name, replicas)
    return await space.url(name)


async def open_requests(
    space: Namespace, pod: str, tokens: int, count: int = 2
) -> list[asyncio.Task[Reply]]:
    """Requests to one pod, streamed and not. Returns once its sidecar has them all."""
    tasks = [
        asyncio.create_task(complete_once(pod_url(space, pod), tokens, stream=number % 2 == 0))
        for number in range(count)
    ]
    name = space.all_pods[pod]["metadata"]["labels"]["llmscaler.dev/deployment"]
    async with asyncio.timeout(20):
        while (await space.requests_by_pod(name))[pod] < count:
            await asyncio.sleep(0.05)
    return tasks


async def faults(requests: list[asyncio.Task[Reply]]) -> list[str]:
    return [reply.fault for reply in await asyncio.gather(*requests) if reply.fault]


def leader_of(space: Namespace, name: str = "llm") -> str:
    [engine] = space.deployments[name]["status"]["engines"]
    return str(engine["name"])


def failure_of(space: Namespace, pod: str, name: str = "llm") -> str | None:
    failures = space.deployments[name]["status"].get("recentFailures", [])
    return next((each["message"] for each in failures if each["pod"] == pod), None)


def pod_url(space: Namespace, pod: str) -> str:
    return f"http://{space.all_pods[pod]['status']['podIP']}:8000"


def is_ready(pod: Json) -> bool:
    return (
        condition(pod, "Ready").get("status") == "True"
        and "deletionTimestamp" not in pod["metadata"]
    )


def progress_of(pod: Json) -> Json:
    progress: Json = json.loads(pod["metadata"]["annotations"].get("llmscaler.dev/progress", "{}"))
    return progress


def device_of(pod: Json) -> str:
    return str(progress_of(pod).get("devices", [""])[0])


async def share_memory(space: Namespace, name: str, node: str, device: str, seconds: int) -> None:
    """Start another pod's process that is charged for the engine's memory once the engine dies."""
    await space.apply(node_tool(name, node, "sim-gpu", "inherit", device, str(seconds)))
    await space.until(lambda: is_ready(space.all_pods.get(name, {})))
    async with asyncio.timeout(30):
        while "sharing" not in await space.kubectl("logs", name):
            await asyncio.sleep(0.2)


async def stalled(space: Namespace, reason: str, name: str = "llm") -> str:
    def message() -> str | None:
        found = space.condition(name, "Stalled")
        return (
            found["message"]
            if (found.get("status"), found.get("reason")) == ("True", reason)
            else None
        )

    return await space.until(message, f"{name} to stall with {reason}")
