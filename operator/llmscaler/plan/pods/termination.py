"""The one path by which every pod leaves. A step checks and returns; it never blocks."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import datetime, timedelta

from llmscaler.api import names
from llmscaler.api.explanation import Explanation
from llmscaler.api.progress import Progress
from llmscaler.api.sidecar import Intent
from llmscaler.api.status import Outcome, Status
from llmscaler.common.models import merged
from llmscaler.plan.actions import (
    Action,
    DeletePod,
    Event,
    Explain,
    ReadGpus,
    Record,
    RemoveFinalizer,
    SetGate,
    TaintNode,
    Wait,
    record,
    record_intent,
)
from llmscaler.plan.gpu import release
from llmscaler.plan.pods.desired import Remove, drain_cutoff, linger_deadline
from llmscaler.protocol import drain
from llmscaler.state.phase import phase_of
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

# Most pods are gone by then, and are spared the writes.
WORTH_EXPLAINING_AFTER = timedelta(seconds=3)

_NO_REMEDY = "Nothing needs doing."


def next_step(desired: Remove, status: Status | None, now: datetime) -> Wait:
    steps: tuple[Callable[[Remove, datetime], Wait | None], ...] = (
        _await_gpu_release,
        _taint_node,
        # Again, for a pod that ended unseen: it may be the only record of a router's member.
        _await_routers,
    )
    match phase_of(desired.pod):
        case "Releasing":
            pass
        case "Stopping":
            steps = (_await_engine_stop, *steps)
        case _:
            draining = (_tell_leader, _stop_routing, _tell_follower, _await_drain)
            steps = (*draining, _await_engine_stop, *steps)
    waits = (wait for step in steps if (wait := step(desired, now)))
    wait = next(waits, None) or _remove_finalizer(desired, status, now)
    return wait.doing(_begin(desired, now) or wait.action)


def explanation(desired: Remove, wait: Wait) -> Explanation:
    pod, phase = desired.pod, phase_of(desired.pod)
    # A follower's hook waits for its engine's requests, which the pod alone does not show.
    if not pod.leaving or (phase == "Stopping" and not desired.empty):
        phase = "Draining"
    # Until its start is on record, a deadline would move with the clock.
    deadline = wait.deadline if pod.progress.leaving_since else None
    return Explanation(
        pod=pod.name,
        phase=phase,
        blocked_by=wait.reason,
        deadline=deadline and deadline.replace(microsecond=0),
        remedy=wait.remedy,
    )


def actions(desired: Remove, wait: Wait, now: datetime) -> Iterator[Action]:
    pod = desired.pod
    if wait.action:
        yield wait.action
    writes_nothing = wait.action is None or isinstance(wait.action, ReadGpus)
    lasts = now - (pod.progress.leaving_since or now) >= WORTH_EXPLAINING_AFTER
    about_to_vanish = pod.deleted and not pod.finalizer and pod.progress.stopped_at
    current = explanation(desired, wait)
    if writes_nothing and lasts and current != pod.explanation and not about_to_vanish:
        yield Explain(pod, current)


def is_done_with(pod: Pod, now: datetime) -> bool:
    """On a node that never answers, a deleted pod's object stays. It is no longer our concern."""
    return not pod.finalizer and now - (pod.deadline or now) > KUBELET_ENDS_POD


def drain_deadline(pod: Pod) -> datetime | None:
    """By the sidecar's clock, which starts when it is told to drain or when its hook is run."""
    since = pod.progress.leaving_since
    if since and not pod.terminating:
        since = pod.progress.draining_since or since
    return since and drain.drain_deadline(pod.settings.drain, since, drain_cutoff(pod))


def _begin(desired: Remove, now: datetime) -> Record | None:
    pod = desired.pod
    if pod.progress.leaving_since:
        return record(pod, Progress(do_not_disrupt=False)) if pod.progress.do_not_disrupt else None
    why = "it was deleted" if pod.deleted else desired.why
    changes = Progress(leaving_since=now)
    # In one write: the kubelet takes up one change to a pod each second, and no more.
    closes_gate = bool(pod.gate) and not (desired.lingers or pod.ended)
    if closes_gate and _only_balancers_call(pod):
        changes = merged(changes, _drain_begins(pod, now))
    begun = record(pod, changes, Event("Draining", f"{pod.name} is leaving: {why}"))
    return replace(begun, closes_gate=closes_gate)


def _drain_begins(pod: Pod, now: datetime) -> Progress:
    intent = record_intent(pod, Intent(draining=True)).progress.intent
    return Progress(intent=intent, draining_since=now)


def _tell_leader(desired: Remove, now: datetime) -> Wait | None:
    pod = desired.pod
    if not desired.lost_member or pod.progress.intent.lost_member:
        return None
    return _draining(desired).doing(record_intent(pod, Intent(lost_member=desired.lost_member)))


def _stop_routing(desired: Remove, now: datetime) -> Wait | None:
    pod = desired.pod
    if pod.ended or pod.progress.intent.draining:
        return None
    if desired.lingers:
        remedy = "If the replacement does not start, its pod's events say why."
        return Wait("serving until its replacement does", linger_deadline(pod, now), remedy)
    for_routers = _await_routers(desired, now)
    wait = for_routers or _draining(desired)
    if pod.gate:
        return wait.doing(SetGate(pod, open=False, reason="Draining"))
    # The sidecar's quiet time means little while the pod is still in the Service.
    is_in_service = (
        pod.ready and not pod.terminating and now - (pod.gate_changed or now) < KUBELET_FOLLOWS_GATE
    )
    if (is_in_service and not _only_balancers_call(pod)) or for_routers:
        return wait
    return wait.doing(record(pod, _drain_begins(pod, now)))


def _only_balancers_call(pod: Pod) -> bool:
    state = pod.state
    is_told = state and state.intent.behind_balancers and not pod.used_by
    return bool(state and is_told and not state.called_directly)


def _await_routers(desired: Remove, now: datetime) -> Wait | None:
    pod, deadline = desired.pod, linger_deadline(desired.pod, now)
    if not pod.used_by or pod.progress.intent.draining or now >= deadline:
        return None
    remedy = "If this lasts, status.routers says what is wrong with the router."
    return Wait(f"waiting for router {pod.used_by} to let it go", deadline, remedy)


def _tell_follower(desired: Remove, now: datetime) -> Wait | None:
    """That it has no rank, or its hook would drain the engine whenever the runtime is silent."""
    pod, wait = desired.pod, _draining(desired)
    engine_stays = not (pod.leads or desired.may_force)
    if not (engine_stays and desired.empty and pod.ip) or pod.terminating:
        return None
    if pod.progress.intent.ranks != 0:
        return wait.doing(record_intent(pod, Intent(ranks=0)))
    has_heard = pod.state is not None and pod.state.intent == pod.progress.intent
    is_overdue = now - (drain_deadline(pod) or now) > SIDECAR_REPORTS_DEADLINE
    is_out_of_reach = pod.state is None and pod.node is not None and pod.node.departing
    return None if has_heard or is_overdue or is_out_of_reach else wait


def _await_drain(desired: Remove, now: datetime) -> Wait | None:
    pod, wait = desired.pod, _draining(desired)
    if pod.deleted:
        return None
    if desired.may_be_routed and now < (deadline := linger_deadline(pod, now)):
        remedy = f"{_NO_REMEDY} The API server was away, and this takes a minute at most."
        return (
            Wait("waiting for kube-proxy to catch up", deadline, remedy) if desired.empty else wait
        )
    if desired.empty or pod.ended:
        cut = pod.state.load.requests if pod.state else 0
        found = f"{cut} open requests cannot be waited for" if cut else "nothing is left on it"
        if pod.state and pod.state.still_called:
            found += "; at its deadline traffic was still arriving, past the Service"
        event = Event("Drained", f"{pod.name}: {found}", warning=bool(cut))
        return _stopping(pod).doing(DeletePod(pod, event))
    if now - (wait.deadline or now) > SIDECAR_REPORTS_DEADLINE:
        message = f"{pod.name}: no word of the drain by its deadline"
        return wait.doing(DeletePod(pod, Event("DrainTimedOut", message, warning=True)))
    return wait


def _draining(desired: Remove) -> Wait:
    pod = desired.pod
    deadline = drain_deadline(pod) if desired.may_force else None
    if pod.node_rank:
        remedy = f"{_NO_REMEDY} It goes once {pod.engine} has finished its requests."
        return Wait("waiting for its leader", deadline, remedy)
    if not pod.leads:
        remedy = (
            f"It goes once {pod.engine} has shrunk or stopped. Deleting it stops the whole engine."
        )
        return Wait("waiting to give up its ranks", deadline, remedy)
    remedy = f"{_NO_REMEDY} Requests that are open at the deadline are cut."
    if seconds := pod.settings.drain.deregistration_seconds:
        remedy += f" It serves on for {seconds} s, for load balancers."
    return Wait("finishing its requests", deadline, remedy)


def _stopping(pod: Pod) -> Wait:
    remedy = f"{_NO_REMEDY} It is killed {pod.settings.drain.stop_seconds} s after SIGTERM."
    return Wait("stopping", pod.deadline, remedy)


def _await_engine_stop(desired: Remove, now: datetime) -> Wait | None:
    pod, stopped = desired.pod, Progress(stopped_at=now)
    if pod.node is None:
        return None
    wait = _stopping(pod) if desired.empty else _draining(desired)
    # Container statuses freeze while a pod terminates. The sidecar's SIGTERM is the only sign.
    if pod.ended or (pod.state and pod.state.engine_stopped):
        event = Event("EngineStopped", f"{pod.name}: the engine has exited")
        return wait.doing(record(pod, stopped, event))
    is_lost = not pod.node.exists or now - (pod.deadline or now) > KUBELET_ENDS_POD
    return wait.doing(record(pod, stopped) if is_lost else None)


def _await_gpu_release(desired: Remove, now: datetime) -> Wait | None:
    pod = desired.pod
    never_touched_a_gpu = pod.ended and not pod.engine_started
    if pod.node is None or pod.progress.verdict or not pod.finalizer or never_touched_a_gpu:
        return None
    if found := release.judge(pod, now):
        return _releasing(pod).doing(record(pod, Progress(verdict=found)))
    return _releasing(pod).doing(ReadGpus(pod.node.name, pod.revision.gpu.resource))


def _releasing(pod: Pod) -> Wait:
    since = pod.progress.stopped_at
    remedy = f"To let it go unchecked, annotate it with {names.SKIP_HOLD_ANNOTATION}=true."
    return Wait("releasing its GPUs", since and since + release.release_timeout(pod), remedy)


def _taint_node(desired: Remove, now: datetime) -> Wait | None:
    """Before the hold ends: afterwards a taint would race with the scheduler."""
    pod, found = desired.pod, desired.pod.progress.verdict
    if not (
        found and found.leaks and pod.node and pod.finalizer and pod.progress.on_leak == "Taint"
    ):
        return None
    if _is_tainted(pod) or pod.node.taint_refusal or now - found.time > VERDICT_IS_RECORDED:
        return None
    return _releasing(pod).doing(TaintNode(pod.node.name, tuple(found.leaks), pod.name))


def _is_tainted(pod: Pod) -> bool:
    leaks = pod.progress.verdict.leaks if pod.progress.verdict else None
    return bool(pod.node and leaks and {leak.device for leak in leaks} <= pod.node.tainted_for)


def _remove_finalizer(desired: Remove, status: Status | None, now: datetime) -> Wait:
    pod, found = desired.pod, desired.pod.progress.verdict
    if not pod.finalizer:
        return Wait("ending", pod.deadline, "If it stays, look at its node's kubelet.")
    if found is None:
        return _releasing(pod).doing(RemoveFinalizer(pod, None))
    in_status = status is None or any(each.pod == pod.name for each in status.gpu_verdicts)
    if not in_status and now - found.time < VERDICT_IS_RECORDED:
        return _releasing(pod)
    message = f"{pod.name} on {found.node}: {found.message}"
    if found.leaks and pod.node and pod.progress.on_leak == "Taint":
        refusal = pod.node.taint_refusal or "the API server did not take the taint in time"
        by_device = all(each.claimed_as for each in found.leaks) and not pod.node.is_tainted
        done = f"; the {'GPU' if by_device else 'node'} is tainted"
        message += done if _is_tainted(pod) else f"; not tainted: {refusal}"
    event = Event(VERDICT_REASONS[found.outcome], message, warning=found.outcome != "Released")
    needs_event = now - found.time < VERDICT_IS_PUBLISHED
    return _releasing(pod).doing(RemoveFinalizer(pod, event, needs_event))
