"""Clients that each keep one request open, and a router that some of them go through."""

from dataclasses import dataclass

from llmscaler.api import names
from llmscaler.routers import ROUTERS
from llmscaler.routers.endpoint import RouterError
from tests.simulation.api_server import holds, is_deleted
from tests.simulation.clock import NEVER


@dataclass(eq=False)
class Request:
    # The sidecars that count it: an activator's as well as the engine's.
    fronts: list
    # None while it is held.
    ends: float | None = None


class Clients:
    def __init__(self, cluster):
        self.count = 0
        self.longest_seconds = 5
        self._open = []
        self._cluster = cluster

    def step(self, now):
        for request in list(self._open):
            front = request.fronts[-1]
            front.last_active = now
            frozen = front.pod.engine and front.pod.engine.frozen_at is not None
            if request.ends is None:
                self._pass_on(request, now)
            elif now >= request.ends and not frozen:
                self._close(request, "requests: answered")
        targets = self._targets() if len(self._open) < self.count else []
        while targets and len(self._open) < self.count:
            request = Request([])
            self._open.append(request)
            self._arrive(request, self._cluster.random.choice(targets), now)

    def cut(self, sidecar, spare_held=False):
        for request in list(sidecar.requests):
            is_in_its_engine = request.ends is not None and request.fronts[-1] is sidecar
            if is_in_its_engine or not spare_held:
                self._close(request, "requests: cut")

    def _fronts(self):
        fronts = (pod.sidecar for pod in self._cluster.pods.values() if not pod.follows)
        return [each for each in fronts if each and each.serving and not each.let_go]

    def _targets(self):
        fronts = self._fronts()
        ready = [each for each in fronts if holds(each.pod.body, "Ready")]
        # kube-proxy turns to terminating pods only when there are no others.
        in_service = [each for each in ready if not is_deleted(each.pod.body)] or ready
        in_use = self._cluster.router.in_use
        return in_service + [each for each in fronts if address_of(each.pod) in in_use]

    def _arrive(self, request, front, now):
        request.fronts.append(front)
        front.requests.append(request)
        front.last_active = now
        self._pass_on(request, now)

    def _pass_on(self, request, now):
        front = request.fronts[-1]
        if front.pod.engine and not front.holds_requests:
            request.ends = now + self._cluster.random.uniform(0, self.longest_seconds)
        elif len(request.fronts) == 1 and (ips := front.intent.upstreams):
            peers = [each for each in self._fronts() if each.pod.ip in ips and each.pod.engine]
            if peers:
                self._arrive(request, self._cluster.random.choice(peers), now)

    def _close(self, request, outcome):
        self._open.remove(request)
        self._cluster.counts[outcome] += 1
        for front in request.fronts:
            front.requests.remove(request)
            front.last_active = self._cluster.clock.seconds


class Router:
    """SGLang's queues each change. Ascend's isolates a member that it cannot drop at once."""

    def __init__(self, cluster, kind):
        self.removal_is_final = ROUTERS[kind].removal_is_final
        self.add_seconds = ROUTERS[kind].add_seconds
        self.listed, self.isolated = set(), set()
        # It goes on sending requests meanwhile.
        self.unreachable_until = -NEVER
        # Its members at the times when the operator found it so.
        self.stranded = set()
        self._queue = []
        self._cluster = cluster

    @property
    def in_use(self):
        return self.listed - self.isolated

    def restart(self):
        self.listed, self.isolated, self._queue = set(), set(), []

    def step(self, now):
        while self._queue and self._queue[0][0] <= now:
            _, change, member = self._queue.pop(0)
            change(member)
            self._cluster.note(f"the router lists {sorted(self.listed)}")
        if self.isolated:
            self.listed -= self.isolated - self._busy()
            self.isolated &= self.listed

    async def members(self, endpoint, role):
        if self._cluster.clock.seconds < self.unreachable_until:
            self.stranded |= self.listed | {member for *_, member in self._queue}
            raise RouterError("did not answer")
        return set(self.listed)

    async def add(self, endpoint, role, member):
        self._later(self.listed.add, member)
        self._cluster.counts["router: additions"] += 1

    async def remove(self, endpoint, role, member):
        self._cluster.counts["router: removals"] += 1
        if not self.removal_is_final:
            self._later(self.listed.discard, member)
        elif self._busy():
            self.isolated.add(member)
            self._cluster.note(f"the router isolates {member}")
        else:
            self.listed.discard(member)
            self._cluster.note(f"the router drops {member}")
        return member not in self.listed

    def _later(self, change, member):
        self._queue.append(
            (self._cluster.clock.seconds + self._cluster.delay(0, 3), change, member)
        )

    def _busy(self):
        pods = self._cluster.pods.values()
        return {address_of(pod) for pod in pods if pod.sidecar and pod.sidecar.requests}


def address_of(pod):
    return names.host_port(pod.ip, names.PROXY_PORT)
