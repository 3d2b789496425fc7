"""With no fault on its pod, no request is cut before its deadline or finds nothing to serve it."""

from llmscaler.api import names
from tests.simulation.api_server import holds, is_deleted
from tests.simulation.capacity import is_sound, resize_has_failed
from tests.simulation.clock import NEVER
from tests.simulation.traffic import address_of

# Of its drain's time, a pod waits this share for a replacement or a router.
PATIENCE = 0.75


class Service:
    def __init__(self, cluster, capacity, fail):
        self._cluster, self._capacity, self._fail = cluster, capacity, fail
        self._endpoints, self._looked_at = [], 0
        # Pods that the operator took out of the Service when it had a right to.
        self._relieved = set()
        # Pods that were told to stop while the operator could not reach them or their router.
        self._alone = set()

    def gate_moved(self, pod):
        if holds(pod.body, names.GATE):
            self._relieved.discard(pod)
            pod.leaving_at = pod.leaving_at if pod.sidecar and pod.sidecar.terminating else None
            return
        if self._has_cover(pod) or self._may_be_empty(pod):
            self._relieved.add(pod)
        pod.leaving_at = pod.leaving_at or self._now

    def cut(self, request, pod):
        if pod.faulted_at < request.began and not self._has_waited(pod, 1):
            self._fail(f"{pod.name} cuts a request, leaving since {pod.leaving_at}")

    def step(self):
        cluster = self._cluster
        # The operator has had no turn since the step before.
        router_is_away = self._looked_at < cluster.router.unreachable_until
        for pod in cluster.pods.values():
            if pod.leaving_at and pod.sidecar and not pod.sidecar.operator.is_around:
                self._alone.add(pod)
        before, self._endpoints = (
            self._endpoints,
            [p for p in cluster.pods.values() if p.is_endpoint],
        )
        for pod in self._endpoints:
            pod.in_service_at = self._now if not is_deleted(pod.body) else pod.in_service_at
        for pod in cluster.pods.values():
            sent_to = pod in self._endpoints or pod.is_balanced_to
            if sent_to and not (pod.accepts or _is_struck(pod)):
                self._fail(f"{pod.name} is sent requests, and refuses them")
        if before and not self._endpoints and not any(map(self._may_leave_it_empty, before)):
            self._fail(f"the Service is empty without {before[0].name}")
        self._looked_at = self._now
        for member in cluster.router.in_use:
            pods = [p for p in cluster.all_pods if p.accepted_at > 0 and address_of(p) == member]
            if pods and not any(pod.accepts for pod in pods):
                self._dead_member(max(pods, key=lambda pod: pod.accepted_at), router_is_away)

    def _dead_member(self, pod, router_is_away):
        if _is_struck(pod) or pod in self._alone:
            return
        if (router_is_away or not self._endpoints) and self._has_waited(pod, PATIENCE):
            self._alone.add(pod)
        elif address_of(pod) not in self._cluster.router.stranded:
            self._fail(f"the router sends requests to {pod.name}, which refuses them")

    def _may_leave_it_empty(self, pod):
        if pod.faulted_at >= min(self._looked_at, pod.accepted_at, pod.leaving_at or NEVER):
            return True
        return pod in self._relieved or pod in self._alone or self._has_waited(pod, PATIENCE)

    def _has_cover(self, pod):
        """If that other pod goes too, it is judged in its turn."""
        view = self._capacity.view
        others = (p for p in self._cluster.all_pods if p is not pod and not p.follows)
        return any(
            (other.is_endpoint and holds(other.body, names.GATE))
            or (other.name in view.bodies and self._capacity.perhaps(other))
            for other in others
        )

    def _may_be_empty(self, pod):
        capacity, spec = self._capacity, self._capacity.spec
        # A deleted deployment has no Service, whether or not the operator has heard.
        live = self._cluster.deployment
        if spec is None or pod.owner != capacity.uid or not live or is_deleted(live):
            return True
        # It has been heard to be out of order.
        state = capacity.view.states.get(pod.name)
        if (state and (not state.serving or state.dead)) or capacity.view.has_as_isolated(pod):
            return True
        if spec.activator_revision is None and (spec.replicas == 0 or not pod.engine):
            return True
        if pod.engine and capacity.is_outdated(pod) and capacity.floor(capacity.served) <= 0:
            return spec.replicas > 0
        must_go = not (pod.engine and is_sound(pod)) or resize_has_failed(pod)
        return must_go and self._replacement_is_in_trouble(pod)

    def _replacement_is_in_trouble(self, pod):
        others = (each for each in self._cluster.pods.values() if each is not pod)
        return bool(self._cluster.refused) or any(each.is_in_trouble for each in others)

    def _has_waited(self, pod, share):
        """Or for most of a grace period that is shorter: half of that, if it was to linger."""
        if pod.leaving_at is None:
            return False
        grace = 0.9 * self._cluster.grace_of(pod) * (1 if share == 1 else 0.5) - 1
        lag = self._cluster.history.deregistration_seconds if share == 1 else 0
        return self._now - pod.leaving_at >= min(share * pod.drain_seconds + lag, grace)

    @property
    def _now(self):
        return self._cluster.clock.seconds


def _is_struck(pod):
    return pod.faulted_at >= pod.accepted_at
