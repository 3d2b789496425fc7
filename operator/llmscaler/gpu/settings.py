"""How to find and read each vendor's exporter."""

from typing import Any

from pydantic import ConfigDict, Field, field_validator

from llmscaler.api.base import Json, Model
from llmscaler.api.gpus import IDLE_MIB

MIB = 2**20

PRESETS: dict[str, Json] = {
    "dcgm": {
        "resourcePrefix": "nvidia.com/",
        # Under gpu-operator; from the exporter's own chart, and on GKE.
        "selectors": [
            "app=nvidia-dcgm-exporter",
            "app.kubernetes.io/name in (dcgm-exporter,gke-managed-dcgm-exporter)",
        ],
        "port": 9400,
        "metrics": ["DCGM_FI_DEV_FB_USED"],
        "idLabels": ["UUID", "uuid"],
        "aliasLabels": ["gpu", "device"],
        "partitionLabel": "GPU_I_ID",
        "sharerLabel": "vgpu",
    },
    "amd": {
        "resourcePrefix": "amd.com/",
        "port": 5000,
        "metrics": ["gpu_used_vram", "amd_gpu_used_vram"],
        "idLabels": ["gpu_id"],
        "partitionLabel": "gpu_partition_id",
        "idleMib": 1024,
    },
    "ascend": {
        "resourcePrefix": "huawei.com/",
        "port": 8082,
        "metrics": ["npu_chip_info_hbm_used_memory"],
        "idLabels": ["id"],
        "idleMib": 4096,
    },
    "gaudi": {
        "resourcePrefix": "habana.ai/",
        "port": 41611,
        "metrics": ["habanalabs_memory_used_bytes"],
        "bytesPerUnit": 1,
        "idleMib": 1024,
    },
}


class Exporter(Model):
    """Where a field is a list of names, the first that is present is used."""

    model_config = ConfigDict(extra="forbid")

    resource_prefix: str
    selectors: list[str] = Field(default_factory=list)
    # Without one, a pod with those labels is believed in any namespace.
    namespace: str | None = None
    port: int
    metrics: list[str] = Field(min_length=1)
    bytes_per_unit: int = MIB
    id_labels: list[str] = Field(min_length=1)
    # Each of these holds another name for the device.
    alias_labels: tuple[str, ...] = ()
    partition_label: str | None = None
    # Marks a series that gives one pod's part of a shared device, beside the device's total.
    sharer_label: str | None = None
    # Prometheus renames the workload's labels, and uses `pod` for the exporter's own.
    pod_labels: tuple[str, ...] = ("exported_pod", "pod_name", "pod")
    namespace_labels: tuple[str, ...] = ("exported_namespace", "pod_namespace", "namespace")
    node_labels: tuple[str, ...] = ("hostname", "Hostname", "node")
    refresh_seconds: int = Field(30, ge=0)
    idle_mib: int = Field(IDLE_MIB, ge=0)


class EvidenceSettings(Model):
    model_config = ConfigDict(extra="forbid")

    exporters: dict[str, Exporter] = Field({"dcgm": {}}, validate_default=True)
    through_prometheus: bool = True

    @field_validator("exporters", mode="before")
    @classmethod
    def _start_from_presets(cls, exporters: Any) -> Any:
        if not isinstance(exporters, dict):
            return exporters
        return {
            name: PRESETS.get(name, {}) | own if isinstance(own, dict) else own
            for name, own in exporters.items()
            if own is not None
        }
