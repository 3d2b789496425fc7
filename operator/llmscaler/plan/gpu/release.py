"""Judges what became of a stopped pod's GPUs. Missing or stale data is never `Released`."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from llmscaler.api import names
from llmscaler.api.gpus import MAX_AGE_SECONDS, Device, GpuProcess, GpuReport, split_share
from llmscaler.api.status import Leak, Outcome, Verdict
from llmscaler.state.world import Node, Pod

_WORST_FIRST: tuple[Outcome, ...] = ("Leaked", "NodeGone", "Unverified", "Released")


@dataclass(frozen=True)
class Finding:
    outcome: Outcome
    message: str
    # Waiting cannot change it.
    final: bool = False
    leak: Leak | None = None


@dataclass(frozen=True)
class Share:
    """A device, or a time slice of one, by the name under which a pod was given it."""

    device: str
    resource: str
    pod_uid: str


def judge(pod: Pod, now: datetime) -> Verdict | None:
    """None means: read the GPUs again."""
    assert pod.node
    findings = _findings(pod, pod.node)
    if not findings:
        return None
    worst = min((each.outcome for each in findings), key=_WORST_FIRST.index)
    return Verdict(
        pod=pod.name,
        node=pod.node.name,
        devices=pod.progress.devices or [],
        outcome=worst,
        message="; ".join(each.message for each in findings if each.outcome == worst),
        time=now,
        leaks=[each.leak for each in findings if each.leak] or None,
    )


def is_freed(leak: Leak, node: Node, since: datetime) -> bool:
    """Whether a reading from after `since` shows the leak gone."""
    share = Share(leak.device, leak.resource, leak.pod_uid)
    return is_fresh(node, since) and _examine(share, node).outcome == "Released"


def is_covered(leak: Leak, leaker: str, node: Node) -> bool:
    """Whether another pod has the device now, and none of the leak's holders is seen on it."""
    report = node.reading.report if node.reading else GpuReport()
    device = report.device(leak.device)
    if device is None or device.used_mib is None:
        return False
    taken = bool(report.pods_with(leak.device) - {leaker})
    return taken and not any(each.pid in leak.pids for each in device.processes)


def is_fresh(node: Node, since: datetime) -> bool:
    reading = node.reading
    return bool(
        reading and reading.asked_at - timedelta(seconds=reading.report.max_age_seconds) >= since
    )


def release_timeout(pod: Pod) -> timedelta:
    """How long its memory may take to go. An exporter shows that late."""
    reading = pod.node.reading if pod.node else None
    staleness = min(reading.report.max_age_seconds, MAX_AGE_SECONDS) if reading else 0
    return timedelta(seconds=pod.settings.release_seconds + staleness)


def _findings(pod: Pod, node: Node) -> list[Finding]:
    stopped_at, reading = pod.progress.stopped_at, node.reading
    assert stopped_at
    if not node.exists:
        return [Finding("NodeGone", "the node no longer exists")]
    if pod.skips_hold:
        return [Finding("Unverified", f"{names.SKIP_HOLD_ANNOTATION} ended the hold")]
    if not node.has_evidence:
        cause = f": {node.agent_problem}" if node.agent_problem else ""
        return [Finding("Unverified", f"nothing on the node reports its GPUs{cause}")]
    if reading is None or reading.asked_at < stopped_at:
        return []
    report = reading.report
    timed_out = reading.asked_at - stopped_at >= release_timeout(pod)
    if not pod.progress.devices:
        cause = report.error or "no device is listed for it"
        findings = [Finding("Unverified", f"its GPUs are unknown: {cause}", not report.error)]
    elif is_fresh(node, stopped_at):
        resource = pod.revision.gpu.resource
        findings = [
            _unless_handed_on(_examine(Share(each, resource, pod.uid), node), pod, report)
            for each in pod.progress.devices
        ]
    else:
        findings = [Finding("Unverified", "every reading may be from before the engine stopped")]
    return findings if timed_out or all(each.final for each in findings) else []


def _examine(share: Share, node: Node) -> Finding:
    assert node.reading
    report = node.reading.report
    device_id, sliced = split_share(report.canonical(share.device))
    device = report.device(device_id)
    if device is None or device.used_mib is None:
        cause = (device.error if device else report.error) or "it is missing from the report"
        return Finding("Unverified", f"{device_id} cannot be read: {cause}")
    if ours := [each for each in device.processes if each.pod_uid == share.pod_uid]:
        return _leak(share, device, ours, report)
    if report.is_idle(device):
        return Finding("Released", f"{device_id} is free ({device.used_mib} MiB in use)", True)
    if sliced and report.lists_processes:
        if device.processes and all(each.pod_uid for each in device.processes):
            return Finding(
                "Released", f"{device_id} is shared, and runs no process of this pod", True
            )
        return Finding("Unverified", f"{device_id} is shared, and not all its users can be traced")
    if not report.lists_processes and (sliced or device.shared or node.shares_gpus):
        return Finding("Unverified", f"{device_id} is shared, and only its total is reported", True)
    # Memory shared through CUDA IPC outlives the pod's processes, charged to someone else's.
    return _leak(share, device, device.processes, report)


def _unless_handed_on(finding: Finding, pod: Pod, report: GpuReport) -> Finding:
    """Where there was no hold, what is on the device may be a successor's."""
    leak = finding.leak
    own_pids = {p.pid for each in report.devices for p in each.processes if p.pod_uid == pod.uid}
    if leak is None or own_pids.intersection(leak.pids):
        return finding
    owners = report.pods_with(leak.device)
    # An exporter that fails to look an owner up says nothing, so its silence proves nothing.
    unknown_owner = pod.ended and not owners and not report.lists_processes
    if unknown_owner or (owners and pod.name not in owners):
        return Finding(
            "Unverified", f"{leak.device} was handed on before it could be checked", True
        )
    return finding


def holders(processes: list[GpuProcess], report: GpuReport) -> str:
    unseen = (
        "no process that is visible"
        if report.lists_processes
        else "a process that the exporter does not name"
    )
    return ", ".join(map(_describe, processes[:5])) or unseen


def _leak(share: Share, device: Device, users: list[GpuProcess], report: GpuReport) -> Finding:
    assert device.used_mib is not None
    holder = holders(users, report)
    leak = Leak(
        device=share.device,
        resource=share.resource,
        used_mib=device.used_mib,
        holder=holder,
        pids=[each.pid for each in users],
        pod_uid=share.pod_uid,
        claimed_as=device.claimed_as,
    )
    message = f"{device.id} still has {device.used_mib} MiB in use, held by {holder}"
    return Finding("Leaked", message, leak=leak)


def _describe(process: GpuProcess) -> str:
    pod = f", pod {process.pod_uid}" if process.pod_uid else ""
    return f"pid {process.pid} ({process.name or 'unknown'}{pod})"
