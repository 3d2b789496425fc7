"""Turns an exporter's series into a report, whichever way they came."""

import math
from collections.abc import Iterable, Mapping, Sequence

from llmscaler.api.gpus import Allocation, Device, GpuReport
from llmscaler.gpu.settings import MIB, Exporter

MAX_READING = 2**60

Labels = Mapping[str, str]


def report(
    exporter: Exporter,
    series: Iterable[tuple[Labels, float]],
    max_age_seconds: int,
    error: str | None = None,
) -> GpuReport:
    used: dict[str, int] = {}
    shared: set[str] = set()
    aliases: dict[str, list[str]] = {}
    allocations = {}
    for labels, value in series:
        if not (device := _device_id(exporter, labels)):
            continue
        aliases[device] = _aliases(exporter, labels)
        if pod := _first(labels, exporter.pod_labels):
            namespace = _first(labels, exporter.namespace_labels)
            allocations[namespace, pod, device] = Allocation(
                namespace=namespace, pod=pod, devices=[device]
            )
        if labels.get(exporter.sharer_label or ""):
            shared.add(device)
        elif 0 <= value < MAX_READING:
            # A device can be listed twice, and then the worse reading counts.
            used[device] = max(
                used.get(device, 0), math.ceil(value * exporter.bytes_per_unit / MIB)
            )
    return GpuReport(
        devices=[
            Device(id=name, aliases=aliases[name], used_mib=mib, shared=name in shared)
            for name, mib in used.items()
        ],
        allocations=list(allocations.values()),
        max_age_seconds=max_age_seconds,
        lists_processes=False,
        idle_mib=exporter.idle_mib,
        error=error,
    )


def _device_id(exporter: Exporter, labels: Labels) -> str:
    """Every MIG instance carries its parent's UUID."""
    device = _first(labels, exporter.id_labels)
    partition = labels.get(exporter.partition_label or "")
    return f"{device}/{partition}" if device and partition else device


def _aliases(exporter: Exporter, labels: Labels) -> list[str]:
    ending = f"/gi{part}" if (part := labels.get(exporter.partition_label or "")) else ""
    return [labels[name] + ending for name in exporter.alias_labels if labels.get(name)]


def _first(labels: Labels, names: Sequence[str]) -> str:
    return next((labels[name] for name in names if labels.get(name)), "")
