"""The one path by which every pod leaves. A step checks and returns; it never blocks."""

from dataclasses import replace
from datetime import datetime, timedelta

from llmscaler.api.status import Outcome, Status
from llmscaler.plan.actions import (
    Action,
    DeletePod,
    Event,
    ReadGpus,
    RemoveFinalizer,
    SetGate,
    TaintNode,
    Wait,
    intend,
    record,
)
from llmscaler.plan.gpu import release
from llmscaler.plan.pods.desired import Leave, drain_cutoff, patience_ends
from llmscaler.state.world import Pod

# How long each of these gets before we go on without it.
KUBELET_FOLLOWS_GATE = timedelta(seconds=10)
SIDECAR_REPORTS_DEADLINE = timedelta(seconds=10)
KUBELET_ENDS_POD = timedelta(seconds=30)
VERDICT_IS_RECORDED = timedelta(seconds=5)
VERDICT_IS_PUBLISHED = timedelta(seconds=10)

VERDICT_REASONS: dict[Outcome, str] = {
    "Released": "GPUReleased",
    "Leaked": "GPULeaked",
    "Unverified": "GPUUnverified",
    "NodeGone": "NodeGone",
}

Step = Action | Wait | None


def leave(fate: Leave, status: Status | None, now: datetime) -> Action | Wait:
    for step in (
        _begin,
        _stop_routing,
        _await_drain,
        _await_engine_stop,
        _await_gpu_release,
        _quarantine,
        # Again, for a pod that ended unseen: it may be the only record of a router's member.
        _await_routers,
    ):
        if outcome := step(fate, now):
            return outcome
    return _let_go(fate, status, now)


def is_done_with(pod: Pod, now: datetime) -> bool:
    """On a node that never answers, a deleted pod's object stays. It is no longer our concern."""
    return not pod.finalizer and now - (pod.deadline or now) > KUBELET_ENDS_POD


def drain_deadline(pod: Pod) -> datetime | None:
    """By the sidecar's clock, which starts when it is told to drain or when its hook is run."""
    since = pod.progress.leaving_since
    if since and not pod.going:
        since = pod.progress.draining_since or since
    usual = since + timedelta(seconds=pod.settings.drain.total_seconds) if since else None
    return min(filter(None, (usual, drain_cutoff(pod))), default=None)


def _begin(fate: Leave, now: datetime) -> Step:
    pod = fate.pod
    if pod.progress.leaving_since:
        return record(pod, do_not_disrupt=False) if pod.progress.do_not_disrupt else None
    why = "it was deleted" if pod.deleted else fate.why
    begun = record(pod, Event("Draining", f"{pod.name} is leaving: {why}"), leaving_since=now)
    # In one write: the kubelet takes up one change to a pod each second, and no more.
    return replace(begun, closes_gate=bool(pod.gate) and not (fate.lingers or pod.ended))


def _stop_routing(fate: Leave, now: datetime) -> Step:
    pod = fate.pod
    if pod.ended or pod.progress.intent.draining:
        return None
    if fate.lingers:
        return Wait()
    if pod.gate:
        return SetGate(pod, open=False, reason="Draining")
    # The sidecar's quiet time means little while the pod is still in the Service.
    if pod.ready and not pod.going and now - (pod.gate_changed or now) < KUBELET_FOLLOWS_GATE:
        return Wait()
    if wait := _await_routers(fate, now):
        return wait
    told = intend(pod, draining=True)
    return replace(told, progress=told.progress.model_copy(update={"draining_since": now}))


def _await_routers(fate: Leave, now: datetime) -> Step:
    pod = fate.pod
    waits = pod.used_by and not pod.progress.intent.draining and now < patience_ends(pod, now)
    return Wait() if waits else None


def _await_drain(fate: Leave, now: datetime) -> Step:
    pod = fate.pod
    if pod.deleted:
        return None
    if fate.may_be_routed and now < patience_ends(pod, now):
        return Wait()
    if fate.empty or pod.ended:
        cut = pod.state.load.requests if pod.state else 0
        found = f"{cut} open requests cannot be waited for" if cut else "nothing is left on it"
        if pod.state and pod.state.still_called:
            found += "; at its deadline traffic was still arriving, past the Service"
        return DeletePod(pod, Event("Drained", f"{pod.name}: {found}", warning=bool(cut)))
    if fate.may_force and now - (drain_deadline(pod) or now) > SIDECAR_REPORTS_DEADLINE:
        message = f"{pod.name}: no word of the drain by its deadline"
        return DeletePod(pod, Event("DrainTimedOut", message, warning=True))
    return Wait()


def _await_engine_stop(fate: Leave, now: datetime) -> Step:
    pod = fate.pod
    if pod.progress.stopped_at or pod.node is None:
        return None
    # Container statuses freeze while a pod terminates. The sidecar's SIGTERM is the only sign.
    if pod.ended or (pod.state and pod.state.engine_stopped):
        return record(
            pod, Event("EngineStopped", f"{pod.name}: the engine has exited"), stopped_at=now
        )
    if not pod.node.exists or now - (pod.deadline or now) > KUBELET_ENDS_POD:
        return record(pod, stopped_at=now)
    return Wait()


def _await_gpu_release(fate: Leave, now: datetime) -> Step:
    pod = fate.pod
    never_touched_a_gpu = pod.node is None or (pod.ended and not pod.engine_started)
    if pod.progress.verdict or not pod.finalizer or never_touched_a_gpu:
        return None
    assert pod.node
    if found := release.judge(pod, now):
        return record(pod, verdict=found)
    return ReadGpus(pod.node.name, pod.revision.gpu.resource)


def _quarantine(fate: Leave, now: datetime) -> Step:
    """Before the hold ends: afterwards a taint would race with the scheduler."""
    pod, found = fate.pod, fate.pod.progress.verdict
    if not (
        found and found.leaks and pod.node and pod.finalizer and pod.progress.on_leak == "Taint"
    ):
        return None
    if _is_quarantined(pod) or pod.node.taint_refusal or now - found.time > VERDICT_IS_RECORDED:
        return None
    return TaintNode(pod.node.name, tuple(found.leaks), pod.name)


def _is_quarantined(pod: Pod) -> bool:
    leaks = pod.progress.verdict.leaks if pod.progress.verdict else None
    return bool(pod.node and leaks and {leak.device for leak in leaks} <= pod.node.quarantined)


def _let_go(fate: Leave, status: Status | None, now: datetime) -> Action | Wait:
    pod, found = fate.pod, fate.pod.progress.verdict
    if not pod.finalizer:
        return Wait()
    if found is None:
        return RemoveFinalizer(pod, None)
    in_status = status is None or any(each.pod == pod.name for each in status.gpu_verdicts)
    if not in_status and now - found.time < VERDICT_IS_RECORDED:
        return Wait()
    message = f"{pod.name} on {found.node}: {found.message}"
    if found.leaks and pod.node and pod.progress.on_leak == "Taint":
        refusal = pod.node.taint_refusal or "the API server did not take the taint in time"
        message += "; the node is tainted" if _is_quarantined(pod) else f"; not tainted: {refusal}"
    event = Event(VERDICT_REASONS[found.outcome], message, warning=found.outcome != "Released")
    return RemoveFinalizer(pod, event, needs_event=now - found.time < VERDICT_IS_PUBLISHED)
