"""Engines with several nodes: their pods start together, and none holds room for a part of one.

The default scheduler places pods one by one, so two engines can each get half and wait for ever.
A part is therefore given up and tried again, after times that double and differ between engines.
"""

import zlib
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime, timedelta

from llmscaler.api.spec import Revision, Rollout
from llmscaler.api.status import FailedPlacement
from llmscaler.plan.actions import AllowScheduling, SetLeaderIp
from llmscaler.plan.groups.replica_plan import NewPods, ReplicaPlan
from llmscaler.state.group import Group
from llmscaler.state.world import Pod, Problem, World, digest

FIRST_WAIT_SECONDS, SHORTEST_WAIT_SECONDS = 40, 15
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 20, 300


def start_step(engine: Group, pod: Pod) -> AllowScheduling | SetLeaderIp | None:
    if not (engine.is_gang and engine.leader) or engine.missing_node_ranks:
        return None
    if pod.gated:
        return AllowScheduling(pod)
    if engine.leader.ip and not pod.leader_ip and all(each.ip for each in engine.pods):
        return SetLeaderIp(pod, engine.leader.ip)
    return None


def given_up(world: World, engines: list[Group], now: datetime) -> dict[Group, str]:
    """The parts of engines that have held their GPUs or their quota for long enough."""
    assert world.deployment
    spec, status = world.deployment.spec, world.deployment.status
    parts = [engine for engine in engines if _is_a_part(engine)]
    begun = {engine: _cause(world, engine) for engine in parts if engine.leaving}
    parts = [engine for engine in parts if engine not in begun]
    # The room that one of our own pods gives back may be all that is missing.
    if not parts or any(_frees_room(pod, now) for pod in world.pods):
        return begun
    moments = [pod.admitted or pod.created for engine in parts for pod in engine.pods]
    moments += [verdict.time for verdict in status.gpu_verdicts]
    last = last_failure(_remembered(world, engines), parts[0].revision)
    longest = (spec.rollout if spec else Rollout()).scheduling_timeout_seconds
    wait = _backed_off(FIRST_WAIT_SECONDS, longest, last.attempt if last else 0, parts[0].name)
    if now - max(moments) < max(wait, timedelta(seconds=SHORTEST_WAIT_SECONDS)):
        return begun
    return begun | {engine: _cause(world, engine) for engine in parts}


def failures(
    world: World, engines: list[Group], causes: Mapping[Group, str], now: datetime
) -> tuple[FailedPlacement, ...]:
    earlier = _remembered(world, engines)
    latest = {each.revision: each for each in earlier}
    for engine in (each for each in causes if not each.leaving):
        last = last_failure(earlier, engine.revision)
        latest[digest(engine.revision)] = FailedPlacement(
            pod=engine.name,
            revision=digest(engine.revision),
            message=causes[engine],
            time=now,
            attempt=last.attempt + (last.time < engine.pods[0].created) if last else 1,
            placed_engines=_placed(engines),
        )
    return tuple(latest.values())


def paced(plan: ReplicaPlan, now: datetime) -> ReplicaPlan:
    """After a failure: a pause, in which others can take the room, then one engine at a time."""
    batches, still_failing = [], []
    for batch in plan.new_pods:
        last = last_failure(plan.failed_placements, batch.revision)
        ours = (e for e in (*plan.kept, *plan.leaving) if e.revision == batch.revision)
        is_trying = any(not engine.has_room for engine in ours)
        if last and (batch.to_start or is_trying):
            still_failing.append(last)
            batches.append(_after(last, batch, now, is_trying=is_trying))
        else:
            batches.append(batch)
    return replace(plan, new_pods=tuple(batches), failed_placements=tuple(still_failing))


def last_failure(failed: tuple[FailedPlacement, ...], revision: Revision) -> FailedPlacement | None:
    return next((each for each in failed if each.revision == digest(revision)), None)


def problem(failure: FailedPlacement) -> Problem:
    return Problem("Unschedulable", f"{failure.pod} was given up: {failure.message}")


def _after(last: FailedPlacement, batch: NewPods, now: datetime, *, is_trying: bool) -> NewPods:
    pause = _backed_off(FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS, last.attempt - 1, last.pod)
    if now - last.time < pause:
        return replace(batch, back_off=batch.back_off or problem(last))
    return replace(batch, to_start=0 if is_trying else 1)


def _backed_off(first: int, longest: int, doublings: int, name: str) -> timedelta:
    """Between half and all of the time, by the engine's random name."""
    share = 0.5 + zlib.crc32(name.encode()) / 2**33
    return timedelta(seconds=share * min(first * 2 ** min(doublings, 16), longest))


def _is_a_part(engine: Group) -> bool:
    holds_something = engine.missing_node_ranks or any(pod.node for pod in engine.pods)
    return bool(engine.is_gang and holds_something and not (engine.has_room or engine.fatal_reason))


def _frees_room(pod: Pod, now: datetime) -> bool:
    return pod.leaving and pod.node is not None and now <= (pod.deadline or now)


def _cause(world: World, engine: Group) -> str:
    rejection = world.pod_rejection(engine.revision)
    problems = [
        *(pod.problem for pod in engine.pods if not pod.node),
        rejection and rejection.problem,
    ]
    detail = next((f": {each.message}" for each in problems if each), "")
    return f"not all of its {engine.revision.nodes} pods found room{detail}"


def _remembered(world: World, engines: list[Group]) -> tuple[FailedPlacement, ...]:
    stored = world.deployment.status.failed_placements if world.deployment else None
    return tuple(each for each in stored or [] if each.placed_engines == _placed(engines))


def _placed(engines: list[Group]) -> int:
    return sum(e.has_room and not (e.leaving or e.fatal_reason) for e in engines)
