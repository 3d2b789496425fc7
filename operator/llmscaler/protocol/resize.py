"""The phases of a resize, and which pods it needs, from what a leader's sidecar reports."""

from enum import Enum
from typing import Protocol

from llmscaler.api.sidecar import Placement, Resize, SidecarState


class Report(Protocol):
    """The part of a `SidecarState` that a resize depends on."""

    @property
    def serving(self) -> bool: ...

    @property
    def placement(self) -> Placement | None: ...

    @property
    def resize(self) -> Resize | None: ...

    @property
    def lost_worker(self) -> str | None: ...


class ResizePhase(Enum):
    NONE = "None"
    # The sidecar is about to begin.
    DUE = "Due"
    # Requests are drained from the ranks that are in the way. It can still be cancelled.
    EMPTYING = "Emptying"
    CALLING = "Calling"
    VERIFYING = "Verifying"
    # The engine is as it was. It lasts until another size is asked for.
    REFUSED = "Refused"
    # The engine must be replaced, and can be used until then.
    FAILED_SERVING = "FailedServing"
    # The engine must be replaced, and must get no more requests.
    HUNG = "Hung"

    @property
    def running(self) -> bool:
        return self in (ResizePhase.EMPTYING, ResizePhase.CALLING, ResizePhase.VERIFYING)

    @property
    def failed(self) -> bool:
        return self in (ResizePhase.FAILED_SERVING, ResizePhase.HUNG)


def resize_phase(
    report: Report | None, target: int | None = None, gpus_per_rank: int = 1
) -> ResizePhase:
    """Never DUE without a `target`, the size in the intent."""
    if report is None:
        return ResizePhase.NONE
    if (resize := report.resize) is None:
        return ResizePhase.DUE if may_begin(report, target, gpus_per_rank) else ResizePhase.NONE
    if resize.phase == "Failed":
        return ResizePhase.FAILED_SERVING if resize.still_serves else ResizePhase.HUNG
    return ResizePhase(resize.phase)


def may_begin(report: Report, target: int | None, gpus_per_rank: int) -> bool:
    placement = report.placement
    if not target or report.resize or report.lost_worker or not report.serving:
        return False
    if placement is None or placement.size in (0, target):
        return False
    # vLLM does not refuse a size that it has no free GPUs for: it hangs.
    has_gpus = placement.gpus >= target * gpus_per_rank and not placement.lingering_ips
    return target < placement.size or has_gpus


def is_hung(report: Report | None) -> bool:
    """It must get no more requests. They wait for another engine."""
    if report is None:
        return False
    return report.lost_worker is not None or resize_phase(report) is ResizePhase.HUNG


def may_hold_rank(leader: SidecarState, follower_ip: str | None) -> bool:
    """Whether the follower has a rank, or a scale-up may be placing one on it."""
    placement = leader.placement
    if placement is None or follower_ip in placement.rank_ips:
        return True
    scales_up = any(size > placement.size for size in _pending_sizes(leader))
    return scales_up and follower_ip in placement.node_ips


def may_remove_follower(leader: SidecarState, follower_ip: str | None) -> bool:
    """Only from an engine at rest: at any other time its placement may be out of date."""
    if not leader.serving or leader.placement is None or may_hold_rank(leader, follower_ip):
        return False
    at_rest = resize_phase(leader) in (ResizePhase.NONE, ResizePhase.REFUSED)
    return at_rest and _pending_sizes(leader) <= {leader.placement.size}


def _pending_sizes(leader: SidecarState) -> set[int]:
    sizes = {leader.intent.ranks} if leader.intent.ranks else set()
    if leader.resize and leader.resize.running:
        # A call goes on after the intent has changed.
        sizes.add(leader.resize.target)
    elif leader.resize and resize_phase(leader) is ResizePhase.REFUSED:
        sizes.discard(leader.resize.target)
    return sizes
