"""Histories in which the planner once broke an invariant."""

from tests.simulation.clock import NEVER
from tests.simulation.history import History

REGRESSIONS = {
    "a revision fits nowhere": History(
        ((None, "set_image", "huge"), (700, "set_image", "a")), replicas=4
    ),
    "a tenant takes each GPU that a rollout frees": History(
        ((None, "add_tenant", 4, NEVER), (0, "set_image", "b")), replicas=4
    ),
    "a node's shutdown ends eight pods": History(
        ((None, "shut_down_node", 0, 0),), replicas=8, sources=("agent",)
    ),
    "the old pod is deleted while a crashing revision is stalled": History(
        ((None, "set_image", "crashing"), (None, "evict", 0)), replicas=1
    ),
    "a pod is lost while paused": History(((None, "pause", True), (0, "fail_pod", 0))),
    "a pod is lost while the spec is invalid": History(
        ((None, "spoil_spec", True), (0, "fail_pod", 0))
    ),
    "the last pod's wait runs out behind a load balancer": History(
        (
            (None, "cordon", 0),
            (5, "scale", 6),
            (20, "scale", 2),
            (None, "evict", 5),
            (2, "scale", 3),
        ),
        replicas=3,
        shape=(3, 4, 1),
        rollout=(1, 0),
        scheduling_timeout=600,
        deregistration_seconds=10,
        clients=0,
        on_leak="Taint",
        memory_lingers=NEVER,
        gpus_per_node=2,
        roughness=0.03,
        seed=5157,
    ),
    "a pod is made with no answer, and the watch is late": History(
        ((5, "set_image", "a"), (2, "set_image", "a"), (None, "set_image", "c")),
        replicas=3,
        rollout=(0, 1),
        scheduling_timeout=600,
        on_leak="Taint",
        memory_lingers=NEVER,
        start_seconds=240,
        roughness=0.15,
        seed=560,
    ),
    "a bad revision's engine is half placed while a repair waits": History(
        events=(
            (None, "set_image", "b"),
            (20, "scale", 3),
            (3, "set_image", "a"),
            (2, "silence_ray", 5, 3),
            (5, "scale", 2),
            (0, "set_image", "crashing"),
            (0, "scale", 8),
            (None, "fail_pods_of_node", 4),
            (20, "scale", 4),
        ),
        replicas=1,
        shape=(2, 3, 1),
        deregistration_seconds=10,
        clients=0,
        memory_lingers=4,
        sources=("agent", "exporter"),
        gpus_per_node=2,
        start_seconds=240,
        roughness=0.15,
        seed=84,
    ),
    "an engine serves only until its router lists it": History(
        events=(
            (5, "scale", 2),
            (3, "fail_pods_of_node", 1),
            (20, "set_image", "b"),
            (20, "crash_engine", 4),
            (2, "crash_engine", 5),
            (3, "set_image", "huge"),
            (3, "fail_pods_of_node", 0),
            (3, "scale", 4),
            (2, "crash_engine", 2),
        ),
        replicas=5,
        shape=(2, 3, 1),
        rollout=(0, None),
        scheduling_timeout=45,
        memory_lingers=NEVER,
        routed=True,
        sources=(None, "agent"),
        gpus_per_node=2,
        reuses_addresses=True,
        seed=1244,
    ),
    "a rollout meets a quota": History(((None, "set_quota", 0), (0, "set_image", "b"))),
    "a quota goes on refusing pods": History(((None, "set_quota", 0), (0, "scale", 4))),
    "a pool is cordoned during a stalled rollout": History(
        ((None, "cordon_all"), (20, "set_image", "huge")), replicas=3
    ),
    "an elastic engine fills the cluster, and one more rank is asked for": History(
        ((None, "scale", 5),), replicas=4, shape=(2, 4, 1), gpus_per_node=2
    ),
    "a revision that crashes is started from zero": History(
        ((None, "scale", 0), (None, "set_image", "crashing"), (0, "scale", 4))
    ),
    "a revision that fits nowhere is started from zero": History(
        ((None, "scale", 0), (None, "set_image", "huge"), (0, "scale", 4)), rollout=(1, 1)
    ),
}
