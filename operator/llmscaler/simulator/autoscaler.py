"""`spec.autoscaling` for the modelled cluster, by the operator's own functions."""

from datetime import datetime, timedelta

from llmscaler.api.spec import Spec
from llmscaler.api.status import AutoscalingStatus, LatencyStatus
from llmscaler.plan.autoscaling import signals, targets
from llmscaler.plan.autoscaling.demand import TICK_SECONDS, Demand, Reading
from llmscaler.plan.autoscaling.stabilization import choose
from llmscaler.plan.groups.sizing import reachable
from llmscaler.simulator.cluster import Cluster


class Autoscaler:
    def __init__(self, spec: Spec, began: datetime) -> None:
        self.latency: LatencyStatus | None = None
        self._spec, self._began = spec, began
        self._replicas = spec.replicas
        self._demand = Demand()
        self._memory = AutoscalingStatus()
        self._active_at = began
        self._ended = 0

    def __call__(self, cluster: Cluster) -> int:
        """In ranks, each of which is modelled as an engine."""
        ranks = self._spec.ranks_per_replica
        if policy := self._spec.autoscaling:
            now = self._began + timedelta(seconds=cluster.now)
            if cluster.open_requests or len(cluster.ended) > self._ended:
                self._active_at, self._ended = now, len(cluster.ended)
            start_seconds = cluster.start_seconds if cluster.has_timed_a_start else None
            if policy.latency and cluster.now % TICK_SECONDS == 1:
                self._follow_traffic(cluster, start_seconds, now)
            found = [signals.of_load(policy, cluster.open_requests, self.latency)]
            if percent := policy.target_kv_cache_percent:
                used = 100 * sum(pod.kv_cache for pod in cluster.serving) / ranks
                found.append(signals.of_kv_cache(used, percent))
            idle_since = self._active_at if len(cluster.serving) == cluster.size else None
            choice = choose(
                policy, self._replicas, found, self._memory, idle_since, now, start_seconds
            )
            self._replicas, self._memory = choice.replicas, choice.memory
        return reachable(self._spec, self._replicas) * ranks

    def _follow_traffic(self, cluster: Cluster, start_seconds: float | None, now: datetime) -> None:
        policy, loads = self._spec.autoscaling, cluster.loads()
        assert policy
        ranks, has_balancer = self._spec.ranks_per_replica, bool(cluster.balancer)
        serving = len(cluster.serving) // ranks
        reading = Reading(policy, "", loads, loads, serving, has_balancer, start_seconds, ranks)
        self._demand.observe(reading, now)
        before, self.latency = self.latency, self._demand.status
        self.latency = targets.to_store(self.latency, before)
        target = targets.target_of(policy, self.latency)
        if target and (
            before is None or self.latency is None or before.costs != self.latency.costs
        ):
            cluster.aim_at(target)
