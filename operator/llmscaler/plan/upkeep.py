"""What every pod needs while it lives, and what a pod that stays needs besides."""

from datetime import datetime, timedelta

from llmscaler.plan import routing
from llmscaler.plan.actions import (
    Action,
    AddFinalizer,
    Event,
    Explain,
    ReadGpus,
    SendIntent,
    SetGate,
    TrustKey,
)
from llmscaler.plan.fates import Stay
from llmscaler.plan.records import intend, record
from llmscaler.plan.world import Pod, World

MIN_READING_INTERVAL = timedelta(seconds=1)


def errands(pod: Pod, now: datetime) -> list[Action]:
    """Actions that write nothing to the pod, and so can go beside one that does."""
    actions: list[Action] = []
    if pod.state and pod.state.intent != pod.progress.intent:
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


def bookkeeping(pod: Pod, world: World, upstreams: list[str] | None) -> Action | None:
    if not pod.trusts_our_key and not pod.ended:
        return TrustKey(pod)
    # Uninstalling removes it, and leaves the pod serving.
    if pod.revision.gpus_per_pod and not (pod.finalizer or pod.deleted or pod.ended):
        return AddFinalizer(pod)
    intent, hold = pod.progress.intent, _can_be_checked(pod)
    if (intent.hold, intent.upstreams) != (hold, upstreams) and not pod.ended:
        return intend(pod, hold=hold, upstreams=upstreams)
    if pod.progress.devices is None and (devices := _allocated_devices(pod, world.namespace)):
        return record(pod, devices=devices)
    spec = world.deployment.spec if world.deployment and pod.owned else None
    if spec and pod.finalizer and pod.progress.on_leak != spec.gpu.release.on_leak:
        return record(pod, on_leak=spec.gpu.release.on_leak)
    if (routers := routing.to_note(pod, world)) != pod.progress.routers:
        return record(pod, routers=routers)
    state = pod.state
    # A drain that has run out of time cuts nothing until the pod is told to stop.
    if state and state.cut > pod.progress.cut and (state.terminating or not state.drained):
        cut = state.cut - pod.progress.cut
        dead = state.dead or (state.resize and state.resize.phase == "Failed")
        cause = state.lost_worker or (
            "its engine was unresponsive" if dead else "the drain reached its deadline"
        )
        message = f"{pod.name}: {cause}; {cut} requests were cut"
        return record(pod, Event("RequestsCut", message, warning=True), cut=state.cut)
    return None


def stay(fate: Stay) -> Action | None:
    pod = fate.pod
    if pod.progress.intent.draining:
        return intend(pod, draining=False)
    if pod.progress.leaving_since:
        event = Event("DrainTakenBack", f"{pod.name} is needed again")
        return record(pod, event, leaving_since=None)
    if fate.serves is not None and fate.serves != bool(pod.gate):
        return SetGate(pod, fate.serves, "Serving" if fate.serves else "NotServing")
    if fate.ranks != pod.progress.intent.ranks:
        return intend(pod, _resize_event(pod, fate.ranks), ranks=fate.ranks)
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
