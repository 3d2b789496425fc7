"""Turns the decisions about engines into one decision for each pod."""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal

from llmscaler.plan.groups import resize
from llmscaler.plan.groups.replica_plan import ReplicaPlan
from llmscaler.protocol import drain
from llmscaler.protocol.resize import ResizePhase
from llmscaler.state.group import Group
from llmscaler.state.world import Pod

# The end of a grace period is kept for the engine's exit and the GPU check.
RESERVED_SHARE, MOST_RESERVED = 0.1, timedelta(seconds=60)
WATCH_LAG = timedelta(seconds=5)


@dataclass(frozen=True)
class Keep:
    pod: Pod
    # None leaves the gate as it is: nothing is known.
    serves: bool | None
    ranks: int | None = None


@dataclass(frozen=True)
class Remove:
    pod: Pod
    why: str
    # Stopping it would lose nothing.
    empty: bool
    # It keeps taking requests, as nothing else can yet.
    lingers: bool = False
    # False where an end by force would take a serving engine with it.
    may_force: bool = True
    # Its silence does not prove that no client is sent to it.
    may_be_routed: bool = False
    # Its sidecar must be told, or it would wait for requests that cannot end.
    lost_member: str | None = None


@dataclass(frozen=True)
class AddFollower:
    """A follower that does not exist yet."""

    leader: Pod
    node_rank: int = 0


DesiredPod = Keep | Remove | AddFollower
# How far an activator, or a balancer, is from taking requests in the engines' place.
ActivatorState = Literal["Coming", "There"]


def plan_pods(
    plan: ReplicaPlan, now: datetime, activator: ActivatorState | None = None
) -> Iterator[DesiredPod]:
    busy = [engine for engine in plan.staying if _has_resize_to_do(engine)]
    still_in_service = [*plan.kept_for_capacity, *(each for each in plan.leaving if each.routable)]
    busy += [
        engine
        for engine in still_in_service
        if engine.resizing or engine.resize_phase is ResizePhase.DUE
    ]
    unheard = [engine for engine in plan.kept if _may_have_begun_unheard(engine)]
    for engine in plan.staying:
        # vLLM cannot be resized again once a resize has failed.
        if not engine.revision.elastic or engine.resize_failed:
            yield from _unchanged(engine)
            continue
        target = plan.attainable_size(engine)
        if target < engine.size and plan.keeps_spare_ranks:
            target = engine.size
        # One engine pauses at a time, so that the others can serve.
        its_turn = engine in busy or not (busy or any(each is not engine for each in unheard))
        members = list(_resized(engine, target, its_turn, plan.unreachable_sizes(engine), now))
        if any(
            isinstance(each, Keep) and each.ranks not in (None, engine.size) for each in members
        ):
            busy.append(engine)
        yield from members
    for engine in plan.kept_for_capacity:
        yield from _unchanged(engine)
    uncovered = not plan.routable and activator != "There"
    cover_is_coming = plan.cover_is_coming or activator == "Coming"
    for engine, why in plan.leaving.items():
        # Its GPUs would be no help to a replacement that waits for a new node.
        nothing_to_gain = engine.displaced and bool(plan.staying)
        worth_waiting = uncovered and (cover_is_coming or nothing_to_gain)
        yield from retired(engine, why, lingers=worth_waiting and may_linger(engine, now))


def _has_resize_to_do(engine: Group) -> bool:
    if engine.resize:
        return engine.resize.running
    if engine.state is None:
        # As after a restart of the operator. Its pods tell whether it was in the middle of one.
        sheds_a_pod = any(pod.leaving and not pod.terminating for pod in engine.followers)
        return engine.works and (sheds_a_pod or engine.asked not in (None, engine.size))
    # The sidecar acts on the size that it last heard, also if that has been taken back since.
    heard = engine.state.intent.ranks
    return engine.works and not {engine.asked, heard} <= {None, engine.size}


def _may_have_begun_unheard(engine: Group) -> bool:
    """On a size that was asked for and taken back since its last report."""
    leader, state = engine.leader, engine.state
    if not (leader and state and engine.asked):
        return False
    return leader.progress.intent.serial > state.intent.serial + 1


def _unchanged(engine: Group) -> Iterator[DesiredPod]:
    yield _keep_leader(engine, engine.asked)
    for pod in engine.followers:
        # A shrink that has begun is finished; the drain of a whole engine is taken back.
        is_spare = pod.leaving or engine.resize_failed
        leaves = pod.terminating or (is_spare and not _needed(engine, pod))
        yield _remove_follower(engine, pod) if leaves else _keep_follower(engine, pod)
    yield from (AddFollower(engine.pods[0], rank) for rank in engine.missing_node_ranks)


def _needed(engine: Group, pod: Pod) -> bool:
    if engine.resize_failed:
        # Nothing is known of where its ranks are, but it will place no more.
        return pod.node is not None
    return any(rank < engine.lasting_size for rank in engine.ranks_on(pod))


def _resized(
    engine: Group, target: int, its_turn: bool, unreachable: Container[int], now: datetime
) -> Iterator[DesiredPod]:
    assert engine.leader
    members = resize.plan_resize(engine, target, now)
    ranks = members.ranks if its_turn else engine.asked
    # With too few pods for its target, it grows as far as it can.
    yield _keep_leader(
        engine, engine.size if ranks in unreachable and not engine.resizing else ranks
    )
    for pod in engine.followers:
        leaves = pod.terminating or pod in members.surplus
        yield _remove_follower(engine, pod) if leaves else _keep_follower(engine, pod)
    yield from [AddFollower(engine.leader)] * members.to_create


def _keep_leader(engine: Group, ranks: int | None) -> Keep:
    assert engine.leader
    return Keep(engine.leader, serves=engine.state.serving if engine.state else None, ranks=ranks)


def _keep_follower(engine: Group, pod: Pod) -> Keep:
    if engine.is_gang:
        return Keep(pod, serves=engine.state.serving if engine.state else None)
    if engine.placement:
        return Keep(pod, serves=bool(engine.ranks_on(pod)))
    return Keep(pod, serves=False if engine.state and not engine.state.serving else None)


def _remove_follower(engine: Group, pod: Pod) -> Remove:
    empty = pod.terminating or resize.is_empty(engine, pod)
    return Remove(pod, "its engine is shrinking", empty, may_force=False)


def retired(engine: Group, why: str, lingers: bool) -> Iterator[Remove]:
    leader, state = engine.leader, engine.state
    if leader is None or leader.ended:
        empty = True
    elif state:
        empty = state.engine_stopped or (state.drained and state.intent == leader.progress.intent)
    else:
        # Behind a gate that never opened there is no request, whatever a silent sidecar knows.
        empty = leader.gate is None
    if leader:
        yield Remove(leader, why, empty, lingers, lost_member=engine.lost_member)
    for pod in engine.followers:
        # Until the leader is deleted its drain can be taken back, and then it needs its ranks.
        gone = leader is None or leader.terminating
        yield Remove(pod, why, empty and gone, lingers, may_force=gone)


def may_linger(engine: Group, now: datetime) -> bool:
    leader = engine.leader
    if leader is None or _is_ended_by_the_kubelet(engine, now):
        return False
    if not drain.may_linger(leader.progress.intent, serving=engine.works, dead=engine.dead):
        return False
    return all(now < linger_deadline(pod, now) for pod in _needed_pods(engine))


def _needed_pods(engine: Group) -> Iterator[Pod]:
    return (pod for pod in engine.pods if pod.leads or engine.ranks_on(pod))


def _is_ended_by_the_kubelet(engine: Group, now: datetime) -> bool:
    """As in a node's shutdown, which may leave it seconds."""
    # A hook can be heard of before the deletion that ran it, but a write since has ruled that out.
    # For a follower that was leaving before, only time does.
    since = engine.pods[0].progress.leaving_since or now
    not_deleted = all(
        (own := pod.progress.leaving_since)
        and not pod.deleted
        and (own >= since or now - since >= WATCH_LAG)
        for pod in engine.pods
    )
    # One that was evicted first has run its hook already, so only its node can tell.
    node_ends = any(pod.node and pod.node.not_ready for pod in _needed_pods(engine))
    return (not_deleted or node_ends) and engine.state is not None and engine.state.terminating


def linger_deadline(pod: Pod, now: datetime) -> datetime:
    """When a leaving pod stops waiting for others, so that it has time to finish its requests."""
    deleted_at = pod.deadline - pod.grace if pod.deadline and not pod.ended else None
    since, grace = pod.progress.leaving_since or now, _usable_grace(pod).total_seconds()
    return drain.linger_deadline(pod.settings.drain, since, deleted_at, grace)


def drain_cutoff(pod: Pod) -> datetime | None:
    """When its drain must end, if its grace period leaves it less than the timeout."""
    left = _usable_grace(pod)
    if pod.deadline is None or left.total_seconds() >= pod.settings.drain.total_seconds:
        return None
    return pod.deadline - pod.grace + left


def _usable_grace(pod: Pod) -> timedelta:
    return pod.grace - min(pod.grace * RESERVED_SHARE, MOST_RESERVED)
