"""Whether the operator leaves as many ranks serving as the rollout demands."""

from math import ceil

from llmscaler.api import names
from llmscaler.api.spec import Spec
from llmscaler.controller.parse import progress_of
from tests.simulation.api_server import holds, is_deleted
from tests.simulation.cluster import KEY
from tests.simulation.traffic import address_of


class View:
    """What the operator could know as it planned. It is not blamed for a loss that it could not."""

    def __init__(self, deployment, operator):
        self.deployment = deployment
        self.bodies = {each["metadata"]["name"]: each for each in operator.cache.pods.group(KEY)}
        self.states = {
            name: operator.sidecars.state(KEY, body["metadata"]["uid"])
            for name, body in self.bodies.items()
        }

    def has_as_isolated(self, pod):
        """The router may have dropped it since it was last read."""
        routers = (self.deployment or {}).get("status", {}).get("routers", [])
        return any(address_of(pod) in each.get("isolated", []) for each in routers)

    def ranks_of(self, name):
        body, state = self.bodies[name], self.states[name]
        if is_deleted(body) or not holds(body, "Ready"):
            return 0
        if state and not state.serving:
            return 0
        if state and state.placement:
            return state.placement.size
        members = [each for each in self.bodies.values() if _engine_of(each) == name]
        return sum(progress_of(each).ranks or 1 for each in members if holds(each, names.GATE))


def after_closing(view, pod, body):
    """The operator has taken `pod` out of the Service."""
    if not (_is_sound(pod) and holds(body, "Ready")) or view.has_as_isolated(pod):
        return None
    return _shortfall(view, pod, f"closing {pod.name}")


def after_asking(view, pod, before, after):
    if not _is_sound(pod) or not holds(pod.body, "Ready"):
        return None
    seen, size = view.states[pod.name], len(pod.engine.ranks)
    # Taking back a growth that it has not heard of is no shrink.
    if seen and seen.placement:
        size = min(size, seen.placement.size)
    # A call that has been made cannot be taken back.
    if seen and seen.resize and seen.resize.phase in ("Calling", "Verifying"):
        return None
    if (after.intent.ranks or size) >= min(size, before.intent.ranks or size):
        return None
    return _shortfall(view, pod, f"shrinking {pod.name} to {after.intent.ranks}")


def is_in_service(pod):
    return _is_sound(pod) and holds(pod.body, "Ready") and not progress_of(pod.body).leaving_since


def desired(spec):
    return max(spec.replicas, ceil(spec.replicas / spec.max_ranks) * spec.min_ranks)


def _is_sound(pod):
    """Nothing but the operator's choice keeps it from serving."""
    engine, sidecar = pod.engine, pod.sidecar
    if not (engine and sidecar and engine.serving) or sidecar.terminating or sidecar.wedged:
        return False
    if address_of(pod) in pod.cluster.router.isolated:
        return False
    members = [pod, *(rank.pod for rank in engine.ranks)]
    return engine.frozen_at is None and not any(is_deleted(each.body) for each in members)


def _shortfall(view, pod, deed):
    cluster, deployment = pod.cluster, view.deployment
    if deployment is None or deployment["metadata"]["uid"] != pod.owner:
        return None
    spec = Spec.model_validate(deployment["spec"])
    left = sum(_ranks(view, cluster, name) for name in view.bodies)
    floor = _floor(spec, pod, view)
    return f"{deed} leaves {left} ranks, and {floor} must serve" if left < floor else None


def _ranks(view, cluster, name):
    pod = cluster.pods.get(name)
    if _engine_of(view.bodies[name]) != name:
        return 0
    if pod is None or pod.body is None:
        return view.ranks_of(name)
    if not holds(pod.body, names.GATE):
        return 0
    ranks = max(view.ranks_of(name), len(pod.engine.ranks) if _is_sound(pod) else 0)
    refused = pod.sidecar and pod.sidecar.resize and not pod.sidecar.resize.running
    return ranks if refused else min(ranks, progress_of(pod.body).intent.ranks or ranks)


def _floor(spec, pod, view):
    total = desired(spec)
    one_engine = min(spec.max_ranks, total)
    unscheduled = [each for each in view.bodies.values() if "nodeName" not in each["spec"]]
    unavailable = spec.rollout.max_unavailable
    if unscheduled and pod.sidecar.resize and pod.sidecar.resize.phase == "Failed":
        return 0
    if pod.revision == spec.revision:
        return min(total, 1) if unscheduled else total
    if unscheduled:
        engines = [each.engine for each in pod.cluster.pods.values() if each.engine]
        total = min(total, sum(_can_run(each, spec, view) for each in engines))
        one_engine = max(one_engine, len(pod.engine.ranks))
    if unavailable is not None:
        return total - unavailable * one_engine
    if total and (unscheduled or spec.rollout.max_surge == 0):
        return max(total - one_engine, 1)
    return total


def _can_run(engine, spec, view):
    leader = engine.leader
    placed = {name for name, body in view.bodies.items() if "nodeName" in body["spec"]}
    if leader.revision != spec.revision and engine.serving:
        return sum(rank.pod.name in placed for rank in engine.ranks)
    members = (pod for pod in leader.cluster.pods.values() if leader in (pod, pod.leader))
    gpus = sum(len(pod.gpus) for pod in members if pod.name in placed)
    return gpus if gpus >= leader.revision.min_ranks else 0


def _engine_of(body):
    return body["metadata"]["labels"].get(names.ENGINE_LABEL)
