"""What is decided about a deployment's engines. Each step returns a new one."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from llmscaler.api.spec import Revision
from llmscaler.api.status import FailedPlacement, FailedResize, RecentFailure, RolloutStatus
from llmscaler.plan.groups import failed_resizes
from llmscaler.state.group import Group
from llmscaler.state.world import Problem, Rejection


@dataclass(frozen=True)
class NewPods:
    """New pods of one revision."""

    revision: Revision
    # The API server refuses them, as it does at a quota or in a namespace that is being deleted.
    rejection: Rejection | None
    # While set, none is made.
    back_off: Problem | None
    to_start: int = 0

    @property
    def problem(self) -> Problem | None:
        return self.rejection.problem if self.rejection else self.back_off


@dataclass(frozen=True)
class Rollout:
    status: RolloutStatus
    # New pods have found no room for long enough.
    timed_out: bool
    # The fewest ranks that must serve.
    floor: int
    # The size that repair and growth aim for while the new revision has yet to serve.
    repair_size: int


@dataclass(frozen=True)
class ReplicaPlan:
    # Those that can be kept and resized, the best first.
    healthy: tuple[Group, ...] = ()
    # Those that serve on after a failed resize, and are to be replaced.
    resize_failed: tuple[Group, ...] = ()
    # The size that each is meant to have.
    staying: Mapping[Group, int] = field(default_factory=dict)
    # Unwanted, but serving until there is enough capacity without them.
    kept_for_capacity: tuple[Group, ...] = ()
    # With the reason.
    leaving: Mapping[Group, str] = field(default_factory=dict)
    # Engines of the spec's revision that its size does not need.
    surplus: tuple[Group, ...] = ()
    # The sizes of the engines that the spec still lacks.
    missing: tuple[int, ...] = ()
    # Of the last revision that served while it is needed, and then of the spec's.
    new_pods: tuple[NewPods, ...] = ()
    served: Revision | None = None
    rollout: Rollout | None = None
    # An engine is wanted, but old ones use up the surge.
    awaits_room: bool = False
    # Spare ranks may go before those that replace them serve, to make room for these.
    may_make_room: bool = False
    # The pods that the desired size takes.
    pods_wanted: int = 0
    # Recent ones, oldest first.
    failures: tuple[RecentFailure, ...] = ()
    failed_resizes: tuple[FailedResize, ...] = ()
    failed_placements: tuple[FailedPlacement, ...] = ()

    def retiring(self, unwanted: Iterable[Group], floor: int, why: str) -> Self:
        """Keeps them, in order, while fewer than `floor` ranks would serve without them."""
        plan = self
        for engine in unwanted:
            # One that has yet to enter the Service, or to return, replaces none that is in it.
            others = plan.routable if engine.routable else plan.counted
            if engine.works and sum(e.lasting_size for e in others if not e.unresponsive) < floor:
                plan = replace(plan, kept_for_capacity=(*plan.kept_for_capacity, engine))
            else:
                plan = replace(plan, leaving={**plan.leaving, engine: why})
        return plan

    @property
    def to_start(self) -> int:
        return sum(batch.to_start for batch in self.new_pods)

    @property
    def is_starting(self) -> bool:
        return any(batch.to_start and not batch.problem for batch in self.new_pods)

    @property
    def capacity_is_coming(self) -> bool:
        refused = [batch.revision for batch in self.new_pods if batch.rejection]
        return self.is_starting or any(
            not engine.has_problem and not (engine.revision in refused and engine.room < target)
            for engine, target in self.staying.items()
            if not engine.routable or engine.size < target
        )

    @property
    def cover_is_coming(self) -> bool:
        """For a Service that no engine is left in."""
        after_back_off = any(batch.to_start and not batch.rejection for batch in self.new_pods)
        is_kept = any(engine.works for engine in self.kept_for_capacity)
        return self.capacity_is_coming or after_back_off or is_kept

    @property
    def keeps_spare_ranks(self) -> bool:
        """Giving them up early would help only an engine that finds no room."""
        if any(
            (self.awaits_room or batch.to_start) and not batch.rejection for batch in self.new_pods
        ):
            return True
        short = [e for e, target in self.staying.items() if not e.routable or e.size < target]
        if not self.may_make_room:
            return bool(short or self.to_start or self.awaits_room)
        return self.capacity_is_coming or any(
            engine.has_problem and not any(pod.unschedulable for pod in engine.pods)
            for engine in short
        )

    @property
    def kept(self) -> list[Group]:
        return [*self.staying, *self.kept_for_capacity]

    @property
    def routable(self) -> list[Group]:
        return [engine for engine in self.kept if engine.routable]

    @property
    def counted(self) -> list[Group]:
        return [*(engine for engine in self.staying if engine.routable), *self.kept_for_capacity]

    @property
    def capacity(self) -> int:
        return sum(engine.size for engine in self.counted)

    def staying_of(self, revision: Revision) -> dict[Group, int]:
        return {engine: n for engine, n in self.staying.items() if engine.revision == revision}

    def lacks_pods(self, batch: NewPods) -> bool:
        staying = self.staying_of(batch.revision)
        return batch.to_start > 0 or any(engine.room < n for engine, n in staying.items())

    def unreachable_sizes(self, engine: Group) -> dict[int, FailedResize]:
        """Those that it is not asked for again, each with its last failure."""
        return failed_resizes.given_up(self.failed_resizes, engine.revision)

    def attainable_size(self, engine: Group) -> int:
        if (target := self.staying[engine]) in self.unreachable_sizes(engine):
            return max(engine.size, engine.revision.min_ranks)
        return target
