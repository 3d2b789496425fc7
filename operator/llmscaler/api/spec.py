"""What a user asks for. The CRD's schema, defaults and rules are generated from these models."""

from functools import cached_property
from math import ceil
from typing import Literal
from zoneinfo import ZoneInfo

from pydantic import ConfigDict, Field, ValidationInfo, field_validator
from pydantic_core import PydanticCustomError

from llmscaler.api import names, owned_flags, shape, templates
from llmscaler.api.base import Fragment, Json, Model, rules
from llmscaler.api.engine import Engine
from llmscaler.api.router import Router

MAX_RANKS = 1024
HOUR, DAY = 3600, 86_400

Probe = Literal["generate", "embed", "rerank", "http"]
Day = Literal["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"]
OnLeak = Literal["Report", "Taint"]


class Cache(Model):
    claim_name: str = Field(min_length=1)
    """A PersistentVolumeClaim that keeps downloaded weights and compiled code between pods. It
    must be ReadWriteMany or ReadOnlyMany, unless all pods run on one node."""


class Release(Model):
    timeout_seconds: int = Field(60, ge=1, le=3600)
    """How long a leaving pod keeps its GPUs while their memory is still in use."""
    on_leak: OnLeak = "Report"
    """`Taint` also keeps new pods off the node until the memory is free, if the chart allows it."""


class Gpu(Model):
    resource: str = Field("nvidia.com/gpu", min_length=1)
    """The extended resource to ask for. With a claim, it only says which taint to tolerate and
    whose exporter to read."""
    device_class_name: str | None = Field(None, min_length=1, max_length=253)
    """Asks for the GPUs by a DRA claim of this class, such as gpu.nvidia.com. Needs Kubernetes
    1.34."""
    per_rank: int | None = Field(None, ge=0, le=64)
    """GPUs for each rank; 0 runs on CPU. Defaults to `engine.tensorParallel` times
    `engine.pipelineParallel`."""
    release: Release = Field(default_factory=Release)
    """How a GPU is confirmed free."""


class Elastic(Model):
    model_config = ConfigDict(
        json_schema_extra=rules(
            (
                "self.minRanksPerEngine <= self.maxRanksPerEngine",
                "minRanksPerEngine must not be above maxRanksPerEngine",
            ),
            (
                "self.ranksPerPod <= self.maxRanksPerEngine",
                "ranksPerPod must not be above maxRanksPerEngine",
            ),
            (
                "self.minRanksPerEngine < self.ranksPerPod"
                " || self.minRanksPerEngine % self.ranksPerPod == 0",
                "an engine starts in one pod or in full ones: make minRanksPerEngine smaller "
                "than ranksPerPod, or a multiple of it",
            ),
        )
    )

    min_ranks_per_engine: int = Field(2, ge=2, le=MAX_RANKS)
    """The size at which an engine starts, and below which it cannot shrink."""
    max_ranks_per_engine: int = Field(8, ge=2, le=MAX_RANKS)
    """The size past which a further engine starts."""
    ranks_per_pod: int = Field(1, ge=1, le=64)
    """How many ranks a pod has GPUs for."""
    backend: Literal["ray", "mp"] | None = None
    """What runs the ranks. Unset: `ray`, which must be in the image. `mp` works on the stock image
    of vLLM 0.33 or later."""


class Adapter(Model):
    name: str = Field(min_length=1, max_length=128, pattern=r"^\S+$")
    """What clients give as `model`."""
    source: str = Field(min_length=1, max_length=512)
    """A Hugging Face name, or a folder in the engine's container. Give new weights a new one."""


class Lora(Model):
    adapters: list[Adapter] | None = Field(
        None,
        max_length=64,
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]},
    )
    """They are loaded and unloaded in the engines that run."""

    @field_validator("adapters")
    @classmethod
    def _has_no_name_twice(cls, adapters: list[Adapter] | None) -> list[Adapter] | None:
        if len({each.name for each in adapters or []}) < len(adapters or []):
            raise PydanticCustomError("repeated_name", "has one name twice")
        return adapters


class Drain(Model):
    model_config = ConfigDict(
        json_schema_extra=rules(
            ("self.minSeconds <= self.timeoutSeconds", "minSeconds must not exceed timeoutSeconds")
        )
    )

    timeout_seconds: int = Field(300, ge=1, le=DAY)
    """How long open requests get to finish. Those still open then are cut."""
    min_seconds: int = Field(0, ge=0, le=DAY)
    """How long a draining pod stays after its last reply, for KV blocks still being read."""
    stop_seconds: int = Field(30, ge=1, le=3600)
    """How long the engine gets to exit after SIGTERM before it is killed."""
    deregistration_seconds: int = Field(0, ge=0, le=3600)
    """How long a pod goes on serving after it has left the Service, for load balancers that lag.
    `timeoutSeconds` counts from its end."""
    notice_seconds: int | None = Field(None, ge=1, le=DAY)
    """On spot nodes: how long an evicted pod has before its machine goes, whatever its grace
    period says. The last pod stops taking requests in time for that."""
    move_after_seconds: int | None = Field(None, ge=0, le=DAY)
    """With a balancer: how long open replies may finish on a leaving pod before they move to
    another. Unset: 30. They never get more than half of the time that the pod has."""

    @property
    def total_seconds(self) -> int:
        return self.deregistration_seconds + self.timeout_seconds


class Health(Model):
    probe: Probe = "generate"
    """The request that proves an engine works. If the engine has no such route, one that it has
    is used. `http` only asks its health route."""
    startup_timeout_seconds: int = Field(1800, ge=1, le=DAY)
    """How long an engine may take to load before it is reported as stalled, or to resize before
    it is replaced."""
    unresponsive_seconds: int = Field(300, ge=1, le=DAY)
    """How long an engine may show no progress before its requests are cut and it is replaced."""


class LiveSettings(Model):
    """What only our own code reads, and so can change in a pod that runs."""

    drain: Drain
    health: Health
    release_seconds: int


class Rollout(Model):
    model_config = ConfigDict(
        json_schema_extra=rules(
            (
                "self.maxSurge > 0 || !has(self.maxUnavailable) || self.maxUnavailable > 0",
                "maxSurge and maxUnavailable cannot both be 0: raise one of them",
            )
        )
    )

    max_surge: int = Field(1, ge=0, le=MAX_RANKS)
    """How many engines may run beyond the desired number."""
    max_unavailable: int | None = Field(None, ge=0, le=MAX_RANKS)
    """How many engines may be missing. Unset: none while there is room for a new one; otherwise
    one, but never the last."""
    scheduling_timeout_seconds: int = Field(600, ge=1, le=DAY)
    """How long a new pod may find no room before an old engine makes way for it, and the longest
    that part of an engine waits for the rest. The default leaves a node autoscaler time to add a
    GPU node."""


class Query(Model):
    query: str = Field(min_length=1, max_length=4096)
    """PromQL that yields one number for the whole deployment."""
    target: float = Field(ge=0.000001)
    """How much of that number one rank should carry."""


class Latency(Model):
    first_token_seconds: float = Field(ge=0.001, le=HOUR)
    """How long a request may wait for its first token, beyond its prompt's own prefill on an idle
    engine. One that is not streamed is judged by its time in a queue."""
    per_token_seconds: float | None = Field(None, ge=0.0001, le=HOUR)
    """How long each further token may take, on average, with one second to spare in a reply."""
    percent: float = Field(95, ge=50, le=99.99)
    """The share of requests that should be on time."""


class Schedule(Model):
    min_replicas: int = Field(ge=1, le=MAX_RANKS)
    """The smallest size during this time. Pods are started early enough to serve at `start`."""
    start: str = Field(pattern="^([01]?[0-9]|2[0-3]):[0-5][0-9]$")
    """A time of day, such as "08:30", in quotes."""
    end: str = Field(pattern="^(([01]?[0-9]|2[0-3]):[0-5][0-9]|24:00)$")
    """The same. If it is not after `start`, it is on the next day."""
    days: list[Day] | None = Field(None, min_length=1, max_length=7)
    """The days on which it starts. Unset: every day."""
    time_zone: str = Field("UTC", max_length=64)
    """An IANA name, such as Europe/Berlin."""

    @field_validator("time_zone")
    @classmethod
    def _is_known(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except (LookupError, ValueError, OSError):
            message = "is no IANA time zone, such as Europe/Berlin"
            raise PydanticCustomError("unknown_zone", message) from None
        return name


class Autoscaling(Model):
    model_config = ConfigDict(
        json_schema_extra=rules(
            ("self.minReplicas <= self.maxReplicas", "minReplicas must not be above maxReplicas")
        )
    )

    min_replicas: int = Field(1, ge=0, le=MAX_RANKS)
    """The smallest size. With 0 the deployment sleeps when idle, and a request wakes it."""
    max_replicas: int = Field(ge=1, le=MAX_RANKS)
    """The largest size."""
    latency: Latency | None = None
    """How long users will wait. The size then follows the work that arrives."""
    schedules: list[Schedule] | None = Field(None, max_length=32)
    """Minimum sizes by time of day and week, up to `maxReplicas`."""
    target_concurrency: int = Field(32, ge=1)
    """Requests in flight for each rank, queued ones included. With `latency`, it counts only until
    the engine's costs are learned."""
    target_kv_cache_percent: int | None = Field(None, ge=1, le=100)
    """How full each rank's KV cache should be."""
    queries: list[Query] | None = Field(None, max_length=8)
    """Further targets, read from the Prometheus that the chart names."""
    stabilization_seconds: int = Field(300, ge=0, le=DAY)
    """How long the need must have been lower before the size follows it down."""
    idle_seconds: int = Field(600, ge=1)
    """With `minReplicas: 0`, how long without a request before the size goes to 0."""
    wake_timeout_seconds: int = Field(600, ge=1, le=DAY)
    """How long a request is held while the model wakes, before it is answered with 503."""
    activator_pod_template: Fragment | None = None
    """A pod's `metadata` and `spec`, merged over the activator's. Its container is `activator`.
    Unset: the labels, pull secrets, tolerations and priority class of `podTemplate`."""

    @field_validator("activator_pod_template")
    @classmethod
    def _is_no_engines(cls, template: Json | None) -> Json | None:
        others = names.ENGINE_CONTAINER, names.BALANCER_CONTAINER
        return _naming_no_container(template, others, names.ACTIVATOR_CONTAINER)


class Service(Model):
    enabled: bool = True
    """Whether to make a Service. Without one, bring your own or name `routers`."""
    port: int = Field(8000, ge=1, le=65535)
    """The Service's port."""


class Balancer(Model):
    replicas: int = Field(2, ge=1, le=16)
    """How many balancer pods to run."""
    max_queued_requests: int = Field(2048, ge=1, le=4096)
    """How many requests may wait in each of them. Further ones are answered with 503."""
    queue_timeout_seconds: int = Field(600, ge=1, le=DAY)
    """How long a request may wait for an engine with room, before it is answered with 503."""
    pod_template: Fragment | None = None
    """A pod's `metadata` and `spec`, merged over the balancer's. Its container is `balancer`."""

    @field_validator("pod_template")
    @classmethod
    def _is_no_engines(cls, template: Json | None) -> Json | None:
        others = names.ENGINE_CONTAINER, names.ACTIVATOR_CONTAINER
        return _naming_no_container(template, others, names.BALANCER_CONTAINER)


class NetworkPolicy(Model):
    enabled: bool = False
    """Closes every port to other deployments' pods, except those for requests and for scrapes."""
    clients: list[Fragment] | None = Field(None, min_length=1, max_length=32)
    """Who may send requests, as in a NetworkPolicy's `from`. Unset: anyone."""


class Revision(Model):
    """The part of a spec that pods are made from. Each pod records its own."""

    model: str = Field(
        max_length=1024,
        json_schema_extra=rules(
            (
                "self.matches('^[^-\\\\s]')",
                "model must be a Hugging Face name or a path, such as Qwen/Qwen3-8B",
            )
        ),
    )
    """A Hugging Face model name, or a path in the engine's container."""
    engine: Engine = Field(default_factory=Engine)
    """The inference server and how it is started."""
    cache: Cache | None = None
    """Where weights and compiled code are kept."""
    gpu: Gpu = Field(default_factory=Gpu)
    """The accelerators of each rank."""
    elastic: Elastic | None = None
    """Makes ranks members of one engine that is resized in place. Needs a mixture-of-experts
    model."""
    lora: Lora | None = None
    """LoRA adapters, for vLLM. Turning it on (`{}` is enough) or off replaces the pods."""
    drain: Drain = Field(default_factory=Drain)
    """How a pod finishes its requests and stops."""
    health: Health = Field(default_factory=Health)
    """How an engine is found to be working."""
    pod_template: Fragment | None = None
    """A pod's `metadata` and `spec`, merged over ours by name. It cannot remove our sidecar,
    labels, hooks or grace period."""

    @property
    def settings(self) -> LiveSettings:
        release_seconds = self.gpu.release.timeout_seconds
        return LiveSettings(drain=self.drain, health=self.health, release_seconds=release_seconds)

    @property
    def gpus_per_rank(self) -> int:
        if self.gpu.per_rank is not None:
            return self.gpu.per_rank
        return self.engine.shards

    @property
    def ranks_per_replica(self) -> int:
        """The planner counts an engine of a fixed shape as one rank, whatever this is."""
        return self.engine.data_parallel or 1

    @property
    def nodes(self) -> int:
        return self.engine.nodes or 1

    @property
    def ranks_per_pod(self) -> int:
        return self.elastic.ranks_per_pod if self.elastic else 1

    @property
    def gpus_per_pod(self) -> int:
        return self.gpus_per_rank * self.ranks_per_replica * self.ranks_per_pod // self.nodes

    def pods_for(self, ranks: int) -> int:
        return ceil(ranks / self.ranks_per_pod) * self.nodes

    @property
    def min_ranks(self) -> int:
        return self.elastic.min_ranks_per_engine if self.elastic else 1

    @property
    def max_ranks(self) -> int:
        return self.elastic.max_ranks_per_engine if self.elastic else 1


class Spec(Revision):
    """The desired state."""

    model_config = ConfigDict(
        json_schema_extra=rules(
            (
                "!has(self.elastic) || !has(self.gpu.perRank)"
                " || self.gpu.perRank == self.engine.tensorParallel",
                "an elastic engine takes engine.tensorParallel GPUs per rank: remove gpu.perRank",
            ),
            (
                "!has(self.elastic) || self.engine.type in ['vllm', 'dynamo']",
                "only vllm and dynamo can be resized in place: remove elastic",
            ),
            (
                "!has(self.autoscaling) || self.autoscaling.minReplicas > 0"
                " || !has(self.routers) || self.routers.size() == 0",
                "a router with no members cannot wake the model: raise autoscaling.minReplicas",
            ),
            (
                "!has(self.elastic) || !has(self.elastic.backend) || self.elastic.backend == 'ray'"
                " || self.engine.type == 'vllm'",
                "only vllm can be resized without Ray: remove elastic.backend",
            ),
            (
                "!has(self.lora) || self.engine.type == 'vllm' && !has(self.elastic)",
                "only a vllm engine that is not elastic can load adapters: remove lora",
            ),
            owned_flags.IF_ELASTIC.rule("self.engine", unless="!has(self.elastic)"),
            *shape.RULES,
        )
    )

    # Never validated against another field: that would make /scale fail for an autoscaler.
    replicas: int = Field(1, ge=0, le=MAX_RANKS)
    """How many engines to run, or with `elastic`, ranks. A size that cannot be had is rounded
    up."""
    autoscaling: Autoscaling | None = None
    """Sets `replicas` from the load. It stands down while an HPA targets this resource."""
    rollout: Rollout = Field(default_factory=Rollout)
    """How pods are replaced when the spec changes, counted in engines."""
    service: Service = Field(default_factory=Service)
    """The Service in front of the engines."""
    balancer: Balancer | None = None
    """Pods behind the Service that queue requests until an engine has room. `{}` turns it on."""
    routers: list[Router] | None = Field(None, max_length=8)
    """Routers that are told of each pod once it serves, and again before it drains."""
    network_policy: NetworkPolicy = Field(default_factory=NetworkPolicy)
    """A NetworkPolicy over the pods."""
    api_key_overlap_seconds: int | None = Field(None, ge=0, le=30 * DAY)
    """How long an API key goes on working after its Secret has got another. Unset: an hour."""
    paused: bool = False
    """Stops scaling and rollouts. Pods that are lost are still replaced."""

    @field_validator("pod_template")
    @classmethod
    def _sets_no_owned_flag(cls, template: Json | None, info: ValidationInfo) -> Json | None:
        """These `args` follow our flags too, and the API server's rules cannot see them."""
        if (engine := info.data.get("engine")) is None:
            return template
        spans_nodes = (engine.nodes or 1) > 1
        also = [owned_flags.IF_ELASTIC] * bool(info.data.get("elastic"))
        also += [owned_flags.PIPELINE] * bool(engine.pipeline_parallel or spans_nodes)
        also += [owned_flags.NODES] * spans_nodes
        if owned := owned_flags.first_among(_engine_args(template), engine.type, also):
            message = "in the engine's args, llmscaler sets {advice}"
            raise PydanticCustomError("owned_flag", message, {"advice": owned.advice})
        return template

    @cached_property
    def revision(self) -> Revision:
        fields = {name: getattr(self, name) for name in Revision.model_fields}
        # onLeak and the adapters shape no pod, so changing them must not replace any.
        release = Release(timeout_seconds=self.gpu.release.timeout_seconds)
        fields["gpu"] = self.gpu.model_copy(update={"release": release})
        return Revision(**fields | {"lora": self.lora and Lora()})

    @cached_property
    def activator_revision(self) -> Revision | None:
        """The part that shapes the activator, if the deployment may sleep."""
        if self.autoscaling is None or self.autoscaling.min_replicas > 0:
            return None
        # A request may be held for the whole wake-up, and then take as long as any other.
        timeout = min(self.autoscaling.wake_timeout_seconds + self.drain.timeout_seconds, DAY)
        return Revision(
            model=self.model,
            engine=Engine(
                type=self.engine.type,
                args=self.engine.args,
                extra_paths=self.engine.extra_paths,
                api_key_secret_ref=self.engine.api_key_secret_ref,
            ),
            gpu=Gpu(per_rank=0),
            drain=Drain(
                timeout_seconds=timeout, deregistration_seconds=self.drain.deregistration_seconds
            ),
            health=Health(startup_timeout_seconds=self.autoscaling.wake_timeout_seconds),
            pod_template=self.autoscaling.activator_pod_template
            or templates.inherited(self.pod_template)
            or None,
        )

    def balancer_revision(self, image: str) -> Revision | None:
        """Without the model and the engine's arguments, which a balancer outlives."""
        if self.balancer is None:
            return None
        timeout = self.balancer.queue_timeout_seconds + self.drain.timeout_seconds
        return Revision(
            model=names.BALANCER_CONTAINER,
            engine=Engine(
                type=self.engine.type,
                image=image,
                extra_paths=self.engine.extra_paths,
                api_key_secret_ref=self.engine.api_key_secret_ref,
            ),
            gpu=Gpu(per_rank=0),
            drain=Drain(
                # It holds no GPU, so it can wait for the longest of replies.
                timeout_seconds=min(max(timeout, HOUR), DAY),
                deregistration_seconds=self.drain.deregistration_seconds,
            ),
            pod_template=self.balancer.pod_template,
        )


def _naming_no_container(template: Json | None, others: tuple[str, ...], own: str) -> Json | None:
    """Our pods are told apart by the names of their containers."""
    for name in others:
        if templates.container(template, name):
            message = "has a container named {name}: the {own}'s is named {own}"
            raise PydanticCustomError("wrong_container", message, {"name": name, "own": own})
    return template


def _engine_args(template: Json | None) -> list[object]:
    args = templates.container(template, names.ENGINE_CONTAINER).get("args")
    return args if isinstance(args, list) else []
