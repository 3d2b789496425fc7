"""A pod's phase. docs/development/architecture.md has the transitions."""

from llmscaler.api.explanation import Phase
from llmscaler.protocol.resize import resize_phase
from llmscaler.state.world import Pod


def phase_of(pod: Pod) -> Phase:
    state = pod.state
    if pod.progress.stopped_at:
        return "Releasing"
    if pod.deleted and (pod.ended or _is_drained(pod)):
        return "Stopping"
    if pod.leaving:
        return "Draining"
    if resize_phase(state).running:
        return "Resizing"
    # An unresponsive engine is out of the Service, but not because it is starting.
    return "Serving" if pod.ready or (state and state.unresponsive) else "Starting"


def _is_drained(pod: Pod) -> bool:
    if not pod.progress.intent.draining:
        return False
    if pod.state and pod.leads:
        return pod.state.drained or pod.state.engine_stopped
    # A follower has no requests, and nor has a pod whose gate never opened.
    return not pod.leads or pod.gate is None
