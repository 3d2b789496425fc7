from datetime import UTC, datetime, timedelta

import pytest

from llmscaler.api.sidecar import Intent, Placement, Resize, SidecarState
from llmscaler.api.spec import Drain
from llmscaler.protocol.drain import drain_deadline, linger_deadline
from llmscaler.protocol.resize import (
    ResizePhase,
    is_hung,
    may_hold_rank,
    may_remove_follower,
    resize_phase,
)


def leader(asked=None, phase=None, target=3, lingering=(), still_serves=False, **more):
    """Two ranks, and a third pod that has joined."""
    placement = Placement(
        rank_ips=["a", "b"], node_ips=["a", "b", "c"], gpus=3, lingering_ips=list(lingering)
    )
    resize = phase and Resize(target=target, phase=phase, still_serves=still_serves)
    fields = {"serving": True, "placement": placement, "resize": resize}
    return SidecarState(intent=Intent(ranks=asked), **fields | more)


@pytest.mark.parametrize(
    ("state", "phase"),
    [
        (leader(), ResizePhase.NONE),
        (leader(2), ResizePhase.NONE),
        (leader(3), ResizePhase.DUE),
        (leader(4), ResizePhase.NONE),
        (leader(3, lingering="c"), ResizePhase.NONE),
        (leader(1, lingering="c"), ResizePhase.DUE),
        (leader(3, serving=False), ResizePhase.NONE),
        (leader(3, lost_worker="rank 1"), ResizePhase.NONE),
        (leader(3, "Emptying"), ResizePhase.EMPTYING),
        (leader(3, "Calling"), ResizePhase.CALLING),
        (leader(3, "Verifying"), ResizePhase.VERIFYING),
        (leader(3, "Refused"), ResizePhase.REFUSED),
        (leader(3, "Failed", still_serves=True), ResizePhase.FAILED_SERVING),
        (leader(3, "Failed"), ResizePhase.HUNG),
    ],
)
def test_the_phase_of_a_resize(state, phase):
    assert resize_phase(state, state.intent.ranks) is phase
    assert is_hung(state) == (phase is ResizePhase.HUNG or bool(state.lost_worker))


@pytest.mark.parametrize(
    ("state", "may_hold", "may_remove"),
    [
        (leader(2), False, True),
        (leader(3), True, False),
        (leader(1), False, False),
        (leader(2, "Calling"), True, False),
        (leader(3, "Refused"), False, True),
        (leader(3, "Refused", target=1), True, False),
        (leader(2, "Failed"), False, False),
        (leader(placement=None), True, False),
    ],
)
def test_a_follower_with_no_rank_yet(state, may_hold, may_remove):
    assert (may_hold_rank(state, "c"), may_remove_follower(state, "c")) == (may_hold, may_remove)
    assert (may_hold_rank(state, "b"), may_remove_follower(state, "b")) == (True, False)


def test_a_short_grace_period_keeps_time_to_finish_requests():
    drain = Drain(timeout_seconds=100)
    assert linger_deadline(drain, 0.0) == linger_deadline(drain, 0.0, 0.0) == 75
    assert linger_deadline(drain, 0.0, 10.0, grace_seconds=30) == 25
    assert linger_deadline(Drain(timeout_seconds=100, notice_seconds=60), 0.0, 0.0) == 35


def test_a_drain_ends_by_its_timeout_or_its_cutoff():
    drain, now = Drain(timeout_seconds=100), datetime.now(UTC)
    assert drain_deadline(drain, now, None) == now + timedelta(seconds=drain.total_seconds)
    assert drain_deadline(drain, 0.0, 20.0) == 20
