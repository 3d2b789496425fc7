"""An engine over several nodes is scheduled, kept and lost as a whole."""

from collections import Counter

from llmscaler.state.parse import progress_of
from tests.simulation.api_server import is_deleted

NOTICED_WITHIN = 30
# By docs/large-models.md.
SHORTEST_WAIT, LONGEST_PAUSE = 15, 300
# For the operator to act, and for the pod to end.
SLACK = 20


class Gangs:
    def __init__(self, cluster, capacity, fail):
        self._cluster, self._capacity, self._fail = cluster, capacity, fail
        self._broken_for, self._partial_for = Counter(), Counter()
        self._placed = set()
        # Since when gangs have been given up for want of room, and the last time that one was.
        self.short_since = self._given_up_at = None

    @property
    def may_pause(self):
        since = self._given_up_at
        return since is not None and self._cluster.clock.seconds - since <= LONGEST_PAUSE + SLACK

    def written(self, pod, old, new):
        leader = pod.leader or pod
        if not (pod.in_gang and leader.engine):
            return
        if old["spec"].get("schedulingGates") and not new["spec"].get("schedulingGates"):
            made = sum(leader in (each, each.leader) for each in self._cluster.all_pods)
            if made < pod.revision.nodes:
                self._fail(f"{pod.name} may be scheduled, and only {made} of its gang exist")
        begins_to_leave = progress_of(new).leaving_since and not progress_of(old).leaving_since
        if begins_to_leave and pod is leader and not leader.engine.is_placed:
            self.short_since = self.short_since or leader.created_at
            self._given_up_at = self._cluster.clock.seconds

    def step(self, seconds):
        """`seconds` is 0 while a link of the operator is at fault."""
        leaders = [pod for pod in self._capacity.engines if pod.in_gang and pod.body]
        placed = {pod for pod in leaders if pod.engine.is_placed}
        if any(not self._capacity.is_outdated(pod) for pod in placed - self._placed):
            self.short_since = None
        self._placed = placed
        self._watch_losses(leaders, seconds)
        self._watch_parts(leaders, seconds)

    def complaints(self):
        """At rest."""
        for pod in self._cluster.pods.values():
            if pod.in_gang and pod.gpus and not (pod.leader or pod).engine.is_placed:
                yield f"{pod.name} holds a GPU for a part of a gang"

    def _watch_losses(self, leaders, seconds):
        broken = (pod for pod in leaders if pod.engine.worker_died_at and pod.is_endpoint)
        self._broken_for = Counter({pod: self._broken_for[pod] + seconds for pod in broken})
        for pod, waited in self._broken_for.items():
            if waited > NOTICED_WITHIN:
                self._fail(f"{pod.name} is still in the Service, though a member is dead")

    def _watch_parts(self, leaders, seconds):
        pods = [pod for pod in self._cluster.pods.values() if pod.body]
        holding = frozenset(pod for pod in pods if pod.gpus)
        is_freeing = any(is_deleted(p.body) or progress_of(p.body).leaving_since for p in holding)
        parts = (
            (pod, holding)
            for pod in leaders
            if not (pod.engine.is_placed or is_freeing) and holding & set(pod.engine.members)
        )
        self._partial_for = Counter({part: self._partial_for[part] + seconds for part in parts})
        for (pod, _), waited in self._partial_for.items():
            limit = max(self._cluster.history.scheduling_timeout, SHORTEST_WAIT)
            if waited > (600 if self._capacity.invalid else limit) + SLACK:
                self._fail(f"a part of {pod.name} has held GPUs for {waited:.0f} s")
