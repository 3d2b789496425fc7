"""Everything that the planner knows about one LLMDeployment, frozen at one moment."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Literal, NamedTuple

from llmscaler.api.explanation import Explanation
from llmscaler.api.gpus import GpuReport
from llmscaler.api.progress import Progress
from llmscaler.api.router import Router
from llmscaler.api.sidecar import SidecarState
from llmscaler.api.spec import Drain, Health, LiveSettings, Revision, Spec
from llmscaler.api.status import LatencyStatus, Status

RETRY_REJECTED_AFTER = timedelta(seconds=10)

PolicyState = Literal["Absent", "Stale", "Current"]


@dataclass(frozen=True)
class Problem:
    """A cause that waiting is unlikely to remove."""

    reason: str
    message: str

    @property
    def is_lack_of_room(self) -> bool:
        """Ending another pod might help."""
        over_quota = self.reason == "PodRejected" and "exceeded quota" in self.message
        return over_quota or self.reason in ("Unschedulable", "SchedulingGated")


class Stage(NamedTuple):
    """How far Kubernetes has come with a pod that is not ready."""

    name: Literal["Scheduling", "Admission", "Setup", "Init", "Running"]
    since: datetime
    # The scheduler, the node or the init container; once it runs, what else is not ready.
    detail: str = ""


class PodEvent(NamedTuple):
    reason: str
    message: str
    is_warning: bool


class Exit(NamedTuple):
    # In UTC, as the API server writes it.
    time: str
    message: str


@dataclass(frozen=True)
class GpuSample:
    report: GpuReport
    # When it was asked for, so that what it shows is no older than this.
    asked_at: datetime


@dataclass(frozen=True)
class Node:
    name: str
    exists: bool = True
    # Cordoned, about to be removed, or out of reach.
    departing: bool = False
    # By its kubelet's own word, as while it shuts down.
    not_ready: bool = False
    # Whether anything there can tell what is on this pod's GPUs.
    has_evidence: bool = False
    # Why its node agent does not count.
    agent_problem: str | None = None
    reading: GpuSample | None = None
    # Its GPUs are time-sliced or under MPS.
    shares_gpus: bool = False
    # The leaked devices that it is tainted for.
    tainted_for: frozenset[str] = frozenset()
    # Whether it has the taint itself, and not only on those devices.
    is_tainted: bool = False
    # Why it may not be tainted, if so.
    taint_refusal: str | None = None


@dataclass(frozen=True)
class Pod:
    name: str
    uid: str
    engine: str
    # The spec's own, if that would make the same pod. Its times may differ: see `settings`.
    revision: Revision
    progress: Progress
    created: datetime
    initial_settings: LiveSettings
    # False if its LLMDeployment is gone, even when a namesake has taken its place.
    owned: bool = True
    trusts_our_key: bool = True
    node: Node | None = None
    # When the kubelet took it on, and gave it its GPUs.
    admitted: datetime | None = None
    ip: str | None = None
    # For a follower: the address that it joins. With several nodes, the leader is told it too.
    leader_ip: str | None = None
    node_rank: int = 0
    # It has our scheduling gate.
    gated: bool = False
    # None until it has been opened once.
    gate: bool | None = None
    gate_changed: datetime | None = None
    ready: bool = False
    containers_ready: bool = False
    engine_started: bool = False
    restarts: int = 0
    # How the engine's container last exited, in an engine with several nodes.
    last_exit: Exit | None = None
    problem: Problem | None = None
    stage: Stage | None = None
    # The kubelet's last, while it takes long over the pod.
    event: PodEvent | None = None
    # Set once the pod is deleted: the end of its grace period, and its length.
    deadline: datetime | None = None
    grace: timedelta = timedelta()
    ended: bool = False
    # The kubelet's account of why it ended.
    end_message: str = ""
    finalizer: bool = False
    # None while the sidecar is silent.
    state: SidecarState | None = None
    sidecar_started: datetime | None = None
    # Why it is silent, once it has been for a while.
    unreachable: str | None = None
    skips_hold: bool = False
    do_not_disrupt: bool = False
    explanation: Explanation | None = None
    # Set by `routers.marked`: a router has yet to use it; has given it up for good; may use it.
    unlisted: bool = False
    isolated: bool = False
    used_by: str | None = None

    @property
    def leads(self) -> bool:
        return self.name == self.engine

    @property
    def settings(self) -> LiveSettings:
        return self.progress.intent.settings or self.initial_settings

    @property
    def deleted(self) -> bool:
        return self.deadline is not None

    @property
    def terminating(self) -> bool:
        """Past the point where it could be kept."""
        told_to_stop = self.state and (self.state.terminating or self.state.engine_stopped)
        return self.deleted or self.ended or bool(told_to_stop)

    @property
    def leaving(self) -> bool:
        return self.terminating or self.progress.leaving_since is not None

    @property
    def failure(self) -> str | None:
        return (
            f"the kubelet ended it: {self.end_message}" if self.ended and not self.deleted else None
        )

    @property
    def unschedulable(self) -> bool:
        return self.problem is not None and self.problem.is_lack_of_room


@dataclass(frozen=True)
class DesiredMembers:
    """Who belongs in a router, as "host:port". Any other member is someone else's."""

    wanted: frozenset[str] = frozenset()
    unwanted: frozenset[str] = frozenset()
    # What the status remembers of `RouterView.isolated`.
    isolated: frozenset[str] = frozenset()


@dataclass(frozen=True)
class RouterView:
    """What the pods of one router have of our members."""

    # The last that was handed over.
    desired: DesiredMembers | None = None
    # Every pod of the router that runs has been read.
    known: bool = False
    listed: frozenset[str] = frozenset()
    # May be sent requests: listed and not isolated, or added and not listed yet.
    in_use: frozenset[str] = frozenset()
    # Wanted, but not yet used by every pod of the router.
    missing: frozenset[str] = frozenset()
    # Removed but still listed, by a router that cannot take a removal back.
    isolated: frozenset[str] = frozenset()
    problem: str | None = None
    removal_is_final: bool = False


@dataclass(frozen=True)
class Rejection:
    """The API server's refusal of something that we tried to create."""

    problem: Problem
    at: datetime

    def is_due(self, now: datetime) -> bool:
        """For another try."""
        return now - self.at >= RETRY_REJECTED_AFTER

    def is_recent(self, now: datetime) -> bool:
        """An older one would have been renewed, if the object were still wanted."""
        return now - self.at < 2 * RETRY_REJECTED_AFTER


@dataclass(frozen=True)
class LLMDeployment:
    generation: int
    # None if it cannot be read or must not be acted on, which `invalid` explains.
    spec: Spec | None
    status: Status
    invalid: Problem | None = None
    # Whoever last set `spec.replicas` did not use /scale, as autoscalers and `kubectl scale` do.
    size_is_from_manifest: bool = False
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class World:
    namespace: str
    name: str
    # None once it is deleted. Its pods still need seeing off.
    deployment: LLMDeployment | None
    pods: tuple[Pod, ...] = ()
    activators: tuple[Pod, ...] = ()
    balancers: tuple[Pod, ...] = ()
    # What the spec's balancers are made from, which includes our own image.
    balancer_revision: Revision | None = None
    # The names of the model, as far as the spec tells.
    model_names: tuple[str, ...] = ()
    # By pod UID, if there are balancers: equal for engines that can continue each other's replies.
    model_keys: Mapping[str, str] = field(default_factory=dict)
    # Those of its ControllerRevisions, oldest first.
    revisions: tuple[Revision, ...] = ()
    # The last of them, or the spec's own if that would make the same pods.
    served: Revision | None = None
    # The API server has just been away, so a pod that has left the Service may still be in it.
    routes_may_be_stale: bool = False
    # The name of an HPA that targets the deployment.
    hpa: str | None = None
    # What `autoscaling.latency` makes of the traffic.
    latency: LatencyStatus | None = None
    # By query: its latest value, or why there is none.
    answers: Mapping[str, float | str] = field(default_factory=dict)
    # The port of the Service, if that exists and selects our pods.
    service_port: int | None = None
    has_service: bool = False
    network_policy: PolicyState = "Absent"
    routers: Mapping[Router, RouterView] = field(default_factory=dict)
    # Of our PodDisruptionBudget, if that exists.
    min_available: int | None = None
    balancers_min_available: int | None = None
    # The nodes of the leaks in the status, by name and resource.
    leak_nodes: Mapping[tuple[str, str], Node] = field(default_factory=dict)
    budget_rejection: Rejection | None = None
    balancers_budget_rejection: Rejection | None = None
    policy_rejection: Rejection | None = None
    revision_rejection: Rejection | None = None
    # By the digest of the pod's revision.
    pod_rejections: Mapping[str, Rejection] = field(default_factory=dict)
    service_rejection: Rejection | None = None

    @property
    def proxies(self) -> tuple[Pod, ...]:
        return self.activators + self.balancers

    def pod_rejection(self, revision: Revision) -> Rejection | None:
        return self.pod_rejections.get(digest(revision)) if self.pod_rejections else None


def digest_of_engine(revision: Revision) -> str:
    """Without the times and probes, which make no engine faster."""
    return digest(revision.model_copy(update={"drain": Drain(), "health": Health()}))


def digest(revision: Revision) -> str:
    """Without the probe, as a pod may be made with an earlier one."""
    document = revision.model_dump_json(exclude_none=True, exclude={"health": {"probe"}})
    return hashlib.sha256(document.encode()).hexdigest()[:10]
