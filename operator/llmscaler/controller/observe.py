"""Turns what the cache, the sidecars and the nodes last said into a World. It awaits nothing."""

from dataclasses import dataclass, field, replace
from typing import Self

from llmscaler.api.base import Json
from llmscaler.api.spec import Revision
from llmscaler.controller.cluster.cache import Cache
from llmscaler.controller.cluster.crd_check import Schema
from llmscaler.controller.gpu.nodes import Nodes
from llmscaler.controller.sources.promql_poller import Queries
from llmscaler.controller.sources.routers import Routers
from llmscaler.controller.sources.sidecars import Sidecars
from llmscaler.kube import kinds
from llmscaler.kube.kinds import Kind
from llmscaler.kube.objects import has_ended, is_activator
from llmscaler.kube.store import Key, key_of
from llmscaler.manifests.host_access import refusal
from llmscaler.manifests.network_policy import is_current, network_policy
from llmscaler.manifests.params import Owner, PodSettings
from llmscaler.manifests.pod import engine_image
from llmscaler.manifests.revision import makes_the_same_pod
from llmscaler.manifests.service import working_port
from llmscaler.plan.autoscaling.signals import LoadDigest
from llmscaler.plan.routers import routers_of
from llmscaler.state import parse
from llmscaler.state.world import LLMDeployment, Node, Pod, PolicyState, Problem, Rejection, World

# Pods are keyed by the digest of their revision.
Rejections = dict[Kind | str, Rejection]


@dataclass(frozen=True)
class Snapshot:
    """A World, and the objects that it was read from: writes are conditional on those."""

    world: World
    deployment: Json | None
    pods: dict[str, Json]
    # Its Service, its PodDisruptionBudget and its NetworkPolicy.
    namesakes: dict[Kind, Json]
    # Its ControllerRevisions, oldest first.
    revisions: list[Json]
    # What the API server has refused of this spec. Forgetting it is harmless.
    rejections: Rejections

    def without_spec(self, trouble: Problem) -> Self:
        """Pods that are being deleted are still seen out."""
        assert self.world.deployment
        deployment = replace(self.world.deployment, spec=None, invalid=trouble)
        return replace(self, world=replace(self.world, deployment=deployment))


@dataclass
class Observer:
    cache: Cache
    sidecars: Sidecars
    nodes: Nodes
    queries: Queries
    routers: Routers
    schema: Schema
    public_key: str
    settings: PodSettings
    _rejections: dict[Key, tuple[object, Rejections]] = field(default_factory=dict)

    def observe(self, key: Key) -> Snapshot:
        body = self.cache.deployments.get(key)
        if body and "deletionTimestamp" in body["metadata"]:
            body = None
        uid = body["metadata"]["uid"] if body else None
        deployment = self._deployment(body) if body else None
        policy = deployment.spec.autoscaling if deployment and deployment.spec else None

        bodies = {pod["metadata"]["name"]: pod for pod in self.cache.pods.group(key)}
        stored = [each for each in self.cache.revisions.group(key) if parse.owned_by(each, uid)]
        stored.sort(key=lambda each: each["revision"])
        revisions = tuple(map(parse.revision_of, stored))
        known = [deployment.spec.revision] if deployment and deployment.spec else []
        served = None
        # One that cannot be read has no model.
        if revisions and revisions[-1].model:
            served = self._as_known(
                revisions[-1], engine_image(revisions[-1], self.settings), known
            )
            known.append(served)
        pods, activators = [], []
        for each in bodies.values():
            if is_activator(each):
                activators.append(self._pod(key, each, uid, []))
            else:
                pods.append(self._pod(key, each, uid, known))

        hpa = min((each["metadata"]["name"] for each in self.cache.hpas.group(key)), default=None)
        queries = [each.query for each in policy.queries or []] if policy and not hpa else []
        namesakes = {
            kind: found
            for kind in (kinds.SERVICES, kinds.BUDGETS, kinds.POLICIES)
            if (found := self.cache.stores[kind].get(key)) and parse.owned_by(found, uid)
        }
        service, budget = namesakes.get(kinds.SERVICES), namesakes.get(kinds.BUDGETS)
        rejections = self._rejections_of(key, body)
        world = World(
            namespace=key[0],
            name=key[1],
            deployment=deployment,
            pods=tuple(pods),
            activators=tuple(activators),
            revisions=revisions,
            served=served,
            hpa=hpa,
            routes_may_be_stale=self.cache.outage.aftermath,
            answers=self.queries.follow(key, queries),
            service_port=working_port(service) if service else None,
            has_service=service is not None,
            network_policy=_policy_state(namesakes.get(kinds.POLICIES), deployment, uid),
            routers=self.routers.follow(key, routers_of(deployment, pods)),
            min_available=budget["spec"].get("minAvailable") if budget else None,
            leak_nodes=self._leak_nodes(deployment),
            pod_rejections={k: each for k, each in rejections.items() if isinstance(k, str)},
            revision_rejection=rejections.get(kinds.REVISIONS),
            service_rejection=rejections.get(kinds.SERVICES),
            budget_rejection=rejections.get(kinds.BUDGETS),
            policy_rejection=rejections.get(kinds.POLICIES),
        )
        ips = {pod.uid: pod.ip for pod in pods + activators if pod.ip and not pod.ended}
        self.sidecars.follow(key, ips, LoadDigest(world, policy) if policy else None)
        return Snapshot(world, body, bodies, namesakes, stored, rejections)

    def _pod(self, key: Key, body: Json, owner_uid: str | None, known: list[Revision]) -> Pod:
        uid = body["metadata"]["uid"]
        # The link to an ended pod is about to be dropped.
        state = None if has_ended(body) else self.sidecars.state(key, uid)
        pod = parse.pod(body, owner_uid, self.public_key, state, self.nodes.view)
        revision = self._as_known(pod.revision, parse.engine_image(body), known)
        return replace(pod, revision=revision, unreachable=self.sidecars.problem(key, uid))

    def _as_known(self, revision: Revision, image: str | None, known: list[Revision]) -> Revision:
        """So that the planner can compare revisions by equality."""
        defaults = self.settings.template
        same = (each for each in known if makes_the_same_pod(each, revision, image, defaults))
        return next(same, revision)

    def _deployment(self, body: Json) -> LLMDeployment:
        deployment = parse.deployment(body)
        trouble = self.schema.trouble
        template = deployment.spec.pod_template if deployment.spec else None
        if message := refusal(template, self.settings):
            trouble = Problem("HostAccessRefused", message)
        return replace(deployment, spec=None, invalid=trouble) if trouble else deployment

    def _leak_nodes(self, deployment: LLMDeployment | None) -> dict[tuple[str, str], Node]:
        return {
            (verdict.node, leak.resource): self.nodes.view(verdict.node, leak.resource)
            for verdict in (deployment.status.gpu_verdicts if deployment else [])
            for leak in verdict.leaks or []
        }

    def _rejections_of(self, key: Key, body: Json | None) -> Rejections:
        if body is None:
            self._rejections.pop(key, None)
            return {}
        # An autoscaler's changes say nothing about whether a refusal still holds.
        spec = body["metadata"]["uid"], {**body.get("spec", {}), "replicas": None}
        if key not in self._rejections or self._rejections[key][0] != spec:
            self._rejections[key] = spec, {}
        return self._rejections[key][1]


def _policy_state(
    body: Json | None, deployment: LLMDeployment | None, uid: str | None
) -> PolicyState:
    if not (body and deployment and deployment.spec and uid):
        return "Absent"
    wanted = network_policy(Owner(*key_of(body), uid), deployment.spec.network_policy)
    return "Current" if is_current(body, wanted) else "Stale"
