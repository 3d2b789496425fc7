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
    "a leader waits for room, and its follower has yet to": History(
        events=(
            (None, "scale", 4),
            (None, "scale", 8),
            (5, "scale", 0),
            (2, "scale", 4),
            (None, "reshape", (2, 4, 1)),
            (8, "scale", 6),
        ),
        replicas=3,
        shape=(2, 3, 1),
        rollout=(0, 1),
        clients=9,
        memory_lingers=NEVER,
        router="ascend",
        sources=(None, "exporter"),
        gpus_per_node=2,
        roughness=0.15,
        seed=980,
    ),
    "a resize fails after the wait for room has ended": History(
        events=(
            (None, "scale", 2),
            (3, "spoil_resize", "failed"),
            (1, "drop_watches", "llmdeployments", 10),
            (None, "scale", 8),
            (5, "spoil_resize", "wedged"),
            (None, "set_image", "missing"),
            (None, "set_image", "missing"),
            (None, "set_image", "c"),
            (1, "spoil_resize", "failed"),
            (0, "spoil_resize", "failed"),
        ),
        shape=(2, 5, 2),
        rollout=(2, None),
        memory_lingers=4,
        router="ascend",
        roughness=0.03,
        seed=5000,
    ),
    "a node is cordoned while the size cannot be reached": History(
        events=(
            (None, "scale", 2),
            (1, "scale", 1),
            (None, "set_drain_timeout", 200),
            (3, "scale", 2),
            (8, "cordon", 0),
            (2, "scale", 3),
            (20, "bar_size", 3),
        ),
        replicas=6,
        shape=(2, 5, 2),
        rollout=(1, 1),
        scheduling_timeout=600,
        deregistration_seconds=10,
        clients=9,
        memory_lingers=40,
        reuses_addresses=True,
        roughness=0.03,
        seed=37,
    ),
    "a bad revision follows a rollout that a taint cut short": History(
        events=(
            (5, "set_image", "a"),
            (5, "set_image", "b"),
            (None, "set_image", "missing"),
            (None, "fail_pod", 1),
            (0, "set_image", "missing"),
            (1, "fail_pod", 3),
            (1, "spoil_writes", "conflict", 10, 1, 1),
            (None, "set_image", "a"),
            (3, "set_image", "crashing"),
            (1, "spoil_writes", "unanswered", 7, 30, 3),
        ),
        replicas=6,
        shape=(2, 5, 2),
        rollout=(1, 1),
        clients=9,
        on_leak="Taint",
        memory_lingers=NEVER,
        router="ascend",
        gpus_per_node=4,
        roughness=0.15,
        seed=8671,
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
