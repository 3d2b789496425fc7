"""Resizes one elastic engine: which followers it needs, and the size to ask of it."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from llmscaler.plan.gpu import rank_release
from llmscaler.protocol.resize import ResizePhase, may_remove_follower
from llmscaler.state.group import Group
from llmscaler.state.world import Pod

# Each resize pauses the engine, so one that is growing waits this long to grow in a single step.
JOIN_TIMEOUT = timedelta(seconds=120)


@dataclass(frozen=True)
class ResizePlan:
    ranks: int | None
    surplus: list[Pod]
    to_create: int


def plan_resize(engine: Group, target: int, now: datetime) -> ResizePlan:
    assert engine.leader
    wanted = engine.revision.pods_for(target) - 1
    followers = sorted(
        (pod for pod in engine.followers if not pod.terminating),
        key=lambda pod: _removal_order(engine, pod),
    )
    surplus = [pod for pod in followers[wanted:] if _can_spare(engine, pod, target)]
    staying = [pod for pod in followers if pod not in surplus]
    return ResizePlan(
        ranks=_size_to_ask(engine, staying, target, now),
        surplus=surplus,
        # Followers are given the leader's address, which saves them from needing cluster DNS.
        to_create=max(0, wanted - len(followers)) if engine.leader.ip else 0,
    )


def is_empty(engine: Group, follower: Pod) -> bool:
    """Whether it holds no rank and cannot be given one."""
    if follower.node is None:
        return True
    leader, state = engine.leader, engine.state
    is_current = leader and state and state.intent == leader.progress.intent
    return bool(state and is_current and may_remove_follower(state, follower.ip))


def _removal_order(engine: Group, pod: Pod) -> tuple[float, bool, bool, bool]:
    """vLLM removes the highest ranks, wherever the runtime put them."""
    lowest_rank = min(engine.ranks_on(pod), default=float("inf"))
    return lowest_rank, pod.leaving, pod.node is None, not _joined(engine, pod)


def _can_spare(engine: Group, pod: Pod, target: int) -> bool:
    if engine.placement is None:
        return pod.leaving or pod.node is None
    kept_ranks = engine.size if engine.resize_phase is ResizePhase.REFUSED else target
    return all(rank >= kept_ranks for rank in engine.ranks_on(pod))


def _size_to_ask(engine: Group, staying: list[Pod], target: int, now: datetime) -> int | None:
    if engine.state and not engine.state.serving and engine.resize is None:
        # It comes back at its launch size, and must pass the checks again before it grows.
        return None
    if engine.resize and engine.resize_phase in (ResizePhase.CALLING, ResizePhase.VERIFYING):
        # A take-back that came too late would otherwise grow it again, unchecked.
        return engine.resize.target
    if engine.placement is None:
        return engine.asked
    if target <= engine.size:
        return target
    if engine.resize and engine.resizing and engine.resize.target < engine.size:
        # The shrink is taken back first: GPUs are checked only on an engine at rest.
        return engine.size
    joined = [pod for pod in staying if _joined(engine, pod)]
    # A new rank may be placed on any pod with room, even one that is on its way out.
    strangers = len(engine.placement.node_ips) > 1 + len(joined)
    strangers |= any(_may_yet_join(pod) for pod in engine.followers if pod not in staying)
    about_to_join = any(
        not pod.problem and now - pod.created < JOIN_TIMEOUT for pod in staying if pod not in joined
    )
    fits = max(engine.size, min(target, (1 + len(joined)) * engine.revision.ranks_per_pod))
    if engine.resize_phase is ResizePhase.REFUSED and engine.asked == fits:
        # It will not be tried again, so there is nothing to check.
        return fits
    under_way = engine.resizing and engine.asked == target and not strangers
    if not under_way and (strangers or about_to_join or rank_release.blocking_check(engine, now)):
        return engine.size
    return fits


def _may_yet_join(pod: Pod) -> bool:
    has_stopped = pod.ended or pod.progress.stopped_at is not None
    return pod.ip is not None and pod.node is not None and not (has_stopped or pod.node.departing)


def _joined(engine: Group, pod: Pod) -> bool:
    return engine.placement is not None and pod.ip in engine.placement.node_ips
