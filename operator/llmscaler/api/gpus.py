"""What is on a node's GPUs."""

from pydantic import Field

from llmscaler.api.base import Model

REPORT_PATH = "/gpus"
# A hold is lengthened by a source's staleness, up to this much.
MAX_AGE_SECONDS = 45


class GpuProcess(Model):
    pid: int
    name: str | None = None
    pod_uid: str | None = None
    used_mib: int | None = None


class Device(Model):
    id: str
    # Without the driver's own reservation. None means unknown, never free.
    used_mib: int | None = None
    processes: list[GpuProcess] = Field(default_factory=list)
    # Set by a source that sees only the total of a device that several pods share.
    shared: bool = False
    error: str | None = None


class Allocation(Model):
    namespace: str
    pod: str
    # Exporters do not tell.
    resource: str | None = None
    devices: list[str]


class GpuReport(Model):
    devices: list[Device] = Field(default_factory=list)
    allocations: list[Allocation] = Field(default_factory=list)
    # How old its values may be. An exporter serves them from a cache, with no timestamp.
    max_age_seconds: int = 0
    lists_processes: bool = True
    # An idle device does not read zero. This is far below any model, and above a display server.
    idle_mib: int = 256
    error: str | None = None
