"""Steps that several scenarios share."""

import asyncio
import json
from collections import Counter
from typing import Any

import aiohttp

from e2e.harness.departures import condition
from e2e.harness.kubectl import Json
from e2e.harness.load import Reply, complete_once
from e2e.harness.namespace import Namespace, identity
from e2e.harness.objects import gpu_quota, node_tool
from llmscaler.common.prometheus_text import samples

# The kubelet then runs the preStop hook and stops the containers, with no deletionTimestamp.
ENDED_BY_THE_KUBELET = {"spec": {"activeDeadlineSeconds": 1}}
# An `engine` section that needs new pods.
CHANGED = {"args": ["--max-model-len=4096"]}


class PodCounts:
    """The extremes over every moment from now on."""

    def __init__(self, space: Namespace, name: str = "llm") -> None:
        self._space, self._name = space, name
        # Those that have not ended, and so may hold a GPU.
        self.most_pods = 0
        self.fewest_ready = len(ready_pods(space, name))
        space.on_pod_change = self._note

    def _note(self) -> None:
        pods = self._space.pods(self._name).values()
        self.most_pods = max(self.most_pods, sum(p["status"]["phase"] != "Succeeded" for p in pods))
        self.fewest_ready = min(self.fewest_ready, sum(map(is_ready, pods)))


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


async def gone(space: Namespace, *pods: str) -> None:
    await space.until(lambda: not set(pods) & set(space.all_pods), f"{pods} to go")


async def limit_gpus(space: Namespace, gpus: int) -> None:
    """Returns once the quota is enforced."""
    await space.apply(gpu_quota(gpus))
    await space.kubectl("wait", "quota/gpus", "--for=jsonpath={.status.used}")


async def patch_pods(space: Namespace, patch: Json, *pods_and_options: str) -> None:
    await space.kubectl("patch", "pods", *pods_and_options, "--patch", json.dumps(patch))


def ready_pods(space: Namespace, name: str = "llm") -> set[str]:
    return {pod_name for pod_name, pod in space.pods(name).items() if is_ready(pod)}


def balancers(space: Namespace, name: str = "llm") -> dict[str, Json]:
    return {
        pod_name: pod
        for pod_name, pod in space.all_pods.items()
        if pod["metadata"]["labels"].get("llmscaler.dev/balancer") == name
    }


async def moves_of(space: Namespace, name: str = "llm") -> Counter[tuple[str, str]]:
    """By cause and outcome, over all balancers."""
    counts: Counter[tuple[str, str]] = Counter()
    for pod in balancers(space, name):
        async with aiohttp.request("GET", f"http://{address_of(space, pod)}:8100/metrics") as page:
            for each in samples(await page.text(), "llmscaler_balancer_moves_total"):
                counts[each.labels["cause"], each.labels["outcome"]] += int(each.value)
    return counts


async def busiest(space: Namespace, requests: int, name: str = "llm") -> str:
    """The pod with the most, once the engines have that many in all."""
    async with asyncio.timeout(20):
        while sum((counts := await space.requests_by_pod(name)).values()) < requests:
            await asyncio.sleep(0.05)
    return max(counts, key=counts.__getitem__)


def identities(space: Namespace) -> dict[str, tuple[str, list[str]]]:
    return {name: identity(pod) for name, pod in space.all_pods.items()}


def leader_of(space: Namespace, name: str = "llm") -> str:
    [engine] = space.deployments[name]["status"]["engines"]
    return str(engine["name"])


def failure_of(space: Namespace, pod: str, name: str = "llm") -> str | None:
    failures = space.deployments[name]["status"].get("recentFailures", [])
    return next((each["message"] for each in failures if each["pod"] == pod), None)


def address_of(space: Namespace, pod: str) -> str:
    return str(space.all_pods[pod]["status"]["podIP"])


def pod_url(space: Namespace, pod: str) -> str:
    return f"http://{address_of(space, pod)}:8000"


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
