"""The autoscaler's rule: grow at once, shrink to the highest need of the last window."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta

from llmscaler.api.spec import Autoscaling
from llmscaler.api.status import AutoscalingStatus, Low
from llmscaler.common.models import merged
from llmscaler.plan.autoscaling import schedules
from llmscaler.plan.autoscaling.signals import Signal

# A need that flickers between two sizes would otherwise rewrite the status twice a second.
MAX_NOTE_INTERVAL = timedelta(seconds=5)


@dataclass(frozen=True)
class Recommendation:
    replicas: int
    reason: str
    memory: AutoscalingStatus


def choose(
    policy: Autoscaling,
    current: int,
    signals: Sequence[Signal],
    memory: AutoscalingStatus,
    idle_since: datetime | None,
    now: datetime,
    start_seconds: float | None = None,
) -> Recommendation:
    largest = max(signals, key=lambda signal: signal.ranks)
    if schedule := schedules.in_force(
        policy.schedules or [], schedules.lead_of(start_seconds), now
    ):
        floor = min(schedule.min_replicas, policy.max_replicas)
        if current < floor >= largest.ranks:
            why = f"a schedule asks for {schedule.min_replicas} from {schedule.start}"
            return Recommendation(max(floor, policy.min_replicas), why, memory)
        policy = policy.model_copy(update={"min_replicas": max(floor, policy.min_replicas)})
    # Only idleness takes the last rank away.
    least = max(policy.min_replicas, min(current, 1))
    need = min(max(largest.ranks, least), policy.max_replicas)
    reason = largest.reason if largest.ranks >= need else f"{largest.reason}; the minimum is {need}"
    window = timedelta(seconds=policy.stabilization_seconds)

    def settle(replicas: int, why: str) -> Recommendation:
        lows = [low for low in memory.lows if low.replicas < replicas]
        return Recommendation(replicas, why, _with(memory, lows, now))

    if current > policy.max_replicas:
        return settle(policy.max_replicas, f"maxReplicas is {policy.max_replicas}")
    if need > current:
        return Recommendation(need, reason, _with(memory, [], now))
    if any(signal.missing for signal in signals):
        return settle(current, reason)
    idle_for = now - idle_since if idle_since and not largest.ranks else timedelta(0)
    if policy.min_replicas == 0 and idle_for.total_seconds() >= policy.idle_seconds:
        return settle(0, f"no request for {policy.idle_seconds} s")
    memory = _noted(memory, need, current, _note_interval(policy), now)
    enough = min(
        (low.replicas for low in memory.lows if now - low.since >= window), default=current
    )
    return settle(enough, f"{enough} was enough for {policy.stabilization_seconds} s; now {reason}")


def deadlines(
    policy: Autoscaling, memory: AutoscalingStatus, idle_since: datetime | None
) -> Iterator[datetime]:
    """The moments at which the same signals can lead to another choice."""
    for low in memory.lows:
        yield low.since + timedelta(seconds=policy.stabilization_seconds)
    if memory.lows_checked:
        yield memory.lows_checked + _note_interval(policy)
    if idle_since:
        # A number that stands for "never" may lie beyond the calendar.
        with suppress(OverflowError):
            yield idle_since + timedelta(seconds=policy.idle_seconds)


def _note_interval(policy: Autoscaling) -> timedelta:
    return min(timedelta(seconds=policy.stabilization_seconds) / 10, MAX_NOTE_INTERVAL)


def _noted(
    memory: AutoscalingStatus, need: int, current: int, interval: timedelta, now: datetime
) -> AutoscalingStatus:
    """For each size below the present one, keep since when the need has not been above it."""
    lows = [low for low in memory.lows if need <= low.replicas < current]
    outgrown = [low for low in memory.lows if low.replicas < need]
    if need < current and all(low.replicas != need for low in lows):
        if outgrown:
            lows.append(Low(replicas=need, since=outgrown[0].since))
        elif memory.lows_checked is None or now - memory.lows_checked >= interval:
            lows.append(Low(replicas=need, since=now))
    return _with(memory, lows, now)


def _with(memory: AutoscalingStatus, lows: list[Low], now: datetime) -> AutoscalingStatus:
    if lows == memory.lows:
        return memory
    return merged(memory, AutoscalingStatus(lows=lows, lows_checked=now))
