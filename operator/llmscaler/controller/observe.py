"""Turns what the cache, the sidecars and the nodes last said into a World. It awaits nothing."""

from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache

from pydantic import ValidationError

from llmscaler.api import names
from llmscaler.api.base import Json, explain
from llmscaler.api.progress import Progress
from llmscaler.api.spec import Revision, Spec
from llmscaler.api.status import Status
from llmscaler.controller.cache import Cache
from llmscaler.controller.evidence import Evidence
from llmscaler.controller.pod_trouble import trouble_of
from llmscaler.controller.queries import Queries
from llmscaler.controller.sidecars import Sidecars
from llmscaler.kube.store import Key
from llmscaler.manifests import service
from llmscaler.plan.world import Deployment, Node, Pod, Rejection, World

_DEPARTURE_TAINTS = {
    ("node.kubernetes.io/unschedulable", "NoSchedule"),
    ("ToBeDeletedByClusterAutoscaler", "NoSchedule"),
    ("karpenter.sh/disrupted", "NoSchedule"),
    # NoExecute only: Kubernetes withholds it when so many nodes fail that the fault is its own.
    ("node.kubernetes.io/unreachable", "NoExecute"),
    ("node.kubernetes.io/not-ready", "NoExecute"),
}


@dataclass
class Rejections:
    """The API server's refusals for one generation of a deployment. Forgetting them is harmless."""

    generation: tuple[str, int]
    pod: Rejection | None = None
    service: Rejection | None = None


@dataclass(frozen=True)
class Snapshot:
    """A World, and the objects that it was read from: writes are conditional on those."""

    world: World
    deployment: Json | None
    service: Json | None
    pods: dict[str, Json]
    rejections: Rejections


@dataclass
class Observer:
    cache: Cache
    sidecars: Sidecars
    evidence: Evidence
    queries: Queries
    public_key: str
    _rejections: dict[Key, Rejections] = field(default_factory=dict)

    def observe(self, key: Key) -> Snapshot:
        body = self.cache.deployments.get(key)
        if body and "deletionTimestamp" in body["metadata"]:
            body = None
        uid = body["metadata"]["uid"] if body else None
        bodies = {pod["metadata"]["name"]: pod for pod in self.cache.pods.group(key)}
        pods = tuple(self._pod(key, each, uid) for each in bodies.values())
        deployment = _deployment(body) if body else None
        policy = deployment.spec.autoscaling if deployment and deployment.spec else None
        ips = {pod.uid: pod.ip for pod in pods if pod.ip and not pod.ended}
        self.sidecars.follow(key, ips, load_matters=policy is not None)
        hpa = min((each["metadata"]["name"] for each in self.cache.hpas.group(key)), default=None)
        queries = [each.query for each in policy.queries or []] if policy and not hpa else []
        activators = {
            name
            for name, each in bodies.items()
            if names.ACTIVATOR_LABEL in each["metadata"]["labels"]
        }
        our_service = self.cache.services.get(key)
        if our_service and not _owned_by(our_service, uid):
            our_service = None
        rejections = self._rejections_of(key, body)
        world = World(
            namespace=key[0],
            name=key[1],
            deployment=deployment,
            pods=tuple(pod for pod in pods if pod.name not in activators),
            activators=tuple(pod for pod in pods if pod.name in activators),
            hpa=hpa,
            answers=self.queries.follow(key, queries),
            service_port=service.working_port(our_service) if our_service else None,
            pod_rejection=rejections.pod,
            service_rejection=rejections.service,
        )
        return Snapshot(world, body, our_service, bodies, rejections)

    def _rejections_of(self, key: Key, body: Json | None) -> Rejections:
        if body is None:
            self._rejections.pop(key, None)
            return Rejections(("", 0))
        generation = body["metadata"]["uid"], body["metadata"]["generation"]
        if key not in self._rejections or self._rejections[key].generation != generation:
            self._rejections[key] = Rejections(generation)
        return self._rejections[key]

    def _pod(self, key: Key, body: Json, owner_uid: str | None) -> Pod:
        metadata, status = body["metadata"], body.get("status", {})
        annotations = metadata.get("annotations", {})
        conditions = {each["type"]: each for each in status.get("conditions", [])}
        holds = {kind: each["status"] == "True" for kind, each in conditions.items()}
        revision = _revision(annotations.get(names.REVISION_ANNOTATION, ""))
        return Pod(
            name=metadata["name"],
            uid=metadata["uid"],
            engine=metadata["labels"].get(names.ENGINE_LABEL, metadata["name"]),
            revision=revision,
            progress=_progress(annotations.get(names.PROGRESS_ANNOTATION, "{}")),
            created=datetime.fromisoformat(metadata["creationTimestamp"]),
            owned=_owned_by(body, owner_uid),
            trusts_our_key=annotations.get(names.PUBLIC_KEY_ANNOTATION) == self.public_key,
            node=self._node(body["spec"], revision),
            ip=status.get("podIP"),
            gate=holds.get(names.GATE),
            gate_changed=_time(conditions.get(names.GATE, {}).get("lastTransitionTime")),
            ready=holds.get("Ready", False),
            containers_ready=holds.get("ContainersReady", False),
            engine_started=names.GATE in holds or _engine_started(status),
            trouble=trouble_of(status),
            deadline=_time(metadata.get("deletionTimestamp")),
            ended=status.get("phase") in ("Succeeded", "Failed"),
            finalizer=names.FINALIZER in metadata.get("finalizers", []),
            state=self.sidecars.state(key, metadata["uid"]),
        )

    def _node(self, pod_spec: Json, revision: Revision) -> Node | None:
        if not (name := pod_spec.get("nodeName")):
            return None
        body = self.cache.nodes.get(("", name))
        source = self.evidence.source(name)
        return Node(
            name=name,
            exists=body is not None,
            departing=body is not None and _departs(body) and _can_move(pod_spec, revision),
            has_evidence=source is not None and source.covers(revision.gpu.resource),
            reading=self.evidence.latest(name),
        )


def _deployment(body: Json) -> Deployment:
    generation = body["metadata"]["generation"]
    try:
        status = Status.model_validate(body.get("status", {}))
    except ValidationError:
        status = Status()
    try:
        return Deployment(generation, Spec.model_validate(body.get("spec")), status)
    except ValidationError as error:
        return Deployment(generation, None, status, invalid=explain(error))


@lru_cache(maxsize=4096)
def _revision(annotation: str) -> Revision:
    """Read with today's defaults, as the spec is, so that a new field or default rolls nothing."""
    try:
        return Revision.model_validate_json(annotation)
    except ValidationError:
        # Equal to no spec, so the pod is replaced.
        return Revision(model="")


@lru_cache(maxsize=8192)
def _progress(annotation: str) -> Progress:
    try:
        return Progress.model_validate_json(annotation)
    except ValidationError:
        return Progress()


def _owned_by(body: Json, uid: str | None) -> bool:
    return any(owner["uid"] == uid for owner in body["metadata"].get("ownerReferences", []))


def _departs(node: Json) -> bool:
    taints = {(taint["key"], taint["effect"]) for taint in node["spec"].get("taints", [])}
    return bool(node["spec"].get("unschedulable") or taints & _DEPARTURE_TAINTS)


def _can_move(pod_spec: Json, revision: Revision) -> bool:
    """Whether a replacement would land elsewhere. If not, we would replace pods without end."""
    template = (revision.pod_template or {}).get("spec")
    pinned = isinstance(template, dict) and template.get("nodeName")
    tolerations = pod_spec.get("tolerations", [])
    return not pinned and all(each.get("key") for each in tolerations)


def _engine_started(status: Json) -> bool:
    return any(
        container["name"] == names.ENGINE_CONTAINER and container.get("containerID")
        for container in status.get("containerStatuses", [])
    )


def _time(text: str | None) -> datetime | None:
    return datetime.fromisoformat(text) if text else None
