"""Clients that each keep one request open, and a router that some of them go through."""

from contextlib import ExitStack
from dataclasses import dataclass, field

from llmscaler.api import names
from llmscaler.routers import ROUTERS
from llmscaler.routers.endpoint import RouterError
from tests.simulation.api_server import is_deleted
from tests.simulation.clock import NEVER


@dataclass(eq=False)
class Request:
    began: float
    # The sidecars that count it: an activator's as well as the engine's.
    fronts: list = field(default_factory=list)
    counted: ExitStack = field(default_factory=ExitStack)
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
            engine = request.fronts[-1].pod.engine
            if request.ends is None:
                self._pass_on(request, now)
            elif now >= request.ends and engine.frozen_at is None:
                self._close(request, "requests: answered")
        targets = self._targets() if len(self._open) < self.count else []
        while targets and len(self._open) < self.count:
            request = Request(now)
            self._open.append(request)
            self._arrive(request, self._cluster.random.choice(targets).sidecar, now)

    def cut(self, sidecar, spare_held=False):
        for request in list(sidecar.requests):
            is_in_its_engine = request.ends is not None and request.fronts[-1] is sidecar
            if is_in_its_engine or not spare_held:
                self._cluster.checks.cut(request, sidecar.pod)
                self._close(request, "requests: cut")

    def _targets(self):
        """Those that would refuse a request are left to the checks, which need no load."""
        pods, in_use = self._cluster.pods.values(), self._cluster.router.in_use
        endpoints = [pod for pod in pods if pod.is_endpoint]
        # kube-proxy turns to terminating pods only when there are no others.
        in_service = [pod for pod in endpoints if not is_deleted(pod.body)] or endpoints
        routed = [pod for pod in pods if in_use and pod.ip and address_of(pod) in in_use]
        lagging = [pod for pod in pods if pod.is_balanced_to and pod not in in_service]
        return [pod for pod in in_service + routed + lagging if pod.accepts]

    def _arrive(self, request, front, now):
        request.fronts.append(front)
        front.requests.append(request)
        request.counted.enter_context(front.traffic.serving())
        self._pass_on(request, now)

    def _pass_on(self, request, now):
        front = request.fronts[-1]
        if front.pod.engine and not front.holds_requests:
            request.ends = now + self._cluster.random.uniform(0, self.longest_seconds)
            self._forward(request, front)
        elif len(request.fronts) == 1 and (ips := front.intent.upstreams):
            pods = self._cluster.pods.values()
            if peers := [pod for pod in pods if pod.ip in ips and pod.engine and pod.accepts]:
                if front.pod.engine:
                    request.counted.enter_context(front.traffic.failing_over())
                else:
                    self._forward(request, front)
                self._arrive(request, self._cluster.random.choice(peers).sidecar, now)

    def _forward(self, request, front):
        front.traffic.bodies.add(request)
        request.counted.callback(front.traffic.bodies.remove, request)

    def _close(self, request, outcome):
        self._open.remove(request)
        self._cluster.counts[outcome] += 1
        request.counted.close()
        for front in request.fronts:
            front.requests.remove(request)


class Router:
    """SGLang's queues each change. Ascend's isolates a member that it cannot drop at once."""

    def __init__(self, cluster, kind):
        self.removal_is_final = ROUTERS[kind].removal_is_final
        self.add_seconds = ROUTERS[kind].add_seconds
        self.listed, self.isolated = set(), set()
        # It goes on sending requests meanwhile.
        self.unreachable_until = -NEVER
        # Its members when the operator found it so, after the spec had ceased to name it.
        self.stranded = set()
        self._queue = []
        self._cluster = cluster

    @property
    def in_use(self):
        return self.listed - self.isolated

    @property
    def is_named(self):
        deployment = self._cluster.deployment
        return bool(deployment and deployment["spec"].get("routers"))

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
            self.stranded |= self._no_longer_named()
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

    def _no_longer_named(self):
        cluster, deployment = self._cluster, self._cluster.deployment
        members = self.listed | {member for *_, member in self._queue}
        if not self.is_named:
            return members
        uid = deployment["metadata"]["uid"]
        return members & {address_of(p) for p in cluster.all_pods if p.ip and p.owner != uid}

    def _later(self, change, member):
        self._queue.append(
            (self._cluster.clock.seconds + self._cluster.delay(0, 3), change, member)
        )

    def _busy(self):
        pods = self._cluster.pods.values()
        return {address_of(pod) for pod in pods if pod.sidecar and pod.sidecar.requests}


def address_of(pod):
    return names.host_port(pod.ip, names.PROXY_PORT)
