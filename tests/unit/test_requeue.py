"""An autoscaled deployment at rest is not planned for. Nothing that matters may go unseen."""

from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from llmscaler.api.sidecar import Intent, Load, SidecarState
from llmscaler.plan.actions import Scale
from llmscaler.plan.autoscaling.signals import LoadDigest, read
from tests.builders import NOW, Planned, ago, pod, spec, world

loads = st.builds(
    Load,
    in_flight=st.integers(0, 6),
    queued=st.integers(0, 3),
    kv_cache=st.sampled_from([None, 0.1, 0.3, 0.9]),
)
three_loads = st.tuples(loads, loads, loads)
conditions = st.sampled_from([{}, {}, {"serving": False}, {"stalled_since": ago(20)}])


def reporting(name, load, **fields):
    state = {"intent": Intent(hold=True), "serving": True, "load": load, **fields}
    return pod(name, state=SidecarState(**state))


@settings(deadline=None, derandomize=True, max_examples=200)
@given(three_loads, three_loads, conditions, st.sampled_from([None, 80]))
def test_the_digest_moves_exactly_when_a_target_asks_for_something_else(old, new, of_b, kv_target):
    policy = {"maxReplicas": 8, "targetConcurrency": 10, "targetKvCachePercent": kv_target}
    of = spec(replicas=2, autoscaling=policy)

    def seen(a, b, activator):
        pods = [reporting("a", a), reporting("b", b, **of_b)]
        return world(of, pods, activators=(reporting("act", activator),))

    def asked(three):
        return [(each.ranks, bool(each.missing)) for each in read(seen(*three), of.autoscaling)]

    def reading(three):
        return digest(dict(zip(("uid-a", "uid-b", "uid-act"), three, strict=True)))

    digest = LoadDigest(seen(*old), of.autoscaling)
    assert (reading(old) == reading(new)) == (asked(old) == asked(new))


def left_alone(seen, now=NOW):
    """Plans only when a plan asks for it. Returns the seconds of each look, and the new size."""
    looks = []
    while now:
        looks.append((now - NOW).total_seconds())
        planned = Planned(seen, now)
        assert not planned.plan.waiting
        if scale := planned.all(Scale):
            return looks, scale[0].decision.to_replicas
        seen = replace(seen, deployment=replace(seen.deployment, status=planned.status))
        now = planned.plan.due
    return looks, None


def carrying(*requests, **policy):
    policy = {"maxReplicas": 8, "targetConcurrency": 10, **policy}
    of = spec(replicas=len(requests), autoscaling=policy)
    return world(of, [pod(f"p{number}", load=each) for number, each in enumerate(requests)])


def test_a_size_that_fits_is_not_looked_at_again():
    assert left_alone(carrying(8, 8)) == ([0], None)


def test_the_window_ends_on_time_and_is_stamped_until_then():
    looks, size = left_alone(carrying(2, 2, stabilizationSeconds=150))
    assert (looks[-1], size) == (150, 1)
    assert {60, 120} < set(looks)
    assert len(looks) < 10


def test_a_need_that_fell_too_soon_to_be_noted_is_noted_later():
    before = Planned(carrying(5, 5, 5)).status
    seen = carrying(1, 1, 1)
    seen = replace(seen, deployment=replace(seen.deployment, status=before))
    assert Planned(seen).plan.due == ago(-5)
    assert [low.replicas for low in Planned(seen, ago(-5)).status.autoscaling.lows] == [2, 1]


def test_idleness_ends_on_time():
    seen = carrying(0, minReplicas=0, idleSeconds=600)
    intent = Intent(upstreams=[seen.pods[0].ip])
    state = SidecarState(intent=intent, serving=True, load=Load(last_active=ago(100)))
    fields = {"gate": False, "ready": False, "finalizer": False, "progress": {"intent": intent}}
    activator = pod("act", revision=seen.deployment.spec.activator_revision, state=state, **fields)
    assert left_alone(replace(seen, activators=(activator,))) == ([0, 500], 0)


def test_silence_is_watched_closely():
    seen = carrying(8, 8)
    silent = replace(seen.pods[0], state=None)
    assert Planned(replace(seen, pods=(silent, seen.pods[1]))).plan.waiting
