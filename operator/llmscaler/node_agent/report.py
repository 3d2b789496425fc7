"""Joins what the kubelet says to what NVML says, under one name for each device."""

import re

from llmscaler.api import dra
from llmscaler.api.gpus import RESOURCE_PREFIX, Allocation, Device, GpuReport
from llmscaler.node_agent.pod_resources import PodResources


def joined(pods: PodResources, devices: list[Device], idle_mib: int) -> GpuReport:
    seen = GpuReport(devices=devices)
    allocations = [
        each.model_copy(update={"devices": [*map(seen.canonical, each.devices)]})
        if (each.resource or "").startswith(RESOURCE_PREFIX)
        else each
        for each in pods.allocations
    ]
    # Several containers may name one claim.
    claims = {
        (claim.namespace, claim.pod, device.id): claim.device
        for claim in pods.claims
        if dra.is_gpu_driver(claim.device.driver)
        and (device := seen.device(_without_profile(claim.device.device)))
    }
    allocations += [Allocation(namespace=n, pod=pod, devices=[gpu]) for n, pod, gpu in claims]
    claimed = {gpu: name for (_, _, gpu), name in claims.items()}
    devices = [each.model_copy(update={"claimed_as": claimed.get(each.id)}) for each in devices]
    return GpuReport(devices=devices, allocations=allocations, idle_mib=idle_mib)


def _without_profile(name: str) -> str:
    """NVIDIA's driver names a MIG device gpu-<minor>-mig-<profile>-<profile's id>-<start>."""
    return re.sub(r"-mig-.*(-\d+-\d+)$", r"-mig\1", name)
