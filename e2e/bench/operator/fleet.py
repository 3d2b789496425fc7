"""A namespace of LLMDeployments whose pods already serve, as far as the API server can tell."""

import asyncio
from collections.abc import Awaitable, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from ipaddress import IPv4Address
from pathlib import Path

from llmscaler.api import names
from llmscaler.api.base import Json
from llmscaler.api.signing import Signer
from llmscaler.api.spec import Spec
from llmscaler.config import Settings
from llmscaler.controller import create
from llmscaler.controller.cluster.signing_key import SigningKey
from llmscaler.kube import kinds
from llmscaler.kube.client import Kube
from llmscaler.manifests import pod
from llmscaler.manifests.params import Owner

PODS_EACH = 4
RESOURCES_PER_NODE = 2
AUTOSCALE_EVERY = 2
AT_ONCE = 8


@dataclass(frozen=True)
class Fleet:
    size: int
    first_ip: IPv4Address
    # Holds the settings and the kubeconfig of the operator that serves it.
    folder: Path

    @property
    def namespace(self) -> str:
        return f"fleet-{self.size}"

    @property
    def operator_account(self) -> str:
        return f"system:serviceaccount:{self.namespace}:llmscaler"

    @property
    def settings(self) -> Path:
        return self.folder / "settings.yaml"

    @property
    def kubeconfig(self) -> Path:
        return self.folder / "kubeconfig"

    @property
    def ips(self) -> list[str]:
        return [str(self.first_ip + offset) for offset in range(self.size * PODS_EACH)]

    def name(self, number: int) -> str:
        return f"model-{number}"

    def node(self, number: int) -> str:
        return f"{self.namespace}-node-{number // RESOURCES_PER_NODE}"


async def populate(kube: Kube, fleet: Fleet) -> None:
    """The pods come from the operator's own manifests, and it finds nothing to change in them."""
    settings, ips = Settings.load(fleet.settings), fleet.ips
    signer = await SigningKey(kube, fleet.namespace, f"{settings.name}-signing-key").load_or_create(
        Signer()
    )

    async def add(number: int) -> None:
        if number % RESOURCES_PER_NODE == 0:
            node = {"namespace": None, "name": fleet.node(number)}
            await kube.create(kinds.NODES, {"metadata": node})
        body = await kube.create(kinds.LLM_DEPLOYMENTS, _deployment(fleet, number))
        owner = Owner(fleet.namespace, fleet.name(number), body["metadata"]["uid"])
        revision = Spec.model_validate(body["spec"]).revision
        for ip in ips[number * PODS_EACH : (number + 1) * PODS_EACH]:
            member = create.new_leader(owner, revision, settings.pods, signer.public_pem)
            manifest = pod.pod(member, settings.pods)
            manifest["spec"]["nodeName"] = fleet.node(number)
            created = await kube.create(kinds.PODS, manifest)
            await kube.replace(kinds.PODS, created | {"status": _serving(created, ip)}, "status")

    await _a_few_at_once(map(add, range(fleet.size)))


def _deployment(fleet: Fleet, number: int) -> Json:
    spec: Json = {"model": f"bench/{fleet.name(number)}", "replicas": PODS_EACH}
    if number % AUTOSCALE_EVERY == 0:
        spec["autoscaling"] = {"maxReplicas": 2 * PODS_EACH}
    metadata = {"namespace": fleet.namespace, "name": fleet.name(number)}
    return {"apiVersion": names.API_VERSION, "kind": names.KIND, "metadata": metadata, "spec": spec}


def _serving(body: Json, ip: str) -> Json:
    """What a kubelet reports of a running pod, at about its usual length."""
    now, uid = datetime.now(UTC).isoformat(timespec="seconds"), body["metadata"]["uid"]
    steps = ("PodScheduled", "PodReadyToStartContainers", "Initialized", "ContainersReady", "Ready")

    def running(container: Json) -> Json:
        return {
            "name": container["name"],
            "image": container["image"],
            "imageID": f"{container['image']}@sha256:{uid.replace('-', '') * 2}",
            "containerID": f"containerd://{uid}-{container['name']}",
            "ready": True,
            "started": True,
            "restartCount": 0,
            "state": {"running": {"startedAt": now}},
            "resources": container.get("resources", {}),
            "volumeMounts": [
                {"name": mount["name"], "mountPath": mount["mountPath"]}
                for mount in container.get("volumeMounts", [])
            ],
        }

    return {
        **body["status"],
        "phase": "Running",
        "podIP": ip,
        "podIPs": [{"ip": ip}],
        "startTime": now,
        "conditions": [
            {"type": step, "status": "True", "lastTransitionTime": now}
            for step in (*steps, names.GATE)
        ],
        "initContainerStatuses": list(map(running, body["spec"]["initContainers"])),
        "containerStatuses": list(map(running, body["spec"]["containers"])),
    }


async def _a_few_at_once(jobs: Iterable[Awaitable[None]]) -> None:
    remaining = iter(jobs)

    async def work() -> None:
        for job in remaining:
            await job

    await asyncio.gather(*(work() for _ in range(AT_ONCE)))
