"""Tells people why a pod that is leaving is still there."""

from datetime import datetime, timedelta

from llmscaler.api import names
from llmscaler.api.explanation import Explanation, Phase
from llmscaler.plan.actions import Explain
from llmscaler.plan.gpu.release import release_patience
from llmscaler.plan.pods.desired import Leave, patience_ends
from llmscaler.plan.pods.termination import drain_deadline

# Most pods are gone by then, and are spared the writes.
WORTH_A_NOTE_AFTER = timedelta(seconds=3)

_WAIT = "Nothing needs doing."


def explanation(fate: Leave) -> Explanation:
    """`blocked_by` follows "<pod> is"."""
    phase, blocked_by, deadline, remedy = _wait_of(fate)
    return Explanation(
        pod=fate.pod.name,
        phase=phase,
        blocked_by=blocked_by,
        deadline=deadline.replace(microsecond=0) if deadline else None,
        remedy=remedy,
    )


def note(fate: Leave, now: datetime) -> Explain | None:
    pod, current = fate.pod, explanation(fate)
    lasts = now - (pod.progress.leaving_since or now) >= WORTH_A_NOTE_AFTER
    about_to_vanish = pod.deleted and not pod.finalizer and pod.progress.stopped_at
    if lasts and current != pod.explanation and not about_to_vanish:
        return Explain(pod, current)
    return None


def _wait_of(fate: Leave) -> tuple[Phase, str, datetime | None, str]:
    pod, drain = fate.pod, fate.pod.settings.drain
    since, stopped_at = pod.progress.leaving_since, pod.progress.stopped_at
    patience = patience_ends(pod, since) if since else None
    if pod.used_by and not (pod.progress.intent.draining or fate.lingers):
        remedy = "If this lasts, status.routers says what is wrong with the router."
        return "Draining", f"waiting for router {pod.used_by} to let it go", patience, remedy
    if stopped_at and pod.finalizer:
        remedy = f"To let it go unchecked, annotate it with {names.SKIP_HOLD_ANNOTATION}=true."
        return "Releasing", "releasing its GPUs", stopped_at + release_patience(pod), remedy
    if stopped_at:
        return "Releasing", "ending", pod.deadline, "If it stays, look at its node's kubelet."
    if fate.lingers:
        remedy = "If the replacement does not start, its pod's events say why."
        return "Draining", "serving until its replacement does", patience, remedy
    if fate.empty and fate.may_be_routed:
        remedy = f"{_WAIT} The API server was away, and this takes a minute at most."
        return "Draining", "waiting for kube-proxy to catch up", patience, remedy
    if fate.empty:
        remedy = f"{_WAIT} It is killed {drain.stop_seconds} s after SIGTERM."
        return "Stopping", "stopping", pod.deadline, remedy
    deadline = drain_deadline(pod)
    if pod.leads:
        remedy = f"{_WAIT} Requests that are open at the deadline are cut."
        if drain.deregistration_seconds:
            remedy += f" It serves on for {drain.deregistration_seconds} s, for load balancers."
        return "Draining", "finishing its requests", deadline, remedy
    remedy = f"It goes once {pod.engine} has shrunk or stopped. Deleting it stops the whole engine."
    return "Draining", "waiting to give up its ranks", deadline if fate.may_force else None, remedy
