"""What every pod needs while it lives, and what a pod that stays needs besides."""

from datetime import datetime, timedelta

from llmscaler.api.progress import Progress
from llmscaler.api.sidecar import Intent
from llmscaler.plan import routers
from llmscaler.plan.actions import (
    Action,
    AddFinalizer,
    Event,
    Explain,
    ReadGpus,
    SendIntent,
    SetGate,
    TrustKey,
    record,
    record_intent,
)
from llmscaler.plan.pods import settings
from llmscaler.plan.pods.desired import Keep
from llmscaler.plan.pods.routing import Route
from llmscaler.protocol.resize import resize_phase
from llmscaler.state.world import Pod, World

MIN_READING_INTERVAL = timedelta(seconds=1)


def reads_and_sends(pod: Pod, now: datetime) -> list[Action]:
    """Actions that write nothing to the pod, and so can go beside one that does."""
    actions: list[Action] = []
    if pod.state and pod.state.intent != pod.progress.intent and not _is_ahead(pod):
        actions.append(SendIntent(pod))
    if pod.node and lacks_devices(pod):
        # Back off with the pod's age: some devices never show in the kubelet's list.
        interval = max(MIN_READING_INTERVAL, (now - pod.created) / 10)
        if pod.node.reading is None or now - pod.node.reading.asked_at >= interval:
            actions.append(ReadGpus(pod.node.name, pod.revision.gpu.resource))
    return actions


def lacks_devices(pod: Pod) -> bool:
    allocated = pod.ip is not None and not pod.ended
    return allocated and _can_be_checked(pod) and pod.progress.devices is None


def sync_metadata(pod: Pod, world: World, route: Route) -> Action | None:
    if not pod.trusts_our_key and not pod.ended:
        return TrustKey(pod)
    if pod.state and _is_ahead(pod):
        return record(pod, Progress(intent=pod.state.intent))
    # Uninstalling removes it, and leaves the pod serving.
    if pod.owned and pod.revision.gpus_per_pod and not (pod.finalizer or pod.deleted or pod.ended):
        return AddFinalizer(pod)
    intent, hold = pod.progress.intent, _can_be_checked(pod)
    told = Route(*(getattr(intent, name) for name in Route._fields))
    if (intent.hold, told) != (hold, route) and not pod.ended:
        return record_intent(pod, Intent(hold=hold, **route._asdict()))
    if changes := settings.changes(pod, world):
        return record_intent(pod, changes)
    if pod.progress.devices is None and (devices := _allocated_devices(pod, world.namespace)):
        return record(pod, Progress(devices=devices))
    spec = world.deployment.spec if world.deployment and pod.owned else None
    if spec and pod.finalizer and pod.progress.on_leak != spec.gpu.release.on_leak:
        return record(pod, Progress(on_leak=spec.gpu.release.on_leak))
    if (noted := routers.to_note(pod, world)) != pod.progress.routers:
        return record(pod, Progress(routers=noted))
    return _report_cuts(pod)


def sync_service(pod: Pod, *, behind_balancers: bool) -> Action | None:
    if behind_balancers == bool(pod.progress.behind_balancers) or pod.ended:
        return None
    return record(pod, Progress(behind_balancers=behind_balancers or None))


def _is_ahead(pod: Pod) -> bool:
    """Its annotation has gone back, as after a restore. The sidecar would refuse every command."""
    return pod.state is not None and pod.state.intent.serial > pod.progress.intent.serial


def _report_cuts(pod: Pod) -> Action | None:
    state = pod.state
    # A drain that has run out of time cuts nothing until the pod is told to stop.
    if state is None or state.cut == pod.progress.cut or (state.drained and not state.terminating):
        return None
    if state.cut < pod.progress.cut:
        # A restarted sidecar counts from 0.
        return record(pod, Progress(cut=state.cut))
    if state.lost_worker:
        cause = state.lost_worker
    elif state.dead or resize_phase(state).failed:
        cause = "its engine was unresponsive"
    elif state.drained:
        cause = "the drain reached its deadline"
    else:
        cause = "a resize had waited for drain.timeoutSeconds"
    message = f"{pod.name}: {cause}; {state.cut - pod.progress.cut} requests were cut"
    return record(pod, Progress(cut=state.cut), Event("RequestsCut", message, warning=True))


def keep(desired: Keep) -> Action | None:
    pod = desired.pod
    if pod.progress.intent.draining:
        # A follower may be given ranks again.
        ranks = pod.progress.intent.ranks or None
        return record_intent(pod, Intent(draining=False, ranks=ranks))
    if pod.progress.leaving_since:
        event = Event("DrainTakenBack", f"{pod.name} is needed again")
        return record(pod, Progress(leaving_since=None, draining_since=None), event)
    if desired.serves is not None and desired.serves != bool(pod.gate):
        return SetGate(pod, desired.serves, "Serving" if desired.serves else "NotServing")
    if desired.ranks != pod.progress.intent.ranks:
        return record_intent(pod, Intent(ranks=desired.ranks), _resize_event(pod, desired.ranks))
    return Explain(pod, None) if pod.explanation else None


def _resize_event(pod: Pod, ranks: int | None) -> Event | None:
    placement = pod.state.placement if pod.state else None
    if placement is None or ranks in (None, placement.size):
        return None
    return Event("Resizing", f"{pod.name}: from {placement.size} to {ranks} ranks")


def _can_be_checked(pod: Pod) -> bool:
    """The hold lasts as long as the finalizer, so the verdict is on record before either goes."""
    return pod.finalizer and pod.node is not None and pod.node.has_evidence


def _allocated_devices(pod: Pod, namespace: str) -> list[str]:
    if not (pod.node and pod.node.reading):
        return []
    return sorted(
        device
        for each in pod.node.reading.report.allocations
        if (each.namespace, each.pod) == (namespace, pod.name)
        and each.resource in (None, pod.revision.gpu.resource)
        for device in each.devices
    )
