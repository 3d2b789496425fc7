"""Minimum sizes by the clock on the wall."""

from datetime import UTC, datetime, timedelta

import pytest
from pydantic import ValidationError

from llmscaler.api.spec import Autoscaling, Schedule
from llmscaler.api.status import AutoscalingStatus
from llmscaler.plan.autoscaling.schedules import in_force, next_change
from llmscaler.plan.autoscaling.signals import Signal
from llmscaler.plan.autoscaling.stabilization import choose

NO_LEAD = timedelta()


def at(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


def spans(day, length=1, **fields):
    """In UTC, found by looking at every minute."""
    schedules, found, since = [Schedule(min_replicas=3, **fields)], [], None
    for minute in range(length * 24 * 60):
        now = at(day) + timedelta(minutes=minute)
        if bool(in_force(schedules, NO_LEAD, now)) != bool(since):
            assert not minute or next_change(schedules, NO_LEAD, now - timedelta(seconds=1)) == now
            found += [f"{since:%a %H:%M}-{now:%a %H:%M}"] if since else []
            since = None if since else now
    return found


@pytest.mark.parametrize(
    ("day", "expected"),
    [
        ("2026-03-28", ["Sat 07:00-Sat 17:00", "Sun 06:00-Sun 16:00"]),
        ("2026-10-24", ["Sat 06:00-Sat 16:00", "Sun 07:00-Sun 17:00"]),
    ],
)
def test_it_follows_daylight_saving(day, expected):
    assert spans(day, 2, start="08:00", end="18:00", time_zone="Europe/Berlin") == expected


@pytest.mark.parametrize(
    ("day", "expected"),
    [("2026-03-29", "Sun 00:15-Sun 01:45"), ("2026-10-25", "Sun 00:15-Sun 01:45")],
)
def test_a_time_that_is_skipped_or_repeated_is_covered_either_way(day, expected):
    assert spans(day, start="02:15", end="02:45", time_zone="Europe/Berlin") == [expected]


def test_days_are_those_on_which_it_starts_in_its_own_zone():
    fields = {"start": "22:00", "end": "6:00", "days": ["Fri"], "time_zone": "Asia/Tokyo"}
    assert spans("2026-06-01", 7, **fields) == ["Fri 13:00-Fri 21:00"]
    assert spans("2026-06-01", 7, start="00:00", end="24:00", days=["Tue"]) == [
        "Tue 00:00-Wed 00:00"
    ]


@pytest.mark.parametrize(
    ("now", "start_seconds", "current", "expected"),
    [
        ("07:50", 200, 0, 0),
        ("07:56", 200, 0, 4),
        ("07:51", None, 1, 4),
        ("12:00", 200, 4, 4),
        ("18:00", 200, 4, 0),
    ],
)
def test_pods_start_early_enough_and_idleness_does_not_end_them(
    now, start_seconds, current, expected
):
    schedules = [Schedule(min_replicas=n, start="08:00", end="18:00") for n in (2, 9)]
    policy = Autoscaling(min_replicas=0, max_replicas=4, schedules=schedules)
    idle_since, now = at("2026-06-01T00:00"), at(f"2026-06-01T{now}")
    signals, memory = [Signal(0, "idle")], AutoscalingStatus()
    assert (
        choose(policy, current, signals, memory, idle_since, now, start_seconds).replicas
        == expected
    )


@pytest.mark.parametrize("zone", ["Berlin", "", "Europe", "../etc/passwd", "a\0b"])
def test_an_unknown_zone_is_named(zone):
    with pytest.raises(ValidationError, match="no IANA time zone"):
        Schedule(min_replicas=1, start="08:00", end="09:00", time_zone=zone)
