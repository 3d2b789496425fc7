"""How long a terminating pod keeps serving, and when its drain ends."""

import math
from datetime import datetime, timedelta
from typing import TypeVar

from llmscaler.api.sidecar import LINGER_SHARE, Intent
from llmscaler.api.spec import Drain

# A reply of a thousand tokens ends by itself in this time. A move costs a stream its prefill again,
# and any other request all its work.
MOVE_AFTER_SECONDS = 30

# The planner's dates, or the seconds of the sidecar's monotonic clock.
Time = TypeVar("Time", datetime, float)


def may_linger(intent: Intent, *, serving: bool, dead: bool) -> bool:
    """Whether the last pod may take new requests until its replacement does.

    A hung engine may: its sidecar queues them for the replacement.
    """
    return serving and not dead and not intent.draining


def linger_deadline(
    drain: Drain, since: Time, deleted_at: Time | None = None, grace_seconds: float = math.inf
) -> Time:
    """When a pod stops waiting for others, so that it has time to finish its requests.

    `grace_seconds` is the part of its grace period that a drain may use.
    """
    usual = _after(since, drain.timeout_seconds * LINGER_SHARE)
    left = min(grace_seconds, drain.notice_seconds or math.inf)
    if deleted_at is None or left == math.inf:
        return usual
    to_finish = min(drain.timeout_seconds * (1 - LINGER_SHARE), left / 2)
    return min(usual, _after(deleted_at, left - to_finish))


def drain_deadline(drain: Drain, since: Time, cutoff: Time | None) -> Time:
    """`since` is when the sidecar was told to drain or its hook was run, whichever came first.

    `cutoff` is the intent's `deadline`.
    """
    usual = _after(since, drain.total_seconds)
    return usual if cutoff is None else min(usual, cutoff)


def move_after(drain: Drain) -> float:
    asked = MOVE_AFTER_SECONDS if drain.move_after_seconds is None else drain.move_after_seconds
    # An older sidecar does not say when its time is running out.
    return min(asked, drain.total_seconds / 2)


def move_deadline(drain: Drain, since: float, cutoff: float, *, is_evicted: bool) -> float:
    """When its replies must move, whatever `moveAfterSeconds` says: half of its time is left."""
    notice = drain.notice_seconds if is_evicted and drain.notice_seconds else math.inf
    return since + min(drain_deadline(drain, since, cutoff) - since, notice) / 2


def _after(time: Time, seconds: float) -> Time:
    if isinstance(time, datetime):
        return time + timedelta(seconds=seconds)
    return time + seconds
