"""An engine: a leader pod and, if it is elastic or has several nodes, its followers."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from llmscaler.api.sidecar import Placement, Resize, SidecarState
from llmscaler.api.spec import Revision
from llmscaler.protocol.resize import ResizePhase, is_hung, resize_phase
from llmscaler.state.world import Pod


@dataclass(frozen=True, eq=False)
class Group:
    name: str
    leader: Pod | None
    followers: tuple[Pod, ...]

    @cached_property
    def pods(self) -> tuple[Pod, ...]:
        return (self.leader, *self.followers) if self.leader else self.followers

    @property
    def revision(self) -> Revision:
        return self.pods[0].revision

    @property
    def is_gang(self) -> bool:
        """It has a fixed number of pods above one, and is nothing without any of them."""
        return self.revision.nodes > 1

    @cached_property
    def missing_node_ranks(self) -> list[int]:
        present = {pod.node_rank for pod in self.pods}
        return [rank for rank in range(1, self.revision.nodes) if rank not in present]

    @cached_property
    def lost_member(self) -> str | None:
        """Nothing rejoins a gang, and its leader goes on calling itself healthy."""
        leader, state = self.leader, self.state
        if leader is None or not self.is_gang:
            return None
        is_done = leader.gate is None or state is None or state.drained or state.engine_stopped
        # Its pods are then meant to stop.
        if leader.ended or (leader.terminating and is_done):
            return None
        return leader.progress.intent.lost_member or next(self._losses(), None)

    def _losses(self) -> Iterator[str]:
        if any(pod.leader_ip for pod in self.pods):
            yield from (f"{self.name}-{rank} is gone" for rank in self.missing_node_ranks)
        # The first to exit has the cause.
        exits = sorted((pod.last_exit, pod.name) for pod in self.pods if pod.last_exit)
        yield from (f"{name}: {last.message}" for last, name in exits)
        for pod in self.followers:
            if pod.ended or (pod.state and pod.state.engine_stopped):
                yield f"{pod.name}: {pod.failure or 'its engine has stopped'}"
            # Silence alone may be the operator's own link, and a stall alone a long prefill.
            if pod.state is None and self.state and self.state.stalled_since:
                yield f"{pod.name} does not answer, and the engine makes no progress"

    @property
    def state(self) -> SidecarState | None:
        return self.leader.state if self.leader else None

    @cached_property
    def placement(self) -> Placement | None:
        return self.state.placement if self.state and self.state.serving else None

    @property
    def resize(self) -> Resize | None:
        return self.state.resize if self.state else None

    @cached_property
    def resize_phase(self) -> ResizePhase:
        return resize_phase(self.state, self.asked, self.revision.gpus_per_rank)

    @property
    def resizing(self) -> bool:
        return self.resize_phase.running

    @cached_property
    def works(self) -> bool:
        if self.lost_member:
            return False
        if self.state:
            return self.state.serving
        if self.leader is None or self.leader.ended:
            return False
        # On an unreachable node the containers go on reading as ready, but the pod does not.
        if self.leader.gate:
            return self.leader.ready
        return self.leader.containers_ready and not self.displaced

    @property
    def has_problem(self) -> bool:
        return any(pod.problem for pod in self.pods)

    @property
    def has_room(self) -> bool:
        """Enough of its pods are scheduled for it to start."""
        placed = sum(pod.node is not None for pod in self.pods)
        return placed >= self.revision.pods_for(self.revision.min_ranks)

    @property
    def asked(self) -> int | None:
        """The size in its leader's intent."""
        return self.leader.progress.intent.ranks if self.leader else None

    @cached_property
    def in_service(self) -> bool:
        leader = self.leader
        return bool(
            self.works and leader and leader.ready and leader.gate and not leader.terminating
        )

    @property
    def routable(self) -> bool:
        """New requests reach it, through every router too."""
        return self.in_service and not self.pods[0].unlisted

    @property
    def leaving(self) -> bool:
        return self.leader is None or self.leader.leaving

    @cached_property
    def size(self) -> int:
        if self.is_gang:
            return 1
        if self.placement:
            before = self.resize.from_ranks if self.resize and self.resize_failed else None
            return min(self.placement.size, before or self.placement.size)
        # Gates remember which followers held ranks when the sidecar last spoke.
        pods = 1 + sum(bool(follower.gate) for follower in self.followers)
        if self.revision.ranks_per_pod == 1:
            return pods
        counted = sum(pod.progress.ranks or 0 for pod in self.pods if pod.leads or pod.gate)
        return counted or min(self.revision.min_ranks, pods * self.revision.ranks_per_pod)

    @property
    def lasting_size(self) -> int:
        """Without the ranks that it has been asked to give up."""
        keeps_them = self.resize is not None and not self.resize.running
        return self.size if keeps_them else min(self.size, self.asked or self.size)

    @cached_property
    def room(self) -> int:
        """How many ranks the pods that stay have GPUs for."""
        if self.is_gang:
            return int(not self.missing_node_ranks)
        return (1 + sum(not each.leaving for each in self.followers)) * self.revision.ranks_per_pod

    @cached_property
    def planned_size(self) -> int:
        """The size it is on its way to, as far as its pods and its intent tell."""
        if self.is_gang:
            return 1
        revision = self.revision
        size = min(self.asked or self.size, self.room)
        if any(not pod.leaving and not self._holds_ranks(pod) for pod in self.followers):
            return max(size, self.room - revision.ranks_per_pod + 1)
        return self.room if revision.ranks_per_pod == 1 else size

    def _holds_ranks(self, follower: Pod) -> bool:
        return bool(self.ranks_on(follower) if self.placement else follower.gate)

    @property
    def unresponsive(self) -> bool:
        return self.state is not None and self.state.unresponsive

    @property
    def dead(self) -> bool:
        return self.state is not None and self.state.dead

    @property
    def lost_worker(self) -> str | None:
        return self.lost_member or (self.state.lost_worker if self.state else None)

    @property
    def failure(self) -> str | None:
        """What is wrong with it, as opposed to its being unwanted."""
        if self.leader and self.leader.failure:
            return self.leader.failure
        if self.resize and self.resize_failed:
            return f"a resize failed: {self.resize.message}"
        if self.state and self.dead:
            return f"its engine is unresponsive: {self.state.problem}"
        return self.lost_worker

    @property
    def resize_failed(self) -> bool:
        return self.resize_phase.failed

    @property
    def fatal_reason(self) -> str | None:
        """Why it cannot be kept. Losing one rank kills a whole engine."""
        if (
            self.leader is None
            or self.leader.terminating
            or self.lost_worker
            or is_hung(self.state)
        ):
            return self.failure or "its engine is being stopped"
        if self.leader.isolated:
            return "a router has isolated it, and cannot take that back"
        for follower in self.followers:
            is_needed = self.is_gang or self.ranks_on(follower) or self._drains_for(follower)
            if follower.terminating and is_needed:
                return f"{follower.name}, which holds a rank, is being stopped"
            if self.leader.ip and follower.leader_ip not in (None, self.leader.ip):
                return "its leader has a new address, which the followers do not know"
        return None

    def _drains_for(self, follower: Pod) -> bool:
        """A drain is not cancelled only because the placement has become unknown."""
        may_hold_rank = follower.gate is not None and follower.progress.intent.ranks != 0
        return self.leaving and self.works and self.placement is None and may_hold_rank

    @property
    def displaced(self) -> bool:
        return any(
            pod.node and pod.node.departing for pod in self.pods if pod.leads or not pod.leaving
        )

    def ranks_on(self, pod: Pod) -> list[int]:
        if self.is_gang:
            return [0]
        holders = self.placement.rank_ips if self.placement else []
        # An ended pod's address may have passed to another.
        return [rank for rank, ip in enumerate(holders) if ip == pod.ip and not pod.ended]


def groups_of(pods: Iterable[Pod]) -> list[Group]:
    members: dict[str, list[Pod]] = defaultdict(list)
    for pod in sorted(pods, key=lambda pod: (pod.created, pod.name)):
        members[pod.engine].append(pod)
    return [
        Group(
            name=name,
            leader=next((pod for pod in group if pod.leads), None),
            followers=tuple(pod for pod in group if not pod.leads),
        )
        for name, group in members.items()
    ]
