"""An LLMDeployment and a plain Deployment, behind one interface."""

import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from e2e.harness.kubectl import Json
from e2e.harness.namespace import Namespace
from e2e.harness.objects import hpa
from e2e.scenarios.steps import is_ready

OURS = "llmscaler"
GPU = "nvidia.com/gpu"
PORT = 8000
SERVE = ("vllm", "serve", "sim")
# Each reply then names the pod that made it.
SIGNED = ("--served-model-name", "$(POD_IP)", "sim")
ENGINE_DRAIN = ("--shutdown-timeout=45", "--api-server-count=1")
# As long as llmscaler gives kube-proxy to drop an endpoint.
UNROUTE_SECONDS = 2


@dataclass
class Ours:
    space: Namespace
    name: str
    spec: Json = field(default_factory=dict)

    async def start(self, size: int) -> str:
        await self.space.deploy(self.name, replicas=size, **self.spec)
        await self.space.settled(self.name, size)
        return await self.space.url(self.name)

    async def scale(self, size: int) -> None:
        await self.space.scale(self.name, size)

    async def resize(self, ranks: int) -> None:
        await self.scale(ranks)
        await self.space.settled(self.name, ranks)


@dataclass
class Plain:
    space: Namespace
    name: str
    command: Sequence[str] = SERVE
    pre_stop: Json | None = None
    grace_seconds: int = 30
    gpus: int = 1
    env: Sequence[Json] = ()
    strategy: str = "RollingUpdate"

    async def start(self, size: int) -> str:
        spec = {"selector": {"app": self.name}, "ports": [{"port": PORT}]}
        head = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": self.name}}
        await self.space.apply(self.manifest(size), {**head, "spec": spec})
        await self.space.until(
            lambda: sum(map(is_ready, self.pods())) == size, f"{self.name} to be ready"
        )
        return await self.space.url(self.name)

    async def scale(self, size: int) -> None:
        await self.space.kubectl("scale", "deployment", self.name, f"--replicas={size}")

    def pods(self) -> list[Json]:
        return [pod for pod in self.space.all_pods.values() if owner(pod) == self.name]

    def manifest(self, size: int) -> Json:
        pod_ip = {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
        container = {
            "name": "engine",
            "image": os.environ["SIM_IMAGE"],
            "command": self.command,
            "env": [pod_ip, *self.env],
            "resources": {"limits": {GPU: self.gpus}},
            # Not /health, which some releases fail while they resize.
            "readinessProbe": {"tcpSocket": {"port": PORT}, "periodSeconds": 1},
            "lifecycle": {"preStop": self.pre_stop},
        }
        labels = {"app": self.name}
        pod = {"containers": [container], "terminationGracePeriodSeconds": self.grace_seconds}
        return {
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": {"name": self.name},
            "spec": {
                "replicas": size,
                "strategy": {"type": self.strategy},
                "selector": {"matchLabels": labels},
                "template": {"metadata": {"labels": labels}, "spec": pod},
            },
        }


def owner(pod: Json) -> str:
    labels = pod["metadata"]["labels"]
    return str(labels.get("llmscaler.dev/deployment") or labels.get("app"))


def sleep(seconds: int) -> Json:
    return {"sleep": {"seconds": seconds}}


def eager_hpa(deployment: str, metric_of: str, most: int, per_rank: int, window: int) -> Json:
    """Sizes a plain Deployment by an LLMDeployment's metric, with no limit on a step."""
    body = hpa(metric_of, 1, most, per_rank)
    body["metadata"]["name"] = deployment
    body["spec"] |= {
        "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": deployment},
        "behavior": {
            "scaleUp": {"policies": [{"type": "Pods", "value": most, "periodSeconds": 1}]},
            "scaleDown": {"stabilizationWindowSeconds": window},
        },
    }
    return body


@asynccontextmanager
async def arena() -> AsyncIterator[Namespace]:
    """A namespace that is empty when the block ends, so that the next row has the machine."""
    async with Namespace.create("bench") as space:
        yield space
        await space.kubectl("delete", "llm", "--all", "--wait=false")
        # A grace period that has begun cannot be cut short, so no ReplicaSet may begin one.
        for kind in ("deployments", "replicasets"):
            await space.kubectl("delete", kind, "--all", "--cascade=orphan")
        await space.kubectl("delete", "pods", "--selector=app", "--now", "--wait=false")
        await space.until(lambda: not space.all_pods, "the pods to go")
