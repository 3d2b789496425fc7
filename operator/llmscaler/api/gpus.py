"""What is on a node's GPUs."""

from pydantic import Field

from llmscaler.api.base import Model

REPORT_PATH = "/gpus"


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
    error: str | None = None


class Allocation(Model):
    namespace: str
    pod: str
    resource: str
    devices: list[str]


class GpuReport(Model):
    devices: list[Device] = Field(default_factory=list)
    allocations: list[Allocation] = Field(default_factory=list)
    error: str | None = None
