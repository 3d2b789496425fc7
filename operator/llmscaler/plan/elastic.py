"""Resizes one elastic engine: which followers it needs, and the size to ask of it."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from llmscaler.plan import vacancy
from llmscaler.plan.engine import Engine
from llmscaler.plan.world import Pod

# Each resize pauses the engine, so one that is growing waits this long to grow in a single step.
JOIN_PATIENCE = timedelta(seconds=120)


@dataclass(frozen=True)
class Membership:
    ranks: int | None
    surplus: list[Pod]
    to_create: int


def membership(engine: Engine, target: int, now: datetime) -> Membership:
    assert engine.leader
    wanted = engine.revision.pods_for(target) - 1
    followers = sorted(
        (pod for pod in engine.followers if not pod.going), key=lambda pod: _expendable(engine, pod)
    )
    surplus = [pod for pod in followers[wanted:] if _can_spare(engine, pod, target)]
    staying = [pod for pod in followers if pod not in surplus]
    return Membership(
        ranks=_size_to_ask(engine, staying, target, now),
        surplus=surplus,
        # Followers are given the leader's address, which saves them from needing cluster DNS.
        to_create=max(0, wanted - len(followers)) if engine.leader.ip else 0,
    )


def is_empty(engine: Engine, follower: Pod) -> bool:
    """Whether it holds no rank and cannot be given one."""
    if follower.node is None:
        return True
    leader, state = engine.leader, engine.state
    if not (leader and state and engine.placement) or engine.resizing or engine.resize_failed:
        return False
    answers_the_latest_intent = state.intent == leader.progress.intent
    at_rest = _refused(engine) or state.intent.ranks in (None, engine.placement.size)
    return answers_the_latest_intent and at_rest and not engine.ranks_on(follower)


def _expendable(engine: Engine, pod: Pod) -> tuple[float, bool, bool, bool]:
    """vLLM removes the highest ranks, wherever Ray happened to put them."""
    lowest_rank = min(engine.ranks_on(pod), default=float("inf"))
    return lowest_rank, pod.leaving, pod.node is None, not _joined(engine, pod)


def _can_spare(engine: Engine, pod: Pod, target: int) -> bool:
    if engine.placement is None:
        return pod.leaving or pod.node is None
    kept_ranks = engine.size if _refused(engine) else target
    return all(rank >= kept_ranks for rank in engine.ranks_on(pod))


def _size_to_ask(engine: Engine, staying: list[Pod], target: int, now: datetime) -> int | None:
    if engine.state and not engine.state.serving and engine.resize is None:
        # It comes back at its launch size, and must pass the checks again before it grows.
        return None
    if engine.resize and engine.resize.phase in ("Calling", "Verifying"):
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
    # Ray places a new rank on any node with room, even one whose pod is on its way out.
    strangers = len(engine.placement.node_ips) > 1 + len(joined)
    strangers |= any(_may_yet_join(pod) for pod in engine.followers if pod not in staying)
    about_to_join = any(
        not pod.trouble and now - pod.created < JOIN_PATIENCE
        for pod in staying
        if pod not in joined
    )
    fits = max(engine.size, min(target, (1 + len(joined)) * engine.revision.ranks_per_pod))
    if _refused(engine) and engine.asked == fits:
        # It will not be tried again, so there is nothing to check.
        return fits
    under_way = engine.resizing and engine.asked == target and not strangers
    if not under_way and (strangers or about_to_join or vacancy.obstacle(engine, now)):
        return engine.size
    return fits


def _may_yet_join(pod: Pod) -> bool:
    has_stopped = pod.ended or pod.progress.stopped_at is not None
    return pod.ip is not None and pod.node is not None and not (has_stopped or pod.node.departing)


def _joined(engine: Engine, pod: Pod) -> bool:
    return engine.placement is not None and pod.ip in engine.placement.node_ips


def _refused(engine: Engine) -> bool:
    return engine.resize is not None and engine.resize.phase == "Refused"
