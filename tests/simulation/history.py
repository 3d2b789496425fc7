"""What happens in one history. Its repr is all that is needed to run it again."""

from dataclasses import dataclass

from llmscaler.api import names
from tests.simulation.clock import NEVER
from tests.simulation.cluster import ROUTER
from tests.simulation.kubelet import BAD_IMAGES
from tests.simulation.wires import MISHAPS, WATCHED

# The least and most ranks of an engine, and the ranks of a pod. A plain number is its nodes.
SHAPES = (None, None, (2, 4, 1), (2, 3, 1), (3, 4, 1), (2, 4, 2), (2, 5, 2), (2, 4, 4), 2, 3)
ROLLOUTS = ((1, None), (0, None), (0, 1), (1, 0), (1, 1), (2, None))
# In seconds after the event before. None waits for a lull.
GAPS = (*(None, None, 0, 1, 2, 3, 5, 8, 20) * 3, 700)
SPANS = (3, 10, 45)
WHICH = range(6)
LABELS = (
    *(names.DEPLOYMENT_LABEL, names.DEPLOYMENT_LABEL, names.PART_OF_LABEL),
    *(names.ENGINE_LABEL, names.ROLE_LABEL, names.SERVICE_LABEL),
)

# Each is a method of `events.Events`: how often it is chosen, and the choices for its arguments.
EVENTS = {
    "scale": (5, (0, 1, 2, 2, 3, 3, 4, 4, 5, 6, 8)),
    "set_image": (6, ("a", "a", "b", "b", "c", *BAD_IMAGES)),
    "reshape": (1, SHAPES),
    "set_rollout": (1, ROLLOUTS),
    "set_drain_timeout": (1, (20, 60, 200)),
    "pause": (1, (True, False)),
    "spoil_spec": (1, (True, True, False)),
    "autoscale": (1, (None, 0, 1)),
    "route": (1, (True, False)),
    "delete": (1,),
    "recreate": (1,),
    "orphan": (1,),
    "remove_label": (1, WHICH, LABELS),
    "rewind_progress": (1, WHICH),
    "load": (2, (0, 1, 4, 9), (5, 30, 100)),
    "crash_engine": (2, WHICH),
    "crash_sidecar": (2, WHICH),
    "freeze_engine": (1, WHICH, (15, 40, NEVER)),
    "kill_worker": (1, WHICH),
    "bar_size": (1, (2, 3, 4)),
    "spoil_resize": (2, ("refused", "failed", "wedged")),
    "silence_ray": (1, WHICH, SPANS),
    "linger_memory": (2, (0, 4, 40, NEVER)),
    "blind": (1, WHICH, SPANS),
    "evict": (3, WHICH),
    "fail_pod": (1, WHICH),
    "delete_in_haste": (1, WHICH, (1, 10, 30)),
    "fail_pods_of_node": (1, WHICH),
    "cordon": (1, WHICH),
    "cordon_all": (1,),
    "shut_down_node": (1, WHICH, (0, 5, 25)),
    "set_quota": (2, (0, 0, 2, -1, NEVER)),
    "add_tenant": (2, (0, 1, 4), (45, NEVER)),
    "lose_node": (1, WHICH, (True, False)),
    "cut_off": (1, WHICH, (*SPANS, 100)),
    "upset_router": (1, (0, *SPANS)),
    "stall_watches": (2, WATCHED, SPANS),
    "drop_watches": (2, WATCHED, SPANS),
    "spoil_writes": (2, MISHAPS, range(12), (1, 1, 4, 30), (1, 2, 3)),
    "stop_operator": (1, (0, *SPANS)),
}
_WEIGHTED = [name for name, (weight, *_) in EVENTS.items() for _ in range(weight)]


@dataclass(frozen=True)
class History:
    # Each is (gap, name, *arguments).
    events: tuple = ()
    replicas: int = 2
    shape: tuple | int | None = None
    rollout: tuple = (1, None)
    scheduling_timeout: int = 10
    # Also how long a load balancer goes on using a pod that has left the Service.
    deregistration_seconds: int = 0
    clients: int = 4
    on_leak: str = "Report"
    memory_lingers: float = 0
    router: str = "sglang"
    routed: bool = False
    # One for each node.
    sources: tuple = ("agent", "agent")
    gpus_per_node: int = 8
    # The longest that an engine takes to load.
    start_seconds: int = 20
    reuses_addresses: bool = False
    roughness: float = 0
    # For what is too fine to name: how long things take, and where pods and ranks are put.
    seed: int = 0


def any_history(random):
    choose = random.choice

    # A few kinds at a time, so that they meet each other.
    kinds = ["scale", choose(("scale", "set_image")), *(choose(_WEIGHTED) for _ in range(4))]

    def event(gaps=GAPS):
        name = choose(kinds)
        return choose(gaps), name, *map(choose, EVENTS[name][1:])

    return History(
        events=(event((None, None, 5)), *(event() for _ in range(random.randint(0, 9)))),
        replicas=random.randint(1, 6),
        shape=choose(SHAPES),
        rollout=choose(ROLLOUTS),
        scheduling_timeout=choose((10, 10, 45, 600)),
        deregistration_seconds=choose((0, 0, 0, 10)),
        clients=choose((4, 0, 9)),
        on_leak=choose(("Report", "Taint")),
        memory_lingers=choose((0, 4, 40, NEVER)),
        router=choose(("sglang", "ascend")),
        routed=choose((False, False, True)),
        sources=tuple(choose(("agent", "agent", "agent", "exporter", None)) for _ in range(2)),
        gpus_per_node=choose((8, 8, 4, 2)),
        start_seconds=choose((20, 20, 20, 20, 240)),
        reuses_addresses=choose((False, True)),
        roughness=choose((0, 0.03, 0.15)),
        seed=random.randint(0, 9999),
    )


def elastic(shape):
    fields = ("minRanksPerEngine", "maxRanksPerEngine", "ranksPerPod")
    return dict(zip(fields, shape, strict=True)) if isinstance(shape, tuple) else None


def fixed(shape):
    return dict.fromkeys(("nodes", "dataParallel"), shape if isinstance(shape, int) else None)


def rollout(limits):
    return dict(zip(("maxSurge", "maxUnavailable"), limits, strict=True))


def routers(kind):
    return [{"type": kind, "service": ROUTER, "role": "decode"}]
