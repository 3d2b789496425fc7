"""Nodes, what is on their GPUs, and what an agent or an exporter tells of that."""

from dataclasses import dataclass, field

from llmscaler.api.gpus import Allocation, Device, GpuProcess, GpuReport
from tests.simulation.clock import NEVER

NAMESPACE = "ns"
EXPORTER_AGE = 30


@dataclass(eq=False)
class Memory:
    """What one rank has put on a GPU."""

    pod: object
    pid: int
    # None while the rank lives.
    freed_at: float | None = None
    # Ray goes on showing the rank's actor until then.
    actor_lingers: bool = False


@dataclass(eq=False)
class Gpu:
    id: str
    # The pod that the kubelet has given it to.
    pod: object = None
    memory: list[Memory] = field(default_factory=list)

    @property
    def has_rank(self):
        return any(each.freed_at is None for each in self.memory)

    @property
    def leftovers(self):
        return [each for each in self.memory if each.freed_at is not None]


@dataclass(eq=False)
class Tenant:
    """Someone else, whose pods are ahead of ours in the scheduler's queue."""

    # How many more GPUs it takes as they come free.
    wants: int
    leaves_at: float
    name: str = "tenant"


class Machine:
    min_interval_seconds = 0.25

    def __init__(self, name, gpus, source, clock):
        self.name = name
        self.gpus = [Gpu(f"{name}-gpu{index}") for index in range(gpus)]
        # "agent", "exporter" or None.
        self.source = source
        self.blind_until = -NEVER
        self.lost_at = None
        # Set while it shuts down.
        self.off_at = NEVER
        self._clock = clock
        self._page, self._page_at = None, -NEVER

    @property
    def free(self):
        return [gpu for gpu in self.gpus if gpu.pod is None]

    def step(self, now):
        for gpu in self.gpus:
            if gpu.memory:
                gpu.memory = [m for m in gpu.memory if m.freed_at is None or m.freed_at > now]
        if self.source == "exporter" and now - self._page_at >= EXPORTER_AGE:
            self._page, self._page_at = self._report(), now

    async def read(self):
        if self.lost_at is not None or self._clock.seconds < self.blind_until:
            return GpuReport(error="it did not answer", **self._manner())
        return self._page or self._report()

    def _manner(self):
        exports = self.source == "exporter"
        return {"max_age_seconds": EXPORTER_AGE * exports, "lists_processes": not exports}

    def _report(self):
        devices = [
            Device(
                id=gpu.id,
                used_mib=3 + 40_000 * len(gpu.memory),
                processes=[GpuProcess(pid=m.pid, pod_uid=m.pod.uid) for m in gpu.memory]
                * (self.source == "agent"),
            )
            for gpu in self.gpus
        ]
        allocations = [
            Allocation(namespace=NAMESPACE, pod=gpu.pod.name, devices=[gpu.id])
            for gpu in self.gpus
            if gpu.pod
        ]
        return GpuReport(devices=devices, allocations=allocations, **self._manner())
