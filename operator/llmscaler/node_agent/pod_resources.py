"""Asks the kubelet which devices each pod has."""

from dataclasses import dataclass
from typing import Any

import grpc

from llmscaler.api.gpus import Allocation, DraDevice

DEADLINE_SECONDS = 5

# Compiled on import, from a path relative to sys.path.
messages: Any
services: Any
messages, services = grpc.protos_and_services("llmscaler/node_agent/pod_resources.proto")


class KubeletError(Exception):
    """The pod-resources API could not be read."""


@dataclass(frozen=True)
class Claim:
    namespace: str
    pod: str
    device: DraDevice


@dataclass(frozen=True)
class PodResources:
    # The extended resources of the node's device plugins.
    offered: set[str]
    allocations: list[Allocation]
    claims: list[Claim]


def read(socket_path: str) -> PodResources:
    """Blocks. A new channel each time, as a restarted kubelet makes a new socket."""
    try:
        with grpc.insecure_channel(f"unix:{socket_path}") as channel:
            kubelet, empty = services.PodResourcesListerStub(channel), messages.Empty()
            pods = kubelet.List(empty, timeout=DEADLINE_SECONDS).pods
            offered = kubelet.GetAllocatableResources(empty, timeout=DEADLINE_SECONDS).devices
    except grpc.RpcError as error:
        raise KubeletError(f"the kubelet's pod-resources API failed: {error.details()}") from error
    containers = [(pod, container) for pod in pods for container in pod.containers]
    allocations = [
        Allocation(
            namespace=pod.namespace,
            pod=pod.name,
            resource=devices.resource_name,
            devices=list(devices.device_ids),
        )
        for pod, container in containers
        for devices in container.devices
    ]
    claims = [
        Claim(
            pod.namespace,
            pod.name,
            DraDevice(driver=each.driver_name, pool=each.pool_name, device=each.device_name),
        )
        for pod, container in containers
        for claim in container.claims
        for each in claim.devices
    ]
    return PodResources({each.resource_name for each in offered}, allocations, claims)
