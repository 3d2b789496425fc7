"""The sidecar's interface: an intent goes in, the observed state comes out."""

from typing import Literal

from pydantic import Field

from llmscaler.api.base import Model
from llmscaler.api.spec import Drain, EngineType, Health

CONFIG_ENV = "LLMSCALER_CONFIG"
API_KEY_ENV = "LLMSCALER_ENGINE_API_KEY"
HOOK_HEADER = "X-Llmscaler-Hook-Token"

INTENT_PATH = "/intent"
STATE_PATH = "/state"
WATCH_PATH = "/watch"
STARTED_PATH = "/started"
READY_PATH = "/ready"
PRE_STOP_PATH = "/pre-stop"

HEARTBEAT_SECONDS = 2.0
# The share of its drain time for which the last pod may go on taking new requests while its
# replacement starts. The rest is kept for finishing them.
LINGER_SHARE = 0.75


class SidecarConfig(Model):
    """Fixed for the life of a pod."""

    engine: EngineType
    drain: Drain
    health: Health
    hold_seconds: int
    # Shared by the pods of one engine, and sent by the kubelet with the preStop hook.
    hook_token: str
    launcher_path: str
    public_key_path: str
    # Set on the leader of an elastic engine.
    gpus_per_elastic_rank: int | None = None
    # Set on its followers.
    leader_ip: str | None = None


class Intent(Model):
    # Rises with each change. It exposes a late or replayed command, and tells a state that
    # answers this intent from one that answered an earlier, equal one.
    serial: int = 0
    draining: bool = False
    ranks: int | None = None
    hold: bool = False


class Load(Model):
    in_flight: int = 0
    queued: int = 0

    @property
    def requests(self) -> int:
        return self.in_flight + self.queued


class Placement(Model):
    """Where an elastic engine's ranks are, and where more could go."""

    rank_ips: list[str]
    node_ips: list[str]
    gpus: int

    @property
    def size(self) -> int:
        return len(self.rank_ips)


class Resize(Model):
    target: int
    # Refused: the engine is as it was. Failed: nothing is known of it, and it must be replaced.
    phase: Literal["Emptying", "Calling", "Verifying", "Refused", "Failed"]
    message: str = ""

    @property
    def running(self) -> bool:
        return self.phase not in ("Refused", "Failed")


class SidecarState(Model):
    intent: Intent = Field(default_factory=Intent)
    # A real inference has succeeded since the engine last started.
    serving: bool = False
    problem: str | None = None
    load: Load = Field(default_factory=Load)
    placement: Placement | None = None
    resize: Resize | None = None
    terminating: bool = False
    drained: bool = False
    # Requests that were still open when a deadline ended the wait for them.
    cut: int = 0
    engine_stopped: bool = False

    def differs_beyond_load(self, other: "SidecarState | None") -> bool:
        return other is None or self != other.model_copy(update={"load": self.load})
