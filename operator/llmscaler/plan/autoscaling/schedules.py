"""`autoscaling.schedules`: minimum sizes by the clock on the wall."""

from collections.abc import Iterator, Sequence
from datetime import UTC, date, datetime, time, timedelta
from typing import get_args
from zoneinfo import ZoneInfo

from llmscaler.api.spec import Day, Schedule

# How early pods are started, until a start has been timed.
DEFAULT_LEAD = timedelta(minutes=10)
# Starts vary, and a node may have to be added first.
LEAD_FACTOR, LEAD_MARGIN = 1.5, timedelta(seconds=30)


def lead_of(start_seconds: float | None) -> timedelta:
    if start_seconds is None:
        return DEFAULT_LEAD
    return min(timedelta(seconds=start_seconds) * LEAD_FACTOR + LEAD_MARGIN, timedelta(hours=12))


def in_force(schedules: Sequence[Schedule], lead: timedelta, now: datetime) -> Schedule | None:
    """The largest of them."""
    spans = _spans(schedules, lead, now)
    current = (schedule for schedule, start, end in spans if start <= now < end)
    return max(current, key=lambda each: each.min_replicas, default=None)


def next_change(schedules: Sequence[Schedule], lead: timedelta, now: datetime) -> datetime:
    moments = (each for _, *span in _spans(schedules, lead, now) for each in span)
    return min((each for each in moments if each > now), default=now + timedelta(hours=12))


def _spans(
    schedules: Sequence[Schedule], lead: timedelta, now: datetime
) -> Iterator[tuple[Schedule, datetime, datetime]]:
    for schedule in schedules:
        zone = ZoneInfo(schedule.time_zone)
        start, end = _since_midnight(schedule.start), _since_midnight(schedule.end)
        end += timedelta(days=end <= start)
        for offset in (-1, 0, 1, 2):
            day = now.astimezone(zone).date() + timedelta(days=offset)
            if not schedule.days or get_args(Day)[day.weekday()] in schedule.days:
                yield (
                    schedule,
                    min(_moments(day, start, zone)) - lead,
                    max(_moments(day, end, zone)),
                )


def _since_midnight(text: str) -> timedelta:
    hours, minutes = text.split(":")
    return timedelta(hours=int(hours), minutes=int(minutes))


def _moments(day: date, since_midnight: timedelta, zone: ZoneInfo) -> list[datetime]:
    """A time that a change of the clocks skips or repeats has two readings. Both are covered."""
    wall = datetime.combine(day, time(), zone) + since_midnight
    return [wall.replace(fold=fold).astimezone(UTC) for fold in (0, 1)]
