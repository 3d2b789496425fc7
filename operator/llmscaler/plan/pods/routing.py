"""What each pod is told of the others, and whether an engine is in the Service itself."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from llmscaler.api.sidecar import Balancing, Keyring
from llmscaler.api.spec import Balancer, Revision, Spec
from llmscaler.api.status import ServedModels
from llmscaler.api.traffic import Target
from llmscaler.plan.autoscaling.targets import target_of
from llmscaler.plan.groups.replica_plan import ReplicaPlan
from llmscaler.plan.pods import adapters
from llmscaler.protocol.drain import move_after
from llmscaler.state.world import Pod, World, digest

FIRST_PROTOCOL_WITH_BALANCING, FIRST_PROTOCOL_WITH_KEYRING = 3, 4


class Route(NamedTuple):
    """The fields of an intent by these names."""

    upstreams: list[str] | None = None
    balancing: Balancing | None = None
    behind_balancers: bool | None = None
    target: Target | None = None
    keyring: Keyring | None = None
    adapters: dict[str, str] | None = None


def has_older_sidecar(pod: Pod) -> bool:
    return pod.state is not None and pod.state.protocol < FIRST_PROTOCOL_WITH_BALANCING


@dataclass(frozen=True)
class Routing:
    world: World
    plan: ReplicaPlan
    # A balancer that the deployment keeps is in the Service.
    has_balancer: bool
    keyring: Keyring | None = None

    def is_behind_balancers(self, engine: Pod) -> bool:
        if engine.leaving and engine.gate is False:
            return bool(engine.progress.behind_balancers)
        if engine.owned:
            return engine.leads and self.has_balancer
        orphans = (pod for pod in self.world.balancers if not (pod.owned or pod.leaving))
        return engine.leads and any(pod.ready for pod in orphans)

    def of_engine(self, pod: Pod) -> Route:
        # Where an elastic engine sends new requests while it is paused.
        fails_over = pod.owned and pod.leads and pod.revision.elastic
        peers = [ip for ip in self._upstreams if ip != pod.ip] if fails_over else []
        behind = pod.progress.behind_balancers and not pod.progress.routers
        is_behind = (behind and _knows_balancing(pod)) or None
        return Route(
            peers or None,
            behind_balancers=is_behind,
            target=self._target(pod),
            keyring=self._keyring(pod),
            adapters=adapters.wanted_by(pod, self.world),
        )

    def of_activator(self, pod: Pod) -> Route:
        limits = Balancer(queue_timeout_seconds=pod.settings.health.startup_timeout_seconds)
        balancing = self._balancing(pod, limits) if _knows_balancing(pod) else None
        return Route(self._upstreams, balancing, target=self._target(pod))

    def of_balancer(self, pod: Pod) -> Route:
        limits, before = self._spec and self._spec.balancer, pod.progress.intent.balancing
        if before and not (limits and pod.owned):
            limits = Balancer(
                max_queued_requests=before.max_queued_requests,
                queue_timeout_seconds=before.queue_timeout_seconds,
            )
        balancing = self._balancing(pod, limits or Balancer())
        drain = self._spec.drain if self._spec and pod.owned else None
        keys = {uid: self.world.model_keys.get(uid, "") for uid in balancing.members.values()}
        seconds = move_after(drain) if drain else before and before.move_after_seconds
        moving = {"move_after_seconds": seconds, "model_keys": keys}
        balancing = balancing.model_copy(update=moving)
        return Route(balancing=balancing, target=self._target(pod), keyring=self._keyring(pod))

    @cached_property
    def models(self) -> ServedModels | None:
        """What an engine of the spec has listed, if anything answers in the engines' place."""
        deployment, spec = self.world.deployment, self._spec
        stored = deployment.status.models if deployment else None
        if spec is None:
            return stored
        if not (spec.balancer or spec.activator_revision):
            return None
        revision = digest(Revision(model=spec.model, engine=spec.engine))
        for engine in sorted(self.plan.routable, key=lambda each: each.name):
            if engine.revision == spec.revision and engine.state and engine.state.models:
                return ServedModels(revision=revision, data=engine.state.models)
        return stored if stored and stored.revision == revision else None

    @property
    def _spec(self) -> Spec | None:
        return self.world.deployment.spec if self.world.deployment else None

    @cached_property
    def _upstreams(self) -> list[str]:
        return sorted(e.leader.ip for e in self.plan.routable if e.leader and e.leader.ip)

    def _keyring(self, pod: Pod) -> Keyring | None:
        if not (pod.state and pod.owned and self.world.deployment):
            return pod.progress.intent.keyring
        takes_one = pod.leads and pod.state.protocol >= FIRST_PROTOCOL_WITH_KEYRING
        return self.keyring if takes_one else None

    def _target(self, pod: Pod) -> Target | None:
        deployment = self.world.deployment
        if not (deployment and deployment.spec and pod.state and pod.owned):
            return pod.progress.intent.target
        stored = deployment.status.autoscaling
        target = target_of(deployment.spec.autoscaling, stored.latency if stored else None)
        return target if pod.leads and not has_older_sidecar(pod) else None

    def _balancing(self, proxy: Pod, limits: Balancer) -> Balancing:
        def addresses(pods: tuple[Pod, ...]) -> dict[str, str]:
            ours = (pod for pod in pods if pod.owned == proxy.owned and not pod.ended)
            return {pod.ip: pod.uid for pod in ours if pod.ip and pod is not proxy}

        world = self.world
        # By the gate alone: the kubelet takes a second to follow it, and the sidecar is asked too.
        members = addresses(tuple(pod for pod in world.pods if pod.leads and pod.gate))
        is_abandoned = proxy.deleted and not (proxy.owned or members)
        return Balancing(
            members=dict(sorted(members.items())),
            peers=sorted(addresses(world.proxies)),
            max_queued_requests=limits.max_queued_requests,
            queue_timeout_seconds=1 if is_abandoned else limits.queue_timeout_seconds,
            binds_late=self.has_balancer or not proxy.owned or self.plan.capacity_is_coming,
            models=self.models.data if self.models else [{"id": n} for n in world.model_names],
        )


def _knows_balancing(pod: Pod) -> bool:
    """While it is silent, by whether it has been sent any of that before."""
    intent = pod.progress.intent
    if pod.state is None:
        return bool(intent.balancing or intent.behind_balancers)
    return not has_older_sidecar(pod)
