"""What the operator reports on an LLMDeployment."""

from typing import Literal

from pydantic import AwareDatetime, Field

from llmscaler.api.base import Json, Model
from llmscaler.api.explanation import Explanation, Phase
from llmscaler.api.gpus import DraDevice
from llmscaler.api.router import Router
from llmscaler.api.traffic import Costs

Truth = Literal["True", "False", "Unknown"]
Outcome = Literal["Released", "Leaked", "Unverified", "NodeGone"]


class Condition(Model):
    type: str
    """Ready, Reconciling, Stalled, Available, GPUsReleased or Autoscaling."""
    status: Truth
    """Whether it holds."""
    reason: str
    """The cause, in one word."""
    message: str
    """The cause, in a sentence."""
    last_transition_time: AwareDatetime
    """When `status` last changed."""
    observed_generation: int
    """The generation that this describes."""


class Leak(Model):
    device: str
    """The GPU."""
    resource: str
    """Its extended resource."""
    used_mib: int
    """The memory that was still in use."""
    holder: str
    """The processes that held it."""
    pids: list[int] = Field(default_factory=list)
    """Their ids, if the source tells."""
    pod_uid: str
    """The pod that left it behind."""
    claimed_as: DraDevice | None = None
    """Set if the pod had it by a claim."""


class Verdict(Model):
    pod: str
    """The pod that left."""
    node: str
    """The node it ran on."""
    devices: list[str]
    """Its GPUs."""
    outcome: Outcome
    """What became of them."""
    message: str
    """The evidence."""
    time: AwareDatetime
    """When this was decided."""
    leaks: list[Leak] | None = None
    """What is leaked. A leak is taken off this list when its GPU reads clean."""


class Failure(Model):
    pod: str
    """A pod that was given up because it, or the engine that it leads, had failed."""
    revision: str
    """A digest of the spec that it was made from."""
    message: str
    """What happened to it."""
    time: AwareDatetime
    """When it was given up."""


class RecentFailure(Failure):
    attempt: int = 1
    """1 for a pod that replaced no failed one, 2 for its replacement, and so on. 0 if its node
    shut down."""


class FailedResize(Failure):
    pod: str
    """The leader of the engine that failed to resize."""
    time: AwareDatetime
    """When it failed."""
    ranks: int
    """The size that the engine was to have."""
    replicas: int
    """`spec.replicas` at the time."""


class FailedPlacement(Failure):
    pod: str
    """The leader of an engine of which only a part found room."""
    attempt: int
    """How many have been given up in a row."""
    placed_engines: int
    """How many engines had room then. When that changes, the attempts start afresh."""


class EngineStatus(Model):
    name: str
    """The engine's leader pod."""
    phase: Phase
    """Where it is in its life."""
    ranks: int
    """How many replicas it counts as: its data-parallel size if it is elastic, and otherwise 1."""
    desired_ranks: int
    """The size it is meant to have."""
    pods: list[str]
    """Its pods, the leader first."""
    updated: bool
    """Whether it was made from the current spec."""
    stale_settings: list[str] | None = None
    """Fields whose earlier values it keeps until it is replaced, as its sidecar is too old to take
    new ones."""


class BalancerStatus(Model):
    replicas: int
    """How many balancer pods are wanted."""
    ready_replicas: int
    """How many are in the Service. With none, the engines are."""
    older_engines: int | None = None
    """Engines whose sidecar is too old to refuse a request, so that each balancer limits them by
    its own count."""


class ServedModels(Model):
    revision: str
    """A digest of the `model` and `engine` that they were listed with."""
    data: list[Json]
    """The entries of `/v1/models`."""


class RolloutStatus(Model):
    placed_ranks: int
    """The most ranks that have had room since the rollout began."""
    desired_ranks: int
    """The size that was asked for, until `rollout.schedulingTimeoutSeconds` passed."""
    no_room_since: AwareDatetime | None = None
    """Since when a new pod has found no room. Once the timeout has passed, this stays."""


class RouterStatus(Model):
    router: Router
    """A router that has, or should have, pods of this deployment."""
    members: list[str] = Field(default_factory=list)
    """The addresses that llmscaler answers for. Any other member is left alone."""
    isolated: list[str] = Field(default_factory=list)
    """Those that the router no longer uses and cannot be given back."""
    problem: str | None = None
    """Why its members cannot be read or changed."""


class Decision(Model):
    time: AwareDatetime
    """When the size was changed."""
    from_replicas: int
    """The size before."""
    to_replicas: int
    """The size after."""
    reason: str
    """The reading that called for it."""


class Low(Model):
    replicas: int
    """A size below the present one."""
    since: AwareDatetime
    """Since when that size would have been enough."""


class LatencyStatus(Model):
    message: str
    """The figures below, in a sentence."""
    replicas_needed: int | None = None
    """The size that the target calls for. Unset until the engine's costs are learned."""
    requests_per_second: float
    """What has arrived in the last minute."""
    requests_per_replica: float | None = None
    """How many such requests a second one rank can serve on time, if they came evenly."""
    on_time_percent: float | None = None
    """Of the requests that ended in about the last five minutes."""
    tail_seconds: float | None = None
    """99% of them had their first token within this time."""
    problem: str | None = None
    """Why no size would meet the target."""
    headroom: float = 1
    """A factor on the work. It rises while requests are late on a size that should be enough."""
    costs: Costs | None = None
    """What has been learned of the engine."""
    revision: str
    """A digest of the spec that `costs` were learned from."""
    time: AwareDatetime
    """When this was written. It follows the load once a minute, or when the need changes."""


class AutoscalingStatus(Model):
    latency: LatencyStatus | None = None
    """Why `autoscaling.latency` asks for its size."""
    lows: list[Low] = Field(default_factory=list)
    """The stabilisation window, largest size first. Kept here, it outlives the operator."""
    lows_checked: AwareDatetime | None = None
    """When `lows` last changed or was confirmed."""
    decisions: list[Decision] = Field(default_factory=list)
    """The latest changes of size, newest last."""


class ApiKey(Model):
    digest: str
    """Its scrypt hash."""
    retired_at: AwareDatetime | None = None
    """Since when no pod has had it from the Secret."""


class UnfinishedStart(Model):
    revision: str
    """A digest of the spec that was to start."""
    reason: str
    """The last reason of `Stalled`, or StartUnfinished."""
    message: str
    """What went with it."""


class Status(Model):
    """The observed state."""

    observed_generation: int | None = None
    """The generation that this status describes."""
    replicas: int = 0
    """Ranks that exist or are starting, and are not leaving."""
    desired_replicas: int = 0
    """`spec.replicas`, rounded up to a size that can be had."""
    ready_replicas: int = 0
    """Ranks that serve."""
    updated_replicas: int = 0
    """Ranks made from the current spec."""
    replicas_in_manifest: bool | None = None
    """Whether a manifest has set a size above 1, so that its removal can be told from a scaling."""
    paused_replicas: int | None = None
    """While `spec.paused` is set: the size up to which lost pods are replaced."""
    selector: str | None = None
    """The label selector of the pods, for the scale subresource."""
    url: str | None = None
    """The model's address in the cluster."""
    start_seconds: int | None = None
    """How long the last engine took from the making of its pod until it served."""
    engines: list[EngineStatus] = Field(default_factory=list)
    """Each engine."""
    leaving: list[Explanation] | None = None
    """Why each pod that is leaving is still there."""
    rollout: RolloutStatus | None = None
    """What a rollout counts its allowance from."""
    balancer: BalancerStatus | None = None
    """The balancer's pods."""
    models: ServedModels | None = None
    """What an activator or a balancer lists while no engine serves."""
    routers: list[RouterStatus] | None = None
    """The members of each router."""
    autoscaling: AutoscalingStatus | None = None
    """What `spec.autoscaling` has decided, and why."""
    gpu_verdicts: list[Verdict] = Field(default_factory=list)
    """What became of the GPUs of the pods that left most recently, newest last."""
    recent_failures: list[RecentFailure] | None = None
    """Failures of the last ten minutes. Each attempt doubles the wait before the next."""
    failed_resizes: list[FailedResize] | None = None
    """Resizes that failed in the last day. A size that is listed twice for one revision is not
    tried again."""
    failed_placements: list[FailedPlacement] | None = None
    """For each revision, the last engine with several `nodes` that gave its room back."""
    unfinished_start: UnfinishedStart | None = None
    """Set while no engine has served since the last was wanted. It outlasts a sleep."""
    api_keys: list[ApiKey] | None = None
    """The API keys that work, so that a new pod knows the one before its own."""
    warnings: list[str] | None = None
    """What in the spec is accepted, but unlikely to do what was meant."""
    conditions: list[Condition] = Field(
        default_factory=list,
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    )
    """Follow the kstatus conventions."""
