"""The PodDisruptionBudget: one eviction at a time, and no node blocked for good."""

from datetime import datetime, timedelta

from llmscaler.api.spec import Spec
from llmscaler.plan import sizing
from llmscaler.plan.fleet import Fleet
from llmscaler.plan.world import Pod


def min_available(spec: Spec, fleet: Fleet, now: datetime) -> int:
    """An integer, in pods: Kubernetes would read maxUnavailable against /scale, which is ranks.

    It always leaves room for one eviction, since node autoscalers pass over a node whose budget
    allows none. An evicted last pod goes on serving while its replacement starts.
    """
    pods = [pod for engine in fleet.kept for pod in engine.pods if not pod.leaving]
    wanted = fleet.pods_wanted or spec.pods_for(sizing.reachable(spec, spec.replicas))
    nothing_will_be_added = fleet.refused or spec.paused
    attainable = min(wanted, len(pods)) if nothing_will_be_added else wanted
    hopeless = sum(_is_hopeless(pod, now) for pod in pods)
    return max(attainable - hopeless - 1, 0)


def _is_hopeless(pod: Pod, now: datetime) -> bool:
    """A pod in trouble gets as long as a drain does, which is time for a node to be added."""
    revision = pod.revision
    patience = (
        revision.drain.timeout_seconds if pod.trouble else revision.health.startup_timeout_seconds
    )
    return not pod.ready and now - (pod.gate_changed or pod.created) > timedelta(seconds=patience)
