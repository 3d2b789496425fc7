"""What is on a node's GPUs."""

import re

from pydantic import Field

from llmscaler.api.base import Model

REPORT_PATH = "/gpus"
HEALTH_PATH = "/health"
READY_PATH = "/ready"
# The extended resources whose devices the node agent can read.
RESOURCE_PREFIX = "nvidia.com/"
# A hold is lengthened by a source's staleness, up to this much.
MAX_AGE_SECONDS = 45
# An idle device does not read zero. This is far below any model, and above a display server.
IDLE_MIB = 256


def split_share(name: str) -> tuple[str, str | None]:
    """A time-sliced GPU is handed out as "<name>::<n>", or on GKE as "<name>/vgpu<n>"."""
    found = re.fullmatch(r"(.*)(?:::|/vgpu)(\d+)", name)
    return (found[1], found[2]) if found else (name, None)


class DraDevice(Model):
    driver: str
    """Its DRA driver."""
    pool: str
    """Its pool."""
    device: str
    """Its name there."""


class GpuProcess(Model):
    pid: int
    name: str | None = None
    pod_uid: str | None = None
    used_mib: int | None = None


class Device(Model):
    # The same in every source: a GPU's UUID, or "<UUID>/<instance>" for a MIG instance.
    id: str
    # What device plugins and DRA drivers may call it.
    aliases: list[str] = Field(default_factory=list)
    # Without the driver's own reservation. None means unknown, never free.
    used_mib: int | None = None
    processes: list[GpuProcess] = Field(default_factory=list)
    # Set by a source that sees only the total of a device that several pods share.
    shared: bool = False
    # Its memory is the host's, so `used_mib` is only what its processes report.
    is_unmetered: bool = False
    claimed_as: DraDevice | None = None
    error: str | None = None


class Allocation(Model):
    namespace: str
    pod: str
    # Exporters do not tell, and a claim has none.
    resource: str | None = None
    devices: list[str]


class GpuReport(Model):
    devices: list[Device] = Field(default_factory=list)
    allocations: list[Allocation] = Field(default_factory=list)
    # How old its values may be. An exporter serves them from a cache, with no timestamp.
    max_age_seconds: int = 0
    lists_processes: bool = True
    idle_mib: int = IDLE_MIB
    error: str | None = None
    # The error is the node agent's own, and has lasted.
    is_blind: bool = False

    def device(self, name: str) -> Device | None:
        whole, _ = split_share(name)
        return next((each for each in self.devices if whole in (each.id, *each.aliases)), None)

    def canonical(self, name: str) -> str:
        if (device := self.device(name)) is None:
            return name
        return "::".join(filter(None, (device.id, split_share(name)[1])))

    def pods_with(self, name: str) -> set[str]:
        wanted = self.canonical(name)
        return {e.pod for e in self.allocations if wanted in map(self.canonical, e.devices)}

    def is_idle(self, device: Device) -> bool:
        is_low = device.used_mib is not None and device.used_mib <= self.idle_mib
        return is_low and not (device.is_unmetered and device.processes)


class AgentHealth(Model):
    """What a node agent tells anyone."""

    readable_gpus: int
    problem: str | None = None
    kubelet_answers: bool = True
