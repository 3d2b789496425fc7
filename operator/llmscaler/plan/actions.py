"""What the planner can ask for. Each action is safe alone, whichever of the others fail."""

from dataclasses import dataclass, replace
from datetime import datetime

from llmscaler.api.explanation import Explanation
from llmscaler.api.progress import Progress
from llmscaler.api.router import Router
from llmscaler.api.sidecar import Intent
from llmscaler.api.spec import Revision
from llmscaler.api.status import AutoscalingStatus, Decision, Leak, Status
from llmscaler.common.models import merged
from llmscaler.state.world import DesiredMembers, Pod


@dataclass(frozen=True)
class Event:
    reason: str
    message: str
    warning: bool = False


@dataclass(frozen=True)
class CreateLeader:
    """With several nodes, its followers too: quota then goes to whole engines."""

    revision: Revision


@dataclass(frozen=True)
class CreateFollower:
    leader: Pod
    # 0 in an elastic engine, whose followers have no order.
    node_rank: int = 0


@dataclass(frozen=True)
class CreateActivator:
    revision: Revision


@dataclass(frozen=True)
class CreateBalancer:
    revision: Revision


@dataclass(frozen=True)
class KeepRevision:
    """Make this the newest ControllerRevision."""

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
class AllowScheduling:
    pod: Pod


@dataclass(frozen=True)
class SetLeaderIp:
    pod: Pod
    ip: str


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
    desired: DesiredMembers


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
class SetBalancersBudget:
    # None deletes it.
    min_available: int | None


@dataclass(frozen=True)
class WriteStatus:
    status: Status


Action = (
    CreateLeader
    | CreateFollower
    | CreateActivator
    | CreateBalancer
    | KeepRevision
    | Scale
    | Record
    | SendIntent
    | TrustKey
    | AllowScheduling
    | SetLeaderIp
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
    | SetBalancersBudget
    | WriteStatus
)


@dataclass(frozen=True)
class Wait:
    """Why a pod that is leaving is still there."""

    # Follows "<pod> is".
    reason: str
    deadline: datetime | None
    remedy: str
    # What is done about it now, if anything can be.
    action: Action | None = None

    def doing(self, action: Action | None) -> "Wait":
        return replace(self, action=action)


@dataclass(frozen=True)
class Plan:
    actions: tuple[Action, ...]
    # Something is under way that no event would tell of, so look again soon.
    waiting: bool
    # The next deadline.
    due: datetime | None = None


def record(pod: Pod, changes: Progress, event: Event | None = None) -> Record:
    return Record(pod, merged(pod.progress, changes), event)


def record_intent(pod: Pod, changes: Intent, event: Event | None = None) -> Record:
    """The intent goes on the pod first and to the sidecar later, since either may restart."""
    intent = merged(pod.progress.intent, changes)
    return record(pod, Progress(intent=merged(intent, Intent(serial=intent.serial + 1))), event)
