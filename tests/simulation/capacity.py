"""A change of spec never leaves fewer ranks serving than before, or than asked, less the allowance.

It keeps a ledger of what has really served, which only faults and a lower `replicas` bring down.
"""

from collections import Counter
from contextlib import suppress
from itertools import count

from pydantic import ValidationError

from llmscaler.api import names
from llmscaler.api.spec import Spec
from llmscaler.state.parse import progress_of
from tests.simulation.api_server import holds, is_deleted
from tests.simulation.kubelet import BAD_IMAGES
from tests.simulation.traffic import address_of


class Capacity:
    def __init__(self, cluster, fail):
        self._cluster, self._fail = cluster, fail
        self.view = None
        self._forget(None)

    def _forget(self, uid):
        self.uid, self._generation = uid, None
        # The last valid one that the operator has heard of, and whether a later one is not.
        self.spec, self.invalid = None, False
        # The most ranks that have served, within what has been asked for since.
        self.served = 0
        # The same, less what faults have taken.
        self._owed = 0
        # The most ranks that have had GPUs since the last moment with no rollout.
        self.had_room = 0
        self.has_grown = False
        self.served_revision = None
        self._ranks = {}
        self._largest_old = 0
        self._waited_for_room, self.asked_while_waiting = False, 0
        self._waiting_since = None

    @property
    def engines(self):
        return [p for p in self._cluster.pods.values() if p.engine and p.owner == self.uid]

    @property
    def stands_still(self):
        return self.invalid or self.spec.paused

    @property
    def spec_is_bad(self):
        return self.spec.engine.image in BAD_IMAGES

    def is_outdated(self, pod):
        old, new = ((r.engine.image, r.elastic, r.nodes) for r in (pod.revision, self.spec))
        return old != new

    def floor(self, reference):
        """The fewest ranks that a rollout may leave, by the rules in docs/rollouts.md."""
        spec = self.spec
        wanted = min(reference, desired(spec))
        engine = max(min(spec.max_ranks, desired(spec)), self._largest_old)
        if spec.rollout.max_unavailable is not None:
            return wanted - spec.rollout.max_unavailable * engine
        if spec.rollout.max_surge == 0 or self._waited_for_room:
            return max(wanted - engine, min(wanted, 1))
        return wanted

    def within_room(self, ranks):
        """A rollout that finds no room counts from the ranks that have had some."""
        return min(ranks, self.had_room or ranks) if self._waited_for_room else ranks

    def planning(self, view):
        self.view = view
        self._hear(view.deployment)
        if self.spec is None:
            return
        before, self._ranks = self._ranks, {pod: self._surely(pod) for pod in self.engines}
        # What the operator takes is booked as it writes, so the rest is a fault's.
        self._owed -= sum(max(n - self._ranks.get(pod, 0), 0) for pod, n in before.items())
        serving, asked = sum(self._ranks.values()), desired(self.spec)
        self._owed = min(max(self._owed, serving), asked)
        self.served = min(max(self.served, serving), asked)
        for pod in (pod for pod, ranks in self._ranks.items() if ranks):
            if self.served_revision is None or not self.is_outdated(pod):
                self.served_revision = pod.revision
        self._follow_rollout()

    def written(self, pod):
        leader = pod.leader or pod
        before = self._ranks.get(leader)
        if not before or (after := self._surely(leader)) >= before:
            return
        self._ranks[leader] = after
        left = sum(map(self.perhaps, self._heard_of()))
        making_way = self.is_outdated(leader) or self._waited_for_room
        floor = self.floor(self._owed) if making_way else self._owed
        if left < floor:
            self._fail(f"{leader.name} goes to {after} ranks: {left} serve, and {floor} must")

    def perhaps(self, pod):
        """Its ranks that serve, or that the operator has every reason to think do."""
        body = pod.body
        if body and not holds(body, names.GATE):
            return 0
        ranks = len(pod.engine.ranks) if pod.engine and is_sound(pod) else 0
        return _less_shrink(pod, max(ranks, self.view.ranks_of(pod.name)))

    def _surely(self, pod):
        """Its ranks that serve, as the operator knows."""
        if not (is_sound(pod) and pod.is_endpoint and holds(pod.body, names.GATE)):
            return 0
        # Its replacement needs its GPUs.
        if resize_has_failed(pod) and self._waits_for_room() is not None:
            return 0
        if self.view.has_as_isolated(pod):
            return 0
        ranks, resize = min(len(pod.engine.ranks), self.view.ranks_of(pod.name)), pod.sidecar.resize
        # A call that has been made cannot be taken back.
        if resize and resize.phase == "Calling":
            ranks = min(ranks, resize.target)
        return _less_shrink(pod, ranks)

    def _heard_of(self):
        pods = (pod for pod in self._cluster.all_pods if pod.name in self.view.bodies)
        return [pod for pod in pods if pod.engine and pod.owner == self.uid]

    def _hear(self, deployment):
        metadata = deployment["metadata"] if deployment else {}
        if metadata.get("uid") != self.uid:
            self._forget(metadata.get("uid"))
        if metadata.get("generation") != self._generation:
            self._generation, self.invalid = metadata["generation"], True
            with suppress(ValidationError):
                self.spec, self.invalid = Spec.model_validate(deployment["spec"]), False

    def _follow_rollout(self):
        pods = [p for p in self._cluster.pods.values() if p.gpus and p.owner == self.uid]
        placed = room_in([pod for pod in pods if pod.stage != "Ended"])
        old = [pod for pod in self._ranks if self.is_outdated(pod)]
        if not any(pod.can_run for pod in old):
            self.had_room, self._largest_old, self._waited_for_room = 0, 0, False
        self.has_grown = bool(self.had_room) and (self.has_grown or placed > self.had_room)
        self.had_room = max(self.had_room, placed)
        self._largest_old = max([self._largest_old, *(len(pod.engine.ranks) for pod in old)])
        # The API server's times are in whole seconds.
        if not self._waited_for_room:
            self.asked_while_waiting = desired(self.spec)
        # A wait that ended within the last step has lasted until now, as far as anyone can tell.
        now, waits = self._cluster.clock.seconds, self._waits_for_room()
        waited = now - (self._waiting_since or now - (waits or 0)) + 1
        self._waiting_since = None if waits is None else now - waits
        self._waited_for_room |= waited >= self.spec.rollout.scheduling_timeout_seconds

    def _waits_for_room(self):
        """For how long a pod has, if one does."""
        cluster = self._cluster
        times = [
            pod.created_at
            for name, body in self.view.bodies.items()
            if "nodeName" not in body["spec"] and (pod := cluster.pods.get(name))
        ]
        times += filter(None, (cluster.refused_since, cluster.checks.gangs.short_since))
        return cluster.clock.seconds - min(times) if times else None


def desired(spec):
    """The least size from `replicas` up that some number of engines can have."""
    return next(
        size
        for size in count(spec.replicas)
        if any(n * spec.min_ranks <= size <= n * spec.max_ranks for n in range(size + 1))
    )


def room_in(pods):
    """For how many ranks they ask for GPUs. A gang is one, and a part of it none."""
    gangs = Counter(pod.leader or pod for pod in pods if pod.in_gang)
    whole = sum(count == leader.revision.nodes for leader, count in gangs.items())
    return whole + sum(pod.revision.gpus_per_pod for pod in pods if not pod.in_gang)


def is_sound(pod):
    """Nothing but the operator's choice keeps it from serving."""
    engine, sidecar = pod.engine, pod.sidecar
    if not (engine and sidecar and engine.serving) or sidecar.terminating or sidecar.wedged:
        return False
    cluster = pod.cluster
    if address_of(pod) in cluster.router.isolated and cluster.router.is_named:
        return False
    members = engine.members if pod.in_gang else [pod, *(rank.pod for rank in engine.ranks)]
    going = any(each.doomed or is_deleted(each.body) for each in members)
    return engine.frozen_at is None and not going


def resize_has_failed(pod):
    return pod.sidecar.resize is not None and pod.sidecar.resize.phase == "Failed"


def is_in_service(pod):
    return is_sound(pod) and pod.is_endpoint and not progress_of(pod.body).leaving_since


def _less_shrink(pod, ranks):
    """A shrink is booked when it is asked for: nobody is asked again before the ranks go."""
    resize = pod.sidecar.resize if pod.sidecar and pod.engine else None
    if pod.body is None or (resize and not resize.running):
        return ranks
    return min(ranks, progress_of(pod.body).intent.ranks or ranks)
