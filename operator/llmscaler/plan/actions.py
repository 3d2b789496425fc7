"""What the planner can ask for. Each action is safe alone, whichever of the others fail."""

from dataclasses import dataclass
from datetime import datetime

from llmscaler.api.explanation import Explanation
from llmscaler.api.progress import Progress
from llmscaler.api.router import Router
from llmscaler.api.spec import Revision
from llmscaler.api.status import AutoscalingStatus, Decision, Leak, Status
from llmscaler.state.world import DesiredMembers, Pod


@dataclass(frozen=True)
class Event:
    reason: str
    message: str
    warning: bool = False


@dataclass(frozen=True)
class CreateLeader:
    revision: Revision


@dataclass(frozen=True)
class CreateFollower:
    leader: Pod


@dataclass(frozen=True)
class CreateActivator:
    revision: Revision


@dataclass(frozen=True)
class KeepRevision:
    """Make this the only ControllerRevision."""

    revision: Revision


@dataclass(frozen=True)
class Scale:
    decision: Decision
    # Written with it, so that the status lists only decisions that took effect.
    memory: AutoscalingStatus


@dataclass(frozen=True)
class Record:
    pod: Pod
    progress: Progress
    event: Event | None = None
    closes_gate: bool = False


@dataclass(frozen=True)
class SendIntent:
    """Tell the sidecar the intent that is already recorded on its pod."""

    pod: Pod


@dataclass(frozen=True)
class TrustKey:
    pod: Pod


@dataclass(frozen=True)
class AddFinalizer:
    pod: Pod


@dataclass(frozen=True)
class Explain:
    pod: Pod
    explanation: Explanation | None


@dataclass(frozen=True)
class SetMembers:
    router: Router
    roster: DesiredMembers


@dataclass(frozen=True)
class SetGate:
    pod: Pod
    open: bool
    reason: str


@dataclass(frozen=True)
class DeletePod:
    pod: Pod
    event: Event


@dataclass(frozen=True)
class ReadGpus:
    node: str
    resource: str


@dataclass(frozen=True)
class TaintNode:
    node: str
    leaks: tuple[Leak, ...]
    # The pod that left them.
    leaker: str


@dataclass(frozen=True)
class RemoveFinalizer:
    pod: Pod
    # Published first, and only once however often this is retried.
    verdict: Event | None
    # False once an Event that the API server does not take must no longer hold the pod.
    needs_event: bool = True


@dataclass(frozen=True)
class ApplyService:
    port: int


@dataclass(frozen=True)
class DeleteService:
    pass


@dataclass(frozen=True)
class ApplyPolicy:
    """Make the NetworkPolicy what the spec asks for."""


@dataclass(frozen=True)
class DeletePolicy:
    pass


@dataclass(frozen=True)
class ApplyBudget:
    min_available: int


@dataclass(frozen=True)
class WriteStatus:
    status: Status


Action = (
    CreateLeader
    | CreateFollower
    | CreateActivator
    | KeepRevision
    | Scale
    | Record
    | SendIntent
    | TrustKey
    | AddFinalizer
    | Explain
    | SetMembers
    | SetGate
    | DeletePod
    | ReadGpus
    | RemoveFinalizer
    | TaintNode
    | ApplyService
    | DeleteService
    | ApplyPolicy
    | DeletePolicy
    | ApplyBudget
    | WriteStatus
)


@dataclass(frozen=True)
class Wait:
    """A step that has nothing to do yet, but is not done."""


@dataclass(frozen=True)
class Plan:
    actions: tuple[Action, ...]
    # Something depends on time passing, so look again even if nothing changes.
    waiting: bool
    # If not, the one moment at which something does.
    due: datetime | None = None


def record(pod: Pod, event: Event | None = None, **changes: object) -> Record:
    return Record(pod, pod.progress.model_copy(update=changes), event)


def intend(pod: Pod, event: Event | None = None, **changes: object) -> Record:
    """The intent goes on the pod first and to the sidecar later, since either may restart."""
    intent = pod.progress.intent
    return record(
        pod, event, intent=intent.model_copy(update={**changes, "serial": intent.serial + 1})
    )
