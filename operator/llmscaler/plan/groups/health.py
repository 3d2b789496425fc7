"""Which engines leave rotation, which are given up, and how fast they are replaced."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from llmscaler.api.sidecar import SidecarState
from llmscaler.api.spec import Revision
from llmscaler.api.status import RecentFailure
from llmscaler.common.models import merged
from llmscaler.state.group import Group
from llmscaler.state.world import Pod, Problem, World, digest

REMEMBERED_FOR = timedelta(minutes=10)
REMEMBERED_AT_MOST = 10
FIRST_BACK_OFF = timedelta(seconds=10)
MAX_BACK_OFF = timedelta(minutes=5)
# A fault on most engines at once is more likely a shared cause, or our mistake, than many deaths.
SHARED_FAULT_DELAY = timedelta(seconds=90)
RECOVERY_SPREAD = timedelta(seconds=15)
# A sidecar that is younger may not have been reached yet.
SIDECAR_START = timedelta(seconds=30)
# In the kubelet's message. It says nothing against the pod.
_NODE_SHUTDOWN = "imminent node shutdown"


def timed_out(pod: Pod, now: datetime) -> Pod:
    """An older sidecar knows no health.unresponsiveSeconds, so the time is also kept here."""
    state = pod.state
    if not (state and state.unresponsive and state.stalled_since):
        return pod
    if now - state.stalled_since < timedelta(seconds=pod.settings.health.unresponsive_seconds):
        return pod
    return replace(pod, state=merged(state, SidecarState(dead=True)))


def out_of_rotation(world: World, kept: list[Group]) -> set[str]:
    """The unresponsive engines that get no new requests until they move again."""
    others_serve = any(e.routable and not (e.state and e.state.stalled_since) for e in kept)
    # Leaving such a router would cost a paused engine its pod.
    can_return = not any(view.removal_is_final for view in world.routers.values())
    return {engine.name for engine in kept if engine.unresponsive and others_serve and can_return}


def is_shared_fault(engines: list[Group], now: datetime) -> bool:
    living = [engine for engine in engines if engine.works and not engine.fatal_reason]
    return sum(_is_affected(engine, now) for engine in living) > max(1, len(living) // 2)


def given_up(engines: list[Group], now: datetime) -> dict[Group, str]:
    """The dead engines to replace, with the reason."""
    dead = [
        engine for engine in engines if engine.works and engine.dead and not engine.fatal_reason
    ]
    if is_shared_fault(engines, now):
        dead = _one_at_a_time(dead, engines, now)
    stuck = {engine: cause for engine in engines if (cause := _has_not_come_back(engine, now))}
    return stuck | {engine: engine.failure or "" for engine in dead}


def _has_not_come_back(engine: Group, now: datetime) -> str | None:
    """Such as a frozen one beside a restarted sidecar. One that crashes is left to the kubelet."""
    leader, state = engine.leader, engine.state
    if not (leader and state and leader.gate is False) or engine.works or engine.has_problem:
        return None
    timeout = leader.settings.health.startup_timeout_seconds
    if engine.fatal_reason or now - (leader.gate_changed or now) <= timedelta(seconds=timeout):
        return None
    return f"it has not served for {timeout} s: {state.problem or 'its port is not open'}"


def _is_affected(engine: Group, now: datetime) -> bool:
    """Engines neither stall nor recover in the same instant."""
    state = engine.state
    if state is None:
        return False
    just_recovered = state.recovered_at and now - state.recovered_at < RECOVERY_SPREAD
    return bool(state.stalled_since or just_recovered)


def _one_at_a_time(dead: list[Group], engines: list[Group], now: datetime) -> list[Group]:
    if begun := [engine for engine in dead if engine.leaving]:
        return begun
    replacement_under_way = any(
        engine.leaving or (engine.leader and engine.leader.gate is None and not engine.has_problem)
        for engine in engines
    )
    overdue = [
        engine
        for engine in dead
        if engine.state and now - (engine.state.stalled_since or now) > SHARED_FAULT_DELAY
    ]
    return [] if replacement_under_way else overdue[:1]


def recent(
    world: World, causes: Mapping[Group, str | None], now: datetime
) -> tuple[RecentFailure, ...]:
    """Oldest first."""
    stored = world.deployment.status.recent_failures if world.deployment else None
    earlier = [each for each in stored or [] if now - each.time < REMEMBERED_FOR]
    failed = [(engine.pods[0], cause) for engine, cause in causes.items()]
    failed += [(pod, pod.failure) for pod in (*world.pods, *world.proxies)]
    known = {pod.name: _failure(pod, cause, earlier, now) for pod, cause in failed if cause}
    known |= {each.pod: each for each in earlier}
    return tuple(
        sorted(known.values(), key=lambda each: (each.time, each.pod))[-REMEMBERED_AT_MOST:]
    )


def _failure(pod: Pod, cause: str, earlier: list[RecentFailure], now: datetime) -> RecentFailure:
    """Pods that ran side by side are one attempt, however many of them fail."""
    before = (
        each.attempt
        for each in of_revision(earlier, pod.revision)
        if each.time.replace(microsecond=0) <= pod.created
    )
    attempt = 0 if _NODE_SHUTDOWN in cause else 1 + max(before, default=0)
    revision = digest(pod.revision)
    return RecentFailure(pod=pod.name, revision=revision, message=cause, time=now, attempt=attempt)


def of_revision(failures: Iterable[RecentFailure], revision: Revision) -> list[RecentFailure]:
    return [each for each in failures if each.revision == digest(revision)]


def back_off(
    failures: Sequence[RecentFailure], revision: Revision, now: datetime
) -> Problem | None:
    """The first failure is mended at once. A change of spec starts afresh."""
    last = _last_attempt(failures, revision)
    if last and now - last.time < min(FIRST_BACK_OFF * 2 ** min(last.attempt - 2, 8), MAX_BACK_OFF):
        return repeated(failures, revision)
    return None


def repeated(failures: Sequence[RecentFailure], revision: Revision) -> Problem | None:
    last = _last_attempt(failures, revision)
    if last is None or last.attempt < 2:
        return None
    count, cause = len(of_revision(failures, revision)), last.message.removeprefix(f"{last.pod}: ")
    return Problem("ReplacementBackOff", f"{count} pods failed lately; {last.pod}: {cause}")


def _last_attempt(failures: Iterable[RecentFailure], revision: Revision) -> RecentFailure | None:
    ours = of_revision(failures, revision)
    return max(ours, key=lambda each: (each.attempt, each.time), default=None)
