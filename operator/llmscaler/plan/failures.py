"""Which engines leave rotation, which are given up, and how fast they are replaced."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime, timedelta

from llmscaler.api.spec import Revision
from llmscaler.api.status import Failure
from llmscaler.plan.engine import Engine
from llmscaler.plan.world import Pod, World

REMEMBERED_FOR = timedelta(minutes=10)
REMEMBERED_AT_MOST = 10
FIRST_BACK_OFF = timedelta(seconds=10)
MAX_BACK_OFF = timedelta(minutes=5)
# A fault on most engines at once is more likely a shared cause, or our mistake, than many deaths.
SHARED_FAULT_PATIENCE = timedelta(seconds=90)
RECOVERY_SPREAD = timedelta(seconds=15)


def timed_out(pod: Pod, now: datetime) -> Pod:
    """An older sidecar knows no health.unresponsiveSeconds, so the time is also kept here."""
    state = pod.state
    if not (state and state.unresponsive and state.stalled_since):
        return pod
    if now - state.stalled_since < timedelta(seconds=pod.revision.health.unresponsive_seconds):
        return pod
    return replace(pod, state=state.model_copy(update={"dead": True}))


def out_of_rotation(world: World, kept: list[Engine]) -> set[str]:
    """The unresponsive engines that get no new requests until they move again."""
    others_serve = any(e.routable and not (e.state and e.state.stalled_since) for e in kept)
    # Leaving such a router would cost a paused engine its pod.
    can_return = not any(view.removal_is_final for view in world.routers.values())
    return {engine.name for engine in kept if engine.unresponsive and others_serve and can_return}


def is_shared_fault(engines: list[Engine], now: datetime) -> bool:
    living = [engine for engine in engines if engine.works and not engine.doom]
    return sum(_is_affected(engine, now) for engine in living) > max(1, len(living) // 2)


def given_up(engines: list[Engine], now: datetime) -> dict[Engine, str]:
    """The dead engines to replace, with the reason."""
    dead = [engine for engine in engines if engine.works and engine.dead and not engine.doom]
    if is_shared_fault(engines, now):
        dead = _one_at_a_time(dead, engines, now)
    return {engine: engine.failure or "" for engine in dead}


def _is_affected(engine: Engine, now: datetime) -> bool:
    """Engines neither stall nor recover in the same instant."""
    state = engine.state
    if state is None:
        return False
    just_recovered = state.recovered_at and now - state.recovered_at < RECOVERY_SPREAD
    return bool(state.stalled_since or just_recovered)


def _one_at_a_time(dead: list[Engine], engines: list[Engine], now: datetime) -> list[Engine]:
    if begun := [engine for engine in dead if engine.leaving]:
        return begun
    replacement_under_way = any(
        engine.leaving or (engine.leader and engine.leader.gate is None and not engine.troubled)
        for engine in engines
    )
    overdue = [
        engine
        for engine in dead
        if engine.state and now - (engine.state.stalled_since or now) > SHARED_FAULT_PATIENCE
    ]
    return [] if replacement_under_way else overdue[:1]


def recent(
    world: World, revision: Revision, leaving: Iterable[Engine], now: datetime
) -> list[Failure]:
    """Oldest first."""
    causes = {engine.name: engine.failure for engine in leaving} | {
        pod.name: pod.failure for pod in (*world.pods, *world.activators) if pod.failure
    }
    known = {
        name: Failure(pod=name, revision=digest(revision), message=cause, time=now)
        for name, cause in causes.items()
        if cause
    }
    earlier = world.deployment.status.recent_failures if world.deployment else None
    known |= {each.pod: each for each in earlier or [] if now - each.time < REMEMBERED_FOR}
    return sorted(known.values(), key=lambda each: (each.time, each.pod))[-REMEMBERED_AT_MOST:]


def must_wait(failures: Iterable[Failure], revision: Revision, now: datetime) -> bool:
    """The first failure is mended at once. A change of spec starts afresh."""
    times = [each.time for each in failures if each.revision == digest(revision)]
    if len(times) < 2:
        return False
    return now - max(times) < min(FIRST_BACK_OFF * (1 << len(times) - 2), MAX_BACK_OFF)


def digest(revision: Revision) -> str:
    return hashlib.sha256(revision.to_json().encode()).hexdigest()[:10]
