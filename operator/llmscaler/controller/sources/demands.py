"""The recent traffic of each deployment that has a latency target. It is kept only in memory."""

from dataclasses import replace
from datetime import datetime

from llmscaler.kube.store import Key
from llmscaler.plan.autoscaling.demand import Demand, Reading
from llmscaler.state.group import groups_of
from llmscaler.state.world import World, digest_of_engine


class Demands:
    def __init__(self) -> None:
        self._demands: dict[Key, tuple[str | None, Demand]] = {}

    def with_latency(self, key: Key, uid: str | None, world: World, now: datetime) -> World:
        deployment = world.deployment
        spec = deployment.spec if deployment else None
        if not (deployment and spec and spec.autoscaling and spec.autoscaling.latency):
            self._demands.pop(key, None)
            return world
        known, demand = self._demands.get(key, (None, None))
        if demand is None or known != uid:
            stored = deployment.status.autoscaling
            demand = Demand(stored.latency if stored else None)
            self._demands[key] = uid, demand
        leaders = [pod for pod in world.pods if pod.leads]
        reading = Reading(
            policy=spec.autoscaling,
            revision=digest_of_engine(spec.revision),
            loads={pod.uid: pod.state.load for pod in (*leaders, *world.proxies) if pod.state},
            updated={pod.uid for pod in leaders if pod.revision == spec.revision},
            serving_ranks=sum(each.size for each in groups_of(world.pods) if each.routable),
            has_balancer=spec.balancer is not None,
            start_seconds=deployment.status.start_seconds,
            ranks_per_replica=spec.ranks_per_replica,
        )
        demand.observe(reading, now)
        return replace(world, latency=demand.status)
