"""A namespace of one's own, with a live view of what is in it."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import TypeVar

import aiohttp

from e2e.harness.departures import Departures, condition
from e2e.harness.kubectl import Json, KubectlError, kubectl, watch

EXAMPLES = Path(__file__).resolve().parents[2] / "examples/simulated"
POLL_SECONDS = 0.05
PATIENCE_SECONDS = 120

T = TypeVar("T")


class GaveUpError(AssertionError):
    """What was waited for did not happen."""


class Namespace:
    def __init__(self, name: str) -> None:
        self.name = name
        self.deployments: dict[str, Json] = {}
        self.all_pods: dict[str, Json] = {}
        self.all_events: list[Json] = []
        self._event_uids: set[str] = set()
        # The name of every pod that there has been.
        self.pods_seen: set[str] = set()
        self.statuses: list[Json] = []
        self.departures = Departures()
        # Called after each change to a pod, for checks that must hold at every moment.
        self.on_pod_change: Callable[[], None] = lambda: None

    @classmethod
    @asynccontextmanager
    async def create(cls, prefix: str) -> AsyncIterator["Namespace"]:
        space = cls(f"{prefix}-{secrets.token_hex(3)}")
        await kubectl("create", "namespace", space.name)
        watches = [
            asyncio.create_task(space._follow(root, plural))
            for root, plural in (
                ("/api/v1", "pods"),
                ("/api/v1", "events"),
                ("/apis/llmscaler.dev/v1alpha1", "llmdeployments"),
            )
        ]
        try:
            yield space
        finally:
            for task in watches:
                task.cancel()
            await asyncio.wait(watches)
            await kubectl("delete", "namespace", space.name, "--wait=false", "--ignore-not-found")

    async def kubectl(self, *arguments: str, stdin: str = "") -> str:
        return await kubectl("--namespace", self.name, *arguments, stdin=stdin)

    async def apply(self, *bodies: Json) -> None:
        await self.kubectl("apply", "-f", "-", stdin="\n".join(map(json.dumps, bodies)))

    async def apply_example(self, name: str) -> None:
        await self.kubectl("apply", "-f", str(EXAMPLES / f"{name}.yaml"))

    async def deploy(self, name: str, **spec: object) -> None:
        head = {"apiVersion": "llmscaler.dev/v1alpha1", "kind": "LLMDeployment"}
        await self.apply({**head, "metadata": {"name": name}, "spec": {"model": "sim", **spec}})

    async def change(self, name: str, **spec: object) -> None:
        """Returns once the live view shows the change."""
        patch = ("--type=merge", "--patch", json.dumps({"spec": spec}))
        body = json.loads(await self.kubectl("patch", "llm", name, *patch, "--output=json"))
        generation = body["metadata"]["generation"]
        await self.until(lambda: self.deployments[name]["metadata"]["generation"] >= generation)

    async def scale(self, name: str, replicas: int) -> None:
        await self.kubectl("scale", "llm", name, f"--replicas={replicas}")

    async def settled(self, name: str, replicas: int, seconds: float = PATIENCE_SECONDS) -> None:
        """Wait until it is Ready at this size, with every other pod gone."""

        def is_settled() -> bool:
            body = self.deployments.get(name, {})
            status = body.get("status", {})
            return bool(
                condition(body, "Ready").get("status") == "True"
                and status["observedGeneration"] == body["metadata"]["generation"]
                and status["readyReplicas"] == replicas
                and {pod for engine in status["engines"] for pod in engine["pods"]}
                == set(self.pods(name))
            )

        await self.until(is_settled, f"{name} to be ready at size {replicas}", seconds)
        await self._catch_up_on_events()

    async def url(self, name: str) -> str:
        """The Service's address, once kube-proxy routes it. Only pods use the cluster's DNS."""
        spec = json.loads(await self.kubectl("get", "service", name, "--output=json"))["spec"]
        url = f"http://{spec['clusterIP']}:{spec['ports'][0]['port']}"
        async with asyncio.timeout(PATIENCE_SECONDS):
            while not await _answers(url):
                await asyncio.sleep(0.2)
        return url

    def pods(self, name: str) -> dict[str, Json]:
        return {
            pod_name: pod
            for pod_name, pod in self.all_pods.items()
            if pod["metadata"].get("labels", {}).get("llmscaler.dev/deployment") == name
        }

    async def evict(self, pod: str) -> None:
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        path = f"/api/v1/namespaces/{self.name}/pods/{pod}/eviction"
        await kubectl("create", "--raw", path, "-f", "-", stdin=json.dumps(body))

    async def signal_process(
        self, pod: str, named: str, number: int, container: str = "engine"
    ) -> None:
        """Signal the processes in the container whose command line holds `named`."""
        script = Path(__file__).with_name("signal_process.py").read_text()
        command = ("python3", "-", named, str(int(number)))
        await self.kubectl(
            "exec", "--stdin", pod, f"--container={container}", "--", *command, stdin=script
        )

    def size(self, name: str) -> int:
        return int(self.deployments[name]["spec"]["replicas"])

    async def requests_by_pod(self, name: str) -> dict[str, int]:
        counts = {}
        for pod_name, pod in self.pods(name).items():
            async with aiohttp.request(
                "GET", f"http://{pod['status']['podIP']}:8100/state"
            ) as reply:
                counts[pod_name] = (await reply.json())["load"]["inFlight"]
        return counts

    def events(self, reason: str) -> list[str]:
        return [event["message"] for event in self.all_events if event["reason"] == reason]

    def condition(self, name: str, kind: str) -> Json:
        return condition(self.deployments.get(name, {}), kind)

    async def until(
        self, check: Callable[[], T | None], what: str = "", seconds: float = PATIENCE_SECONDS
    ) -> T:
        deadline = time.monotonic() + seconds
        while not (result := check()):
            if time.monotonic() > deadline:
                raise GaveUpError(f"waited {seconds:g} s for {what or check}\n{self._describe()}")
            await asyncio.sleep(POLL_SECONDS)
        return result

    def _describe(self) -> str:
        lines = [
            f"{name}: {json.dumps(body.get('status'))}" for name, body in self.deployments.items()
        ]
        lines += [f"{event['reason']}: {event['message']}" for event in self.all_events[-40:]]
        return "\n".join(lines)

    async def _follow(self, root: str, plural: str) -> None:
        """Through restarts of the API server."""
        path = f"{root}/namespaces/{self.name}/{plural}"
        while True:
            with suppress(KubectlError):
                await self._watch(path, plural)
            await asyncio.sleep(1)

    async def _watch(self, path: str, plural: str) -> None:
        listed = json.loads(await kubectl("get", "--raw", path))
        names = {item["metadata"]["name"] for item in listed["items"]}
        if plural == "pods":
            self.all_pods = {name: pod for name, pod in self.all_pods.items() if name in names}
        async for change in watch(path):
            if change["type"] == "ERROR":
                return
            kind, body = change["type"], change["object"]
            if plural == "events":
                self._see_event(kind, body)
                continue
            live = self.all_pods if plural == "pods" else self.deployments
            live[body["metadata"]["name"]] = body
            if kind == "DELETED":
                del live[body["metadata"]["name"]]
            if plural == "pods":
                self.pods_seen.add(body["metadata"]["name"])
                self.departures.see_pod(kind, body)
                self.on_pod_change()
            else:
                self.statuses.append(body["status"])

    async def _catch_up_on_events(self) -> None:
        """Their watch can lag behind the others."""
        with suppress(KubectlError):
            listed = await kubectl("get", "--raw", f"/api/v1/namespaces/{self.name}/events")
            events = json.loads(listed)["items"]
            for event in sorted(events, key=lambda each: int(each["metadata"]["resourceVersion"])):
                self._see_event("ADDED", event)

    def _see_event(self, kind: str, event: Json) -> None:
        if kind == "ADDED" and event["metadata"]["uid"] not in self._event_uids:
            self._event_uids.add(event["metadata"]["uid"])
            self.all_events.append({"message": "", **event})
            self.departures.see_event(event)


async def _answers(url: str) -> bool:
    try:
        async with aiohttp.request("GET", f"{url}/health", timeout=aiohttp.ClientTimeout(2)):
            return True
    except (aiohttp.ClientError, TimeoutError):
        return False


def identity(pod: Json) -> tuple[str, list[str]]:
    """Changes if the pod is replaced or one of its containers restarts."""
    status = pod["status"]
    containers = status.get("initContainerStatuses", []) + status["containerStatuses"]
    return pod["metadata"]["uid"], [container["containerID"] for container in containers]
