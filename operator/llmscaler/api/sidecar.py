"""The sidecar's interface: an intent goes in, the observed state comes out."""

from typing import Literal

from pydantic import AwareDatetime, Field

from llmscaler.api.base import Json, Model
from llmscaler.api.engine import EngineType
from llmscaler.api.gpus import MAX_AGE_SECONDS
from llmscaler.api.spec import HOUR, Drain, Elastic, Health, LiveSettings, Probe
from llmscaler.api.status import ApiKey
from llmscaler.api.traffic import Arrivals, Effort, Target

CONFIG_ENV = "LLMSCALER_CONFIG"
API_KEY_ENV = "LLMSCALER_ENGINE_API_KEY"
HOOK_HEADER = "X-Llmscaler-Hook-Token"

INTENT_PATH = "/intent"
STATE_PATH = "/state"
WATCH_PATH = "/watch"
LOAD_PATH = "/load"
STARTED_PATH = "/started"
METRICS_PATH = "/metrics"
READY_PATH = "/ready"
PRE_STOP_PATH = "/pre-stop"

HEARTBEAT_SECONDS = 2.0
# The share of its drain time for which the last pod may go on taking new requests while its
# replacement starts. The rest is kept for finishing them.
LINGER_SHARE = 0.75
# The operator ends a hold when the release times out. The sidecar's own limit is a backstop.
HOLD_MARGIN_SECONDS = MAX_AGE_SECONDS + 10
# From 2, an intent may have `settings` and a `deadline`; from 3, `balancing`, `target` and
# `behind_balancers`; from 4, `keyring` and `adapters`. A sidecar echoes only the fields that it
# knows, and the operator waits for an equal echo.
PROTOCOL = 4

SidecarRole = Literal["Engine", "ElasticLeader", "Follower", "Activator", "Balancer"]


class SidecarConfig(Model):
    """What a pod is made with."""

    # Older operators write none, and older sidecars tell it from the fields that only one role has.
    role: SidecarRole | None = None
    deployment: str
    engine: EngineType
    drain: Drain
    health: Health
    hold_seconds: int
    on_gpu: bool = True
    # Shared by the pods of one engine, and sent by the kubelet with the preStop hook.
    hook_token: str
    launcher_path: str
    public_key_path: str
    # Set on the leader of an elastic engine.
    gpus_per_elastic_rank: int | None = None
    elastic: Elastic | None = None
    # What in the engine's flags and variables bears on a resize. Only its back end reads them.
    resize_settings: dict[str, str] | None = None
    # Set on its followers.
    leader_ip: str | None = None
    # Set on each pod of an engine with several `nodes`. The file is empty until all have room.
    leader_ip_path: str | None = None
    # Set on an engine with a fixed number of ranks above 1.
    data_parallel: int | None = None
    # Set on an activator, which answers for the model list while the model sleeps.
    served_model: str | None = None
    extra_paths: list[str] | None = None
    # Set on a balancer or an activator: its own progress annotation, which holds its last intent.
    progress_path: str | None = None
    # Set where the API key comes from a Secret. The file may be missing.
    api_key_path: str | None = None
    # The engine serves only once it has the intent's adapters.
    has_adapters: bool | None = None

    def updated(self, settings: LiveSettings | None) -> "SidecarConfig":
        if settings is None:
            return self
        hold_seconds = settings.release_seconds + HOLD_MARGIN_SECONDS
        return self.model_copy(
            update={
                "drain": settings.drain,
                "health": settings.health,
                "hold_seconds": hold_seconds,
            }
        )


class Balancing(Model):
    """What a balancer or an activator needs to know of its deployment."""

    # The UID of each engine that takes requests, by its address. Addresses are reused.
    members: dict[str, str] = Field(default_factory=dict)
    # The addresses of the other balancers.
    peers: list[str] = Field(default_factory=list)
    max_queued_requests: int
    queue_timeout_seconds: int
    # False while clients also call the engines themselves, and would take every place.
    binds_late: bool = True
    # None keeps every reply where it has begun.
    move_after_seconds: float | None = None
    # By UID. A reply can go on only in an engine with the same weights, tokenizer and parsers.
    model_keys: dict[str, str] = Field(default_factory=dict)
    # The answer to /v1/models while no engine serves.
    models: list[Json] = Field(default_factory=list)


class Keyring(Model):
    """The API keys that work beside the one in a pod's own copy of the Secret."""

    keys: list[ApiKey] = Field(default_factory=list)
    overlap_seconds: int = HOUR


class Intent(Model):
    # Rises with each change. It exposes a late or replayed command, and tells a state that
    # answers this intent from one that answered an earlier, equal one.
    serial: int = 0
    draining: bool = False
    # The engine's size. For a follower, 0 says that it holds no rank and is about to be deleted.
    ranks: int | None = None
    hold: bool = False
    # The pods that serve: where an activator sends requests, and an engine while it is paused.
    upstreams: list[str] | None = None
    # Set once they differ from those that the pod was made with.
    settings: LiveSettings | None = None
    # When a drain must end, if the pod's grace period leaves it less than its own timeout.
    deadline: AwareDatetime | None = None
    # To a balancer or an activator, which then ignores `upstreams`.
    balancing: Balancing | None = None
    # To an engine that only balancers are meant to call, so that its drain needs no quiet time.
    behind_balancers: bool | None = None
    # With `autoscaling.latency`, to every pod that takes requests.
    target: Target | None = None
    # To the leader of an engine with several `nodes`: which pod it has lost, and how.
    lost_member: str | None = None
    keyring: Keyring | None = None
    # The source of each LoRA adapter, by name.
    adapters: dict[str, str] | None = None


class Load(Model):
    # In the engine, also if it works on them in the background; and held by the proxy.
    in_flight: int = 0
    queued: int = 0
    last_active: AwareDatetime | None = None
    # From the engine's gauges; None while those are unknown.
    waiting_in_engine: int | None = None
    kv_cache: float | None = None
    # Only while the intent has a `target`.
    arrivals: Arrivals | None = None
    effort: Effort | None = None

    @property
    def requests(self) -> int:
        return self.in_flight + self.queued

    @property
    def waiting(self) -> int | None:
        """Requests that nothing works on yet. The engine's gauge can lag behind our count."""
        if not self.in_flight:
            return self.queued
        if self.waiting_in_engine is None:
            return None
        return self.queued + min(self.waiting_in_engine, self.in_flight)


class Placement(Model):
    """Where an elastic engine's ranks are, and where more could go."""

    rank_ips: list[str]
    node_ips: list[str]
    gpus: int
    # Nodes where the actor of a removed rank still lives.
    lingering_ips: list[str] = Field(default_factory=list)

    @property
    def size(self) -> int:
        return len(self.rank_ips)


class Resize(Model):
    target: int
    # Refused: the engine is as it was. Failed: nothing is known of it, and it must be replaced.
    phase: Literal["Emptying", "Calling", "Verifying", "Refused", "Failed"]
    message: str = ""
    # After a failure: it still answers, and can be used until its replacement does.
    still_serves: bool = False
    # The size before. The runtime goes on listing the ranks of a growth that has failed.
    from_ranks: int | None = None

    @property
    def running(self) -> bool:
        return self.phase not in ("Refused", "Failed")


class SidecarState(Model):
    protocol: int = 1
    intent: Intent = Field(default_factory=Intent)
    # A real inference has succeeded since the engine last started.
    serving: bool = False
    problem: str | None = None
    # The probe in use. A new one takes its place once it has passed; until then, why it fails.
    # Likewise for the first, once the engine has gone on refusing it.
    probe: Probe | None = None
    probe_problem: str | None = None
    # Since when it has shown no progress, once that is long enough to be suspicious.
    stalled_since: AwareDatetime | None = None
    # When the last such stall ended.
    recovered_at: AwareDatetime | None = None
    # For too long for any prompt to explain, though it may only be paused. It still counts as
    # serving: only the operator knows whether anything else does.
    unresponsive: bool = False
    # Unresponsive for health.unresponsiveSeconds, or answering nothing but errors.
    dead: bool = False
    # Which rank has lost a process. The engine cannot recover, and new requests wait for another.
    lost_worker: str | None = None
    load: Load = Field(default_factory=Load)
    placement: Placement | None = None
    # Set once the placement of a serving engine has been unknown for a while.
    placement_problem: str | None = None
    resize: Resize | None = None
    terminating: bool = False
    drained: bool = False
    # Requests that were still open when a deadline ended the wait for them.
    cut: int = 0
    # The drain ran out of time because something kept sending to the pod itself.
    still_called: bool = False
    engine_stopped: bool = False
    # The lasting fields of each entry in the engine's /v1/models.
    models: list[Json] | None = None
    # It is `behind_balancers`, yet something else has called it in the last ten minutes.
    called_directly: bool = False
    serving_since: AwareDatetime | None = None
    # The digest of the key in its copy of the Secret.
    api_key: str | None = None
    # Those of ours that the engine has, and why others would not load.
    adapters: dict[str, str] | None = None
    adapter_problems: dict[str, str] | None = None

    def differs_beyond_load(self, other: "SidecarState | None") -> bool:
        return other is None or vars(self) != vars(other) | {"load": self.load}
