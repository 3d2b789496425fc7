"""What `status` shows: each deployment's status, joined with its pods and their sidecars."""

import asyncio
from collections import defaultdict
from datetime import datetime

from llmscaler.api import names
from llmscaler.api.base import Json, Model
from llmscaler.api.explanation import Explanation
from llmscaler.api.sidecar import SidecarState
from llmscaler.api.status import Condition, Status
from llmscaler.cli import lookup
from llmscaler.kube.client import Kube
from llmscaler.kube.kinds import PODS
from llmscaler.kube.objects import deployment_of, is_ready
from llmscaler.state import parse
from llmscaler.state.phase import phase_of
from llmscaler.state.pod_errors import problem_of
from llmscaler.state.world import Node, Pod

SIDECARS_AT_ONCE = 32


class PodView(Model):
    name: str
    role: str
    engine: str | None
    phase: str
    node: str | None
    created: datetime
    gpus: list[str] | None
    # None where the sidecar was not heard, and for a follower, which takes no requests.
    in_flight: int | None
    queued: int | None
    kv_cache: float | None
    problem: str | None
    leaving: Explanation | None


class DeploymentView(Model):
    namespace: str
    name: str
    # None once the LLMDeployment is gone and only pods are left.
    model: str | None
    generation: int | None
    status: Status
    pods: list[PodView]

    @property
    def current_condition(self) -> Condition | None:
        return current_condition(self.status, self.generation)


def current_condition(status: Status, generation: int | None) -> Condition | None:
    """Whichever of the three holds, unless the operator has yet to see this spec."""
    kinds = ("Ready", "Reconciling", "Stalled")
    holding = (each for each in status.conditions if each.type in kinds and each.status == "True")
    return next(holding, None) if status.observed_generation == generation else None


async def fetch_views(kube: Kube, name: str | None, everywhere: bool) -> list[DeploymentView]:
    namespace = None if everywhere else kube.namespace
    wanted = name and lookup.bare(name, lookup.DEPLOYMENT_WORDS)
    bodies = {
        (each["metadata"]["namespace"], each["metadata"]["name"]): each
        for each in await lookup.deployments(kube, namespace)
    }
    pods = defaultdict(list)
    for pod in (await kube.list(PODS, namespace))[0]:
        if key := deployment_of(pod):
            pods[key].append(pod)
    limit = asyncio.Semaphore(SIDECARS_AT_ONCE)

    async def view_pod(pod: Json, status: Status) -> PodView:
        async with limit:
            return pod_view(pod, status, await lookup.state_of(kube, pod))

    async def view(key: tuple[str, str]) -> DeploymentView:
        body = bodies.get(key)
        status = parse.stored_status(body or {})
        views = await asyncio.gather(*(view_pod(pod, status) for pod in pods[key]))
        return DeploymentView(
            namespace=key[0],
            name=key[1],
            model=body["spec"]["model"] if body else None,
            generation=body["metadata"]["generation"] if body else None,
            status=status,
            pods=sorted(views, key=lambda pod: (pod.engine or "", pod.name)),
        )

    keys = sorted(key for key in {*bodies, *pods} if wanted in (None, key[1]))
    return await asyncio.gather(*map(view, keys))


def pod_view(pod: Json, status: Status, state: SidecarState | None) -> PodView:
    metadata = pod["metadata"]
    name, labels = metadata["name"], metadata["labels"]
    role = labels.get(
        names.ROLE_LABEL, "balancer" if names.BALANCER_LABEL in labels else "activator"
    )
    parsed = parse.pod(pod, owner_uid=None, public_key="", state=state, view_node=_unseen_node)
    leaving = _explanation(parsed, status)
    error = None if is_ready(pod) else problem_of(pod.get("status", {}), pod["spec"])
    load = state.load if state and role != "follower" else None
    return PodView(
        name=name,
        role=role,
        engine=labels.get(names.ENGINE_LABEL),
        phase=leaving.phase if leaving else _phase(parsed, status),
        node=pod["spec"].get("nodeName"),
        created=metadata["creationTimestamp"],
        gpus=parsed.progress.devices,
        in_flight=load.in_flight if load else None,
        queued=load.queued if load else None,
        kv_cache=load.kv_cache if load else None,
        problem=f"{error.reason}: {error.message}" if error else state and state.problem,
        leaving=leaving,
    )


def _unseen_node(name: str, resource: str, tolerations: list[Json] | None) -> Node:
    return Node(name)


def _phase(pod: Pod, status: Status) -> str:
    """For a pod of which the operator has written no explanation."""
    if pod.deleted:
        return "Terminating"
    if pod.node is None:
        return "Pending"
    # Only a leader's sidecar tells of a resize, and this user may not be allowed to ask it.
    if any(each.phase == "Resizing" and pod.name in each.pods for each in status.engines):
        return "Resizing"
    return phase_of(pod)


def _explanation(pod: Pod, status: Status) -> Explanation | None:
    """The pod's own copy outlives the LLMDeployment."""
    return next((each for each in status.leaving or [] if each.pod == pod.name), pod.explanation)
