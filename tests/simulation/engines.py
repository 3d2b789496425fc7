"""An engine and its Ray cluster. A replicated engine is one of a single rank."""

from dataclasses import dataclass

from llmscaler.api.sidecar import Placement
from tests.simulation.clock import NEVER
from tests.simulation.machines import Gpu, Memory

RESTART_SECONDS = 10


@dataclass(eq=False)
class Rank:
    gpu: Gpu
    memory: Memory

    @property
    def pod(self):
        return self.memory.pod


class Engine:
    def __init__(self, leader):
        self.leader = leader
        self.ranks = []
        # Placed by a growth that has not been committed.
        self.arriving = []
        self.loaded_at = NEVER
        self.serving = False
        self.frozen_at = None
        # It then stays frozen, with its API up.
        self.worker_died_at = None
        self._cluster = leader.cluster

    def step(self, now):
        nodes = self.ray_nodes(now)
        if any(rank.pod not in nodes for rank in self.ranks + self.arriving):
            self.leader.crash("a rank has died")
        elif self.ranks:
            self.serving = now >= self.loaded_at and self.leader.can_run
            if now >= self.loaded_at and not self.serving:
                self.leader.crash("a bad revision")
        elif len(self._vacant(nodes)) >= self.leader.revision.min_ranks:
            self._launch(nodes, now)

    def ray_nodes(self, now):
        leader = self.leader
        if not leader.runs(now):
            return []
        followers = (pod for pod in self._cluster.pods.values() if pod.leader is leader)
        return [leader] + [
            pod
            for pod in followers
            if pod.runs(now) and now >= max(pod.runs_from, leader.runs_from) + pod.joins_after
        ]

    def placement(self, now):
        nodes = self.ray_nodes(now)
        lingering = {
            pod.ip
            for pod in nodes
            for gpu in pod.gpus
            for memory in gpu.memory
            if memory.actor_lingers and memory.pod is pod
        }
        return Placement(
            rank_ips=[rank.pod.ip for rank in self.ranks],
            node_ips=sorted(pod.ip for pod in nodes),
            gpus=sum(len(pod.gpus) for pod in nodes),
            lingering_ips=sorted(lingering),
        )

    def prepare(self, size, now):
        """Ray knows nothing of memory, nor of a pod that is on its way out."""
        vacant = self._vacant(self.ray_nodes(now))
        chosen = self._cluster.random.sample(vacant, size - len(self.ranks))
        self._cluster.checks.growing(self, chosen)
        self.arriving = [self._occupy(gpu) for gpu in chosen]

    def commit(self, size):
        self.ranks, self.arriving = self.ranks + self.arriving, []
        for rank in self.ranks[size:]:
            rank.memory.actor_lingers = self._cluster.random.random() < 0.3
            self._release(rank)
        del self.ranks[size:]

    def stop(self):
        for rank in self.ranks + self.arriving:
            self._release(rank)
        self.ranks, self.arriving, self.serving, self.frozen_at = [], [], False, None
        self.worker_died_at = None
        for pod in self._cluster.pods.values():
            for gpu in pod.gpus if self.leader in (pod, pod.leader) else ():
                for memory in gpu.memory:
                    memory.actor_lingers = False

    def holds_rank(self, pod):
        return any(rank.pod is pod for rank in self.ranks + self.arriving)

    def lose(self, pod):
        """Its container has stopped."""
        if pod is self.leader:
            self.stop()
        elif self.holds_rank(pod):
            self.leader.crash("a rank has died")

    def _launch(self, nodes, now):
        random, size = self._cluster.random, self.leader.revision.min_ranks
        first = random.choice(self.leader.gpus)
        others = [gpu for gpu in self._vacant(nodes) if gpu is not first]
        chosen = [first, *random.sample(others, size - 1)]
        if any(gpu.memory for gpu in chosen):
            self.leader.crash("CUDA out of memory")
        else:
            self.ranks = [self._occupy(gpu) for gpu in chosen]
            self._load(now)

    def _load(self, now):
        longest = self._cluster.history.start_seconds
        self.loaded_at = now + self._cluster.delay(max(longest - 60, 1), longest)

    def _vacant(self, nodes):
        return [gpu for pod in nodes for gpu in pod.gpus if not gpu.has_rank]

    def _occupy(self, gpu):
        memory = Memory(gpu.pod, next(self._cluster.numbers))
        gpu.memory.append(memory)
        return Rank(gpu, memory)

    def _release(self, rank):
        rank.memory.freed_at = self._cluster.clock.seconds + self._cluster.memory_lingers


class Gang(Engine):
    """Over several nodes. It counts as one rank, no pod notices another's end, and none rejoins."""

    def __init__(self, leader):
        super().__init__(leader)
        self._parts = {}
        self._has_launched = False

    @property
    def members(self):
        pods = self._cluster.pods.values()
        return [pod for pod in pods if self.leader in (pod, pod.leader)]

    @property
    def is_complete(self):
        return sum(pod.body is not None for pod in self.members) == self.leader.revision.nodes

    @property
    def is_placed(self):
        return self.is_complete and all(pod.machine for pod in self.members)

    def step(self, now):
        if self.ranks and now >= self.loaded_at and self.worker_died_at is None:
            self.serving = self.leader.can_run
            if not self.serving:
                self.leader.crash("a bad revision")
        pods = [] if self._has_launched else [pod for pod in self.members if pod.runs(now)]
        if len(pods) == self.leader.revision.nodes:
            self._has_launched = True
            if dirty := [pod for pod in pods if pod.gpus[0].memory]:
                dirty[0].crash("CUDA out of memory")
            else:
                self._parts = {pod: self._occupy(pod.gpus[0]) for pod in pods}
                self.ranks = [self._parts[self.leader]]
                self._load(now)

    def holds_rank(self, pod):
        return pod in self._parts

    def lose(self, pod):
        if part := self._parts.pop(pod, None):
            self._release(part)
        if pod is self.leader:
            self.ranks, self.serving, self.frozen_at, self.worker_died_at = [], False, None, None
        elif part and self.ranks:
            now = self._cluster.clock.seconds
            self.frozen_at, self.worker_died_at = self.frozen_at or now, self.worker_died_at or now
