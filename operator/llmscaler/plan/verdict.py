"""Judges what became of a stopped pod's GPUs. Missing or stale data is never `Released`."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from llmscaler.api.gpus import Device, GpuProcess, GpuReport
from llmscaler.api.status import Outcome, Verdict
from llmscaler.plan.world import Pod

# An idle GPU does not read zero. This is far below any model, and above a display server.
IDLE_MIB = 256


@dataclass(frozen=True)
class Finding:
    outcome: Outcome
    message: str
    # Waiting cannot change it.
    final: bool = False


def judge(pod: Pod, now: datetime) -> Verdict | None:
    """None means: read the GPUs again."""
    assert pod.node
    finding = _examine(pod)
    if finding is None:
        return None
    return Verdict(
        pod=pod.name,
        node=pod.node.name,
        devices=pod.progress.devices or [],
        outcome=finding.outcome,
        message=finding.message,
        time=now,
    )


def _examine(pod: Pod) -> Finding | None:
    node, stopped_at = pod.node, pod.progress.stopped_at
    assert node
    assert stopped_at
    if not node.exists:
        return Finding("NodeGone", "the node no longer exists")
    if not node.has_evidence:
        return Finding("Unverified", "nothing on the node reports its GPUs")
    if node.reading is None or node.reading.asked_at < stopped_at:
        return None
    report = node.reading.report
    findings = [_examine_device(pod, device, report) for device in pod.progress.devices or []]
    if not findings:
        cause = report.error or "the kubelet did not list them"
        findings = [Finding("Unverified", f"its GPUs are unknown: {cause}", not report.error)]
    timeout = timedelta(seconds=pod.revision.gpu.release.timeout_seconds)
    if not all(each.final for each in findings) and node.reading.asked_at < stopped_at + timeout:
        return None
    worst: Outcome = next(
        outcome for outcome in _WORST_FIRST if any(each.outcome == outcome for each in findings)
    )
    messages = dict.fromkeys(each.message for each in findings if each.outcome == worst)
    return Finding(worst, "; ".join(messages))


_WORST_FIRST: tuple[Outcome, ...] = ("Leaked", "Unverified", "Released")


def _examine_device(pod: Pod, allocated_id: str, report: GpuReport) -> Finding:
    # A time-sliced GPU is handed out as "<id>::<n>".
    device_id, shared, _ = allocated_id.partition("::")
    device = next((each for each in report.devices if each.id == device_id), None)
    if device is None:
        cause = report.error or "it is missing from the node's report"
        return Finding("Unverified", f"{device_id} cannot be read: {cause}", not report.error)
    if device.used_mib is None:
        return Finding("Unverified", f"{device_id} cannot be read: {device.error}")
    if ours := [each for each in device.processes if each.pod_uid == pod.uid]:
        return _leak(device, ours)
    if shared:
        return Finding("Released", f"{device_id} is shared, and runs no process of this pod", True)
    if device.used_mib <= IDLE_MIB:
        return Finding("Released", f"{device_id} is free ({device.used_mib} MiB in use)", True)
    for allocation in report.allocations:
        if allocated_id in allocation.devices and allocation.pod != pod.name:
            message = f"{device_id} went to another pod before it could be checked"
            return Finding("Unverified", message, True)
    # Memory shared through CUDA IPC outlives the pod's processes, charged to someone else's.
    return _leak(device, device.processes)


def _leak(device: Device, holders: list[GpuProcess]) -> Finding:
    names = ", ".join(
        f"pid {each.pid} ({each.name or 'unknown'}"
        + (f", pod {each.pod_uid})" if each.pod_uid else ")")
        for each in holders
    )
    held_by = names or "no process that is visible"
    return Finding(
        "Leaked", f"{device.id} still has {device.used_mib} MiB in use, held by {held_by}"
    )
