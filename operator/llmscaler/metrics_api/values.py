"""The metrics of deployments and pods, from their sidecars' states. Missing is never 0."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from llmscaler.api import names
from llmscaler.api.base import Json
from llmscaler.api.sidecar import Load, SidecarState


class MissingError(Exception):
    """There is no honest value."""


@dataclass(frozen=True)
class Metric:
    read: Callable[[Load], float | None]
    # Counts add up over ranks; a fraction is averaged.
    is_count: bool = True


METRICS = {
    names.IN_FLIGHT_METRIC: Metric(lambda load: load.requests),
    names.QUEUED_METRIC: Metric(lambda load: load.waiting),
    names.KV_CACHE_METRIC: Metric(lambda load: load.kv_cache, is_count=False),
}


@dataclass(frozen=True)
class Leader:
    name: str
    # Whether it may have requests, so that its silence leaves a hole in the total.
    has_served: bool
    state: SidecarState | None


def replicas_needed(status: Json) -> int:
    needed: int | None = status.get("autoscaling", {}).get("latency", {}).get("replicasNeeded")
    if needed is None:
        raise MissingError("it takes spec.autoscaling.latency, and some traffic to learn from")
    return needed


def queued(metric: Metric, balancers: Sequence[Leader]) -> int:
    """Behind balancers, most of a backlog is in their queues and not in the engines."""
    if not metric.is_count:
        return 0
    for each in balancers:
        if each.state is None and each.has_served:
            raise MissingError(f"{each.name} did not answer")
    return sum(each.state.load.queued for each in balancers if each.state)


def serving_ranks(engine: SidecarState | None, pod_ip: str | None = None) -> int:
    """Those that will take queued requests: all of them, or those on one pod."""
    if engine is None or not engine.serving or engine.terminating or engine.intent.draining:
        return 0
    return sum(pod_ip in (None, ip) for ip in engine.placement.rank_ips) if engine.placement else 1


def of_deployment(
    metric: Metric, leaders: Sequence[Leader], in_balancers: int | None = None
) -> float:
    """`in_balancers` is None if it has none."""
    readings: list[tuple[float, int]] = []
    for leader in leaders:
        state = leader.state
        if state is None and leader.has_served:
            raise MissingError(f"the sidecar of {leader.name} did not answer")
        if state is None or not state.serving:
            continue
        if (value := metric.read(state.load)) is None:
            raise MissingError(f"the engine of {leader.name} does not report this metric")
        readings.append((value, state.placement.size if state.placement else 1))
    # At zero an HPA needs an answer, or it would never learn of the first request.
    is_at_zero = not leaders and in_balancers is not None
    if not (readings or in_balancers or is_at_zero):
        raise MissingError("no engine serves")
    if metric.is_count:
        return (in_balancers or 0) + sum(value for value, _ in readings)
    return sum(value * ranks for value, ranks in readings) / max(sum(r for _, r in readings), 1)


def of_pod(metric: Metric, pod_ip: str | None, engine: SidecarState | None) -> float | None:
    """A pod's share of its engine's load: by ranks, as the engine balances over those."""
    value = metric.read(engine.load) if engine and engine.serving else None
    if engine is None or value is None or engine.placement is None:
        return value
    ranks = engine.placement.rank_ips
    if pod_ip not in ranks:
        return None
    return value * ranks.count(pod_ip) / len(ranks) if metric.is_count else value
