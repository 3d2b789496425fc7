"""GPUs that hold no rank, in a pod that stays: are they free, and may the engine grow onto them?

Nothing tells which rank has which device, so they are counted: a pod is clean if no more of its
GPUs are in use than its ranks need.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta

from llmscaler.api.gpus import split_share
from llmscaler.api.progress import Progress
from llmscaler.api.status import Outcome, Verdict
from llmscaler.plan.actions import Event, ReadGpus, Record, record
from llmscaler.plan.gpu import release
from llmscaler.state.group import Group
from llmscaler.state.world import GpuSample, Node, Pod

READ_EVERY = timedelta(seconds=1)
# A growth goes by no reading older than this.
RECENT = timedelta(seconds=5)
# A reading that fails may do so by a timeout, long after it was asked for.
RECENT_FAILURE = timedelta(seconds=30)

# It is stored in verdicts, and compared with them.
_ACTOR_LINGERS = "Ray still shows the actor of a removed rank"


@dataclass(frozen=True)
class GpuCheck:
    pod: Pod
    # None until there is a reading to go by.
    outcome: Outcome | None
    message: str


def blocking_check(engine: Group, now: datetime) -> GpuCheck | None:
    """The runtime would put a new rank on a GPU that a zombie holds, and the growth would fail."""
    checks = [_check(engine, pod, now) for pod in _with_room(engine)]
    in_the_way = [check for check in checks if check.outcome in (None, "Leaked")]
    return max(in_the_way, key=lambda check: check.outcome is not None, default=None)


def readings_due(engine: Group, target: int, now: datetime) -> Iterator[ReadGpus]:
    for pod in _with_room(engine):
        wanted = target > engine.size or is_unconfirmed(pod)
        if wanted and pod.node and pod.node.has_evidence:
            reading = pod.node.reading
            if reading is None or now - reading.asked_at >= READ_EVERY:
                yield ReadGpus(pod.node.name, pod.revision.gpu.resource)


def is_unconfirmed(pod: Pod) -> bool:
    found = pod.progress.vacancy
    return pod.progress.vacated_at is not None and (found is None or found.outcome == "Leaked")


def record_ranks(engine: Group, pod: Pod, now: datetime) -> Record | None:
    """Notes each loss of ranks, and then gives it a verdict."""
    if pod.revision.ranks_per_pod == 1 or not engine.placement or engine.resizing or not pod.node:
        return None
    progress, ranks = pod.progress, len(engine.ranks_on(pod))
    if ranks < (progress.ranks or 0):
        return record(pod, Progress(ranks=ranks, vacated_at=now, vacancy=None))
    if ranks > (progress.ranks or 0):
        settled = None if is_unconfirmed(pod) else progress.vacancy
        return record(pod, Progress(ranks=ranks, vacated_at=None, vacancy=settled))
    if not is_unconfirmed(pod):
        return None
    check = _check(engine, pod, now)
    too_early = check.outcome == "Leaked" and (progress.vacancy or not _is_overdue(pod, now))
    if check.outcome is None or too_early:
        return None
    found = Verdict(
        pod=pod.name,
        node=pod.node.name,
        devices=progress.devices or [],
        outcome=check.outcome,
        message=check.message,
        time=now,
    )
    message = f"{pod.name} on {found.node}: {found.message}"
    event = Event(f"RankGPU{found.outcome}", message, warning=found.outcome != "Released")
    return record(pod, Progress(vacancy=found), event)


def _with_room(engine: Group) -> list[Pod]:
    joined = engine.placement.node_ips if engine.placement and not engine.resizing else []
    return [
        pod
        for pod in engine.pods
        if pod.ip in joined
        and not pod.terminating
        and len(engine.ranks_on(pod)) < pod.revision.ranks_per_pod
    ]


def _is_overdue(pod: Pod, now: datetime) -> bool:
    return now - (pod.progress.vacated_at or now) >= release.release_timeout(pod)


def _check(engine: Group, pod: Pod, now: datetime) -> GpuCheck:
    check, known = _read(engine, pod, now), pod.progress.vacancy
    if not (known and known.outcome == "Leaked"):
        return check
    # Only a clean reading ends a leak, unless the runtime showed it: there may be no reading.
    unsure = check.outcome == "Unverified" and known.message != _ACTOR_LINGERS
    return GpuCheck(pod, "Leaked", known.message) if check.outcome is None or unsure else check


def _read(engine: Group, pod: Pod, now: datetime) -> GpuCheck:
    assert engine.placement
    node, progress, ranks = pod.node, pod.progress, len(engine.ranks_on(pod))
    if pod.ip in engine.placement.lingering_ips:
        return GpuCheck(pod, "Leaked", _ACTOR_LINGERS)
    if not (node and node.has_evidence):
        return GpuCheck(pod, "Unverified", "no rank is left, but nothing reports the node's GPUs")
    reading = node.reading
    if not progress.devices:
        tried = reading and _fails_to_list(reading, pod, now)
        return GpuCheck(pod, "Unverified" if tried else None, "its GPUs are not known")
    vacated_at = progress.vacated_at if is_unconfirmed(pod) else None
    usable = (
        reading is not None
        and ranks >= (progress.ranks or 0)
        and _is_recent(reading, pod, now)
        and (vacated_at is None or release.is_fresh(node, vacated_at))
        and (bool(reading.report.error) or _postdates_its_ranks(pod, node, ranks))
    )
    if not usable:
        # However late it is: nothing has been asked yet, as after a restart of the operator.
        return GpuCheck(pod, None, "its GPUs are being read")
    check = _count(pod, ranks)
    if check.outcome is None and _is_overdue(pod, now):
        return GpuCheck(pod, "Unverified", check.message)
    return check


def _postdates_its_ranks(pod: Pod, node: Node, ranks: int) -> bool:
    """A reading from before its first rank came, or its last went, can hide a zombie."""
    if bool(pod.gate) != bool(ranks):
        return False
    return pod.gate is None or release.is_fresh(node, pod.gate_changed or pod.created)


def _fails_to_list(reading: GpuSample, pod: Pod, now: datetime) -> bool:
    """Some sources never list a pod's GPUs, and an exporter does so only after half a minute."""
    report, resource = reading.report, pod.revision.gpu.resource
    if report.error:
        return _is_recent(reading, pod, now)
    about_to_be_noted = any(
        each.pod == pod.name and each.resource in (None, resource) for each in report.allocations
    )
    return not about_to_be_noted and reading.asked_at >= (pod.admitted or pod.created) + RECENT


def _is_recent(reading: GpuSample, pod: Pod, now: datetime) -> bool:
    report = reading.report
    if report.error:
        return now - reading.asked_at <= RECENT_FAILURE
    timeout = RECENT + timedelta(seconds=report.max_age_seconds)
    return reading.asked_at >= max(pod.created, now - timeout)


def _count(pod: Pod, ranks: int) -> GpuCheck:
    assert pod.node
    assert pod.node.reading
    report, ours = pod.node.reading.report, pod.progress.devices or []
    devices = [each for each in map(report.device, ours) if each and each.used_mib is not None]
    if pod.node.shares_gpus or any(split_share(each)[1] for each in ours):
        return GpuCheck(pod, "Unverified", "its GPUs are shared")
    if len(devices) < len(ours):
        outcome: Outcome | None = None if is_unconfirmed(pod) else "Unverified"
        return GpuCheck(
            pod, outcome, f"its GPUs cannot be read: {report.error or 'some are missing'}"
        )
    busy = [each for each in devices if not report.is_idle(each)]
    needed = ranks * pod.revision.gpus_per_rank
    if len(busy) <= needed:
        free = ", ".join(each.id for each in devices if each not in busy)
        return GpuCheck(pod, "Released", f"the GPUs that hold no rank are free: {free}")
    # No MiB, which change all the time under a live rank and would rewrite the status.
    uses = "; ".join(f"{each.id} by {release.holders(each.processes, report)}" for each in busy)
    return GpuCheck(
        pod, "Leaked", f"{len(busy)} GPUs are in use, but its ranks need {needed}: {uses}"
    )
