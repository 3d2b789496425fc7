"""Properties of the autoscaler's rule, over whole histories."""

from datetime import timedelta

from hypothesis import given, settings
from hypothesis import strategies as st

from llmscaler.api.spec import Autoscaling
from llmscaler.api.status import AutoscalingStatus
from llmscaler.plan.autoscaling.signals import Signal
from llmscaler.plan.autoscaling.stabilization import MAX_NOTE_INTERVAL, choose
from tests.builders import NOW

sizes = st.integers(0, 12)
signal_lists = st.lists(
    st.builds(Signal, sizes, st.just("why"), st.sampled_from([None, None, "missing"])),
    min_size=1,
    max_size=3,
)
histories = st.lists(st.tuples(st.integers(0, 20), signal_lists), max_size=40)
steadily = settings(deadline=None, derandomize=True, max_examples=200)


@st.composite
def policies(draw):
    least = draw(st.integers(0, 3))
    return Autoscaling(
        min_replicas=least,
        max_replicas=draw(st.integers(max(least, 1), 10)),
        stabilization_seconds=draw(st.sampled_from([0, 10, 60])),
        idle_seconds=30,
    )


def replay(policy, size, history):
    """Yields (time, size before, signals, size after). The memory goes through JSON each time."""
    memory, now = AutoscalingStatus(), NOW
    for seconds, signals in history:
        now += timedelta(seconds=seconds)
        choice = choose(policy, size, signals, memory, None, now)
        yield now, size, signals, choice.replicas
        size, memory = (
            choice.replicas,
            AutoscalingStatus.model_validate_json(choice.memory.to_json()),
        )


def need(signals):
    return max(signal.ranks for signal in signals)


@steadily
@given(policies(), sizes, histories)
def test_growth_is_at_once_to_the_largest_answer_and_no_further(policy, size, history):
    for _, before, signals, after in replay(policy, size, history):
        wanted = min(max(need(signals), policy.min_replicas), policy.max_replicas)
        assert wanted <= after <= min(max(wanted, before), policy.max_replicas)


@steadily
@given(policies(), sizes, histories)
def test_missing_data_never_shrinks_and_load_alone_never_reaches_zero(policy, size, history):
    for _, before, signals, after in replay(policy, size, history):
        if any(signal.missing for signal in signals):
            assert after >= min(before, policy.max_replicas)
        assert after > 0 or before == 0


@steadily
@given(policies(), sizes, histories)
def test_no_shrink_goes_below_any_need_within_the_window(policy, size, history):
    window, seen = timedelta(seconds=policy.stabilization_seconds), []
    for now, before, signals, after in replay(policy, size, history):
        seen.append((now, need(signals)))
        if after < before <= policy.max_replicas:
            assert now - seen[0][0] >= window
            assert all(after >= ranks for then, ranks in seen if now - then < window)


@steadily
@given(policies(), sizes, histories, sizes)
def test_a_steady_need_is_reached_one_window_later(policy, size, history, ranks):
    seconds = policy.stabilization_seconds + MAX_NOTE_INTERVAL.seconds + 2
    *_, (_, _, _, last) = replay(
        policy, size, history + [(1, [Signal(ranks or 1, "why")])] * seconds
    )
    assert last == min(max(ranks, 1, policy.min_replicas), policy.max_replicas)


def test_a_flickering_need_rarely_changes_the_status():
    policy, memory, writes = Autoscaling(max_replicas=8), AutoscalingStatus(), 0
    for tick in range(200):
        now = NOW + timedelta(seconds=tick / 2)
        choice = choose(policy, 4, [Signal(2 + tick % 2, "why")], memory, None, now)
        memory, writes = choice.memory, writes + (choice.memory != memory)
    assert writes <= 2 * 100 / MAX_NOTE_INTERVAL.seconds
