"""What each of the autoscaler's targets asks for. Unknown is not zero."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from math import ceil

from llmscaler.api.sidecar import Load
from llmscaler.api.spec import MAX_RANKS, Autoscaling
from llmscaler.api.status import LatencyStatus
from llmscaler.plan.pods.routing import has_older_sidecar
from llmscaler.state.group import Group, groups_of
from llmscaler.state.world import World


@dataclass(frozen=True)
class Signal:
    # If something is missing, this is what the part that is known asks for.
    ranks: int
    reason: str
    missing: str | None = None


def read(world: World, policy: Autoscaling) -> list[Signal]:
    engines = [each for each in groups_of(world.pods) if _may_have_requests(each)]
    held = sum(pod.state.load.queued for pod in world.proxies if pod.state)
    found = [_of_requests(world, policy, engines, held)]
    # Its queue may hold most of the demand.
    if silent := [pod.name for pod in world.balancers if pod.ready and pod.state is None]:
        found.append(Signal(0, "a queue is unknown", f"no word from {silent[0]}"))
    if policy.target_kv_cache_percent:
        found.append(_kv_cache(engines, policy.target_kv_cache_percent))
    for number, each in enumerate(policy.queries or [], 1):
        answer = world.answers.get(each.query, "no answer yet")
        if isinstance(answer, str):
            found.append(Signal(0, f"query {number} is unknown", f"query {number}: {answer}"))
        else:
            reason = f"query {number} reads {answer:g}, for a target of {each.target:g} per rank"
            found.append(Signal(_ranks(answer, each.target), reason))
    return found


class LoadDigest:
    """Tells a load that wobbles from one that matters, for a hundredth of the cost of a plan.

    While nothing but the load changes, `signals` asks for the same as long as this reads the same.
    """

    def __init__(self, world: World, policy: Autoscaling) -> None:
        self._policy = policy
        self._latency = world.latency if _counts_all_arrivals(world) else None
        self._proxies = {pod.uid for pod in world.proxies}
        self._counted: set[str] = set()
        self._serving_sizes: dict[str, int] = {}
        for engine in filter(_may_have_requests, groups_of(world.pods)):
            if engine.leader and engine.state and not engine.state.stalled_since:
                self._counted.add(engine.leader.uid)
                if engine.state.serving:
                    self._serving_sizes[engine.leader.uid] = engine.size

    def __call__(self, loads: Mapping[str, Load]) -> Hashable:
        """`loads` is by the pods' UIDs."""
        requests = 0
        for uid, load in loads.items():
            if uid in self._counted:
                requests += load.requests
            elif uid in self._proxies:
                requests += load.queued
        ranks = of_load(self._policy, requests, self._latency).ranks
        if not (target := self._policy.target_kv_cache_percent):
            return ranks
        serving = [(loads[uid], size) for uid, size in self._serving_sizes.items() if uid in loads]
        used = sum(_kv_cache_used(load, size) for load, size in serving)
        return ranks, _ranks(used, target), any(load.kv_cache is None for load, _ in serving)


def idle_since(world: World, now: datetime) -> datetime | None:
    """None if the deployment is not idle, or if nothing would catch a request while it slept."""
    catching = [*world.activators, *(pod for pod in world.balancers if pod.ready)]
    if not any(pod.state and not pod.leaving for pod in catching):
        return None
    moments = [pod.state.load.last_active for pod in world.proxies if pod.state]
    for pod in world.pods:
        if not pod.leads or pod.terminating:
            continue
        timeout = timedelta(seconds=pod.settings.health.startup_timeout_seconds)
        # Or a model that loads for longer than idleSeconds would never get to serve.
        if pod.gate is None and not pod.problem and now - pod.created < timeout:
            return None
        opened = pod.gate_changed if pod.gate else None
        moments += [pod.created, opened, pod.state.load.last_active if pod.state else None]
    return max(filter(None, moments), default=None)


def _may_have_requests(engine: Group) -> bool:
    leader = engine.leader
    if leader is None or leader.ended:
        return False
    # Silence is expected of a pod that has not served yet, or has finished serving.
    return leader.state is not None or (leader.gate is not None and not leader.deleted)


def of_load(policy: Autoscaling, requests: int, latency: LatencyStatus | None) -> Signal:
    if latency and latency.replicas_needed is not None:
        # The first request must wake it before the next tick.
        return Signal(max(latency.replicas_needed, min(requests, 1)), latency.message)
    reason = f"{requests} requests in flight, for a target of {policy.target_concurrency} per rank"
    return Signal(_ranks(requests, policy.target_concurrency), reason)


def _of_requests(world: World, policy: Autoscaling, engines: list[Group], held: int) -> Signal:
    # What piles up on an engine that shows no progress is no measure of demand.
    silent = [each for each in engines if each.state is None or each.state.stalled_since]
    requests = held + sum(e.state.load.requests for e in engines if e.state and e not in silent)
    missing = f"no word from {', '.join(each.name for each in silent[:3])}" if silent else None
    latency = world.latency if _counts_all_arrivals(world) else None
    signal = of_load(policy, requests, latency)
    # A silent engine is taken to be fully loaded, so that the others' overload still counts.
    unseen = sum(each.size for each in silent if not each.leaving)
    is_counted_in_front = latency and latency.replicas_needed is not None and world.balancers
    return Signal(signal.ranks + (0 if is_counted_in_front else unseen), signal.reason, missing)


def _counts_all_arrivals(world: World) -> bool:
    """An older sidecar counts none."""
    direct = (pod for pod in world.pods if pod.leads and not pod.progress.behind_balancers)
    return not any(pod.gate and has_older_sidecar(pod) for pod in direct)


def _kv_cache(engines: list[Group], target_percent: int) -> Signal:
    used, unknown = 0.0, []
    for engine in engines:
        if engine.state is None or not engine.state.serving or engine.state.stalled_since:
            continue
        if engine.state.load.kv_cache is None:
            unknown.append(engine.name)
        used += _kv_cache_used(engine.state.load, engine.size)
    missing = f"no KV-cache metric from {', '.join(unknown[:3])}" if unknown else None
    return replace(of_kv_cache(used, target_percent), missing=missing)


def of_kv_cache(used_percent: float, target_percent: int) -> Signal:
    reason = f"KV caches add up to {used_percent:.0f}%, for a target of {target_percent}% per rank"
    return Signal(_ranks(used_percent, target_percent), reason)


def _kv_cache_used(load: Load, size: int) -> float:
    # The engine's gauge can freeze at a high value after its requests are gone.
    return load.kv_cache * 100 * size if load.kv_cache and load.in_flight else 0


def _ranks(total: float, target: float) -> int:
    # Rounded first, or 0.3 / 0.1 would ask for a rank more than 3.
    return ceil(round(max(0, min(total / target, MAX_RANKS)), 9))
