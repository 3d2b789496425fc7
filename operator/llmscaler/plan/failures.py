"""Which failed engines are given up, and how fast they are replaced."""

import hashlib
from collections.abc import Iterable
from datetime import datetime, timedelta

from llmscaler.api.spec import Revision
from llmscaler.api.status import Failure
from llmscaler.plan.engine import Engine
from llmscaler.plan.world import World

REMEMBERED_FOR = timedelta(minutes=10)
REMEMBERED_AT_MOST = 10
FIRST_BACK_OFF = timedelta(seconds=10)
MAX_BACK_OFF = timedelta(minutes=5)
# A fault on most engines at once is more likely a shared cause, or our mistake, than many deaths.
SHARED_FAULT_PATIENCE = timedelta(seconds=90)
RECOVERY_SPREAD = timedelta(seconds=15)


def given_up(engines: list[Engine], now: datetime) -> dict[Engine, str]:
    """The unresponsive engines to take out, with the reason."""
    living = [engine for engine in engines if engine.works and not engine.doom]
    stalled = {e: e.state.stalled_since for e in living if e.state and e.state.stalled_since}
    dead = [engine for engine in living if engine.unresponsive]
    # Engines do not all recover in the same instant, and the last is no more dead than the rest.
    recovering = [
        each
        for each in living
        if each not in stalled
        and each.state
        and each.state.recovered_at
        and now - each.state.recovered_at < RECOVERY_SPREAD
    ]
    if len(stalled) + len(recovering) > max(1, len(living) // 2):
        begun = [engine for engine in dead if engine.leaving]
        overdue = [each for each in dead if now - stalled.get(each, now) > SHARED_FAULT_PATIENCE]
        # An engine that is starting or stopping is the last replacement, still under way.
        dead = begun or (overdue[:1] if len(living) == len(engines) else [])
    return {engine: engine.failure or "" for engine in dead}


def recent(world: World, leaving: Iterable[Engine], now: datetime) -> dict[str, Failure]:
    """Oldest first."""
    known = list(world.deployment.status.recent_failures or []) if world.deployment else []
    for engine in leaving:
        if engine.leader and engine.leader.progress.failure:
            known.append(engine.leader.progress.failure)
        elif engine.failure and engine.leader and not engine.leader.progress.leaving_since:
            digest = _digest(engine.revision)
            known.append(
                Failure(pod=engine.name, revision=digest, message=engine.failure, time=now)
            )
    first_of_each = {each.pod: each for each in reversed(known) if now - each.time < REMEMBERED_FOR}
    ordered = sorted(first_of_each.values(), key=lambda each: (each.time, each.pod))
    return {each.pod: each for each in ordered[-REMEMBERED_AT_MOST:]}


def must_wait(failures: Iterable[Failure], revision: Revision, now: datetime) -> bool:
    """The first failure is mended at once. A change of spec starts afresh."""
    times = [each.time for each in failures if each.revision == _digest(revision)]
    if len(times) < 2:
        return False
    return now - max(times) < min(FIRST_BACK_OFF * (1 << len(times) - 2), MAX_BACK_OFF)


def _digest(revision: Revision) -> str:
    return hashlib.sha256(revision.to_json().encode()).hexdigest()[:10]
