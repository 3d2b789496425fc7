"""An autoscaled deployment at rest is not planned for. Nothing that matters may go unseen."""

from hypothesis import given, settings
from hypothesis import strategies as st

from llmscaler.api.sidecar import Intent, Load, SidecarState
from llmscaler.plan.demand import Gauge, signals
from tests.builders import ago, pod, spec, world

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
def test_the_gauge_moves_exactly_when_a_target_asks_for_something_else(old, new, of_b, kv_target):
    policy = {"maxReplicas": 8, "targetConcurrency": 10, "targetKvCachePercent": kv_target}
    of = spec(replicas=2, autoscaling=policy)

    def seen(a, b, activator):
        pods = [reporting("a", a), reporting("b", b, **of_b)]
        return world(of, pods, activators=(reporting("act", activator),))

    def asked(three):
        return [(each.ranks, bool(each.missing)) for each in signals(seen(*three), of.autoscaling)]

    def reading(three):
        return gauge(dict(zip(("uid-a", "uid-b", "uid-act"), three, strict=True)))

    gauge = Gauge(seen(*old), of.autoscaling)
    assert (reading(old) == reading(new)) == (asked(old) == asked(new))
