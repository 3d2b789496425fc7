"""Turns what the cache, the sidecars and the nodes last said into a World. It only reads."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Self

from llmscaler.api import names
from llmscaler.api.base import Json
from llmscaler.api.spec import Revision
from llmscaler.controller.dependencies import Dependencies
from llmscaler.engines import ENGINES
from llmscaler.engines.model_key import model_key
from llmscaler.kube import kinds
from llmscaler.kube.kinds import Kind
from llmscaler.kube.objects import has_ended, proxy_label
from llmscaler.kube.store import Key, key_of
from llmscaler.manifests.host_access import refusal
from llmscaler.manifests.network_policy import is_current, network_policy
from llmscaler.manifests.params import Owner
from llmscaler.manifests.pod import engine_image
from llmscaler.manifests.revision import makes_the_same_pod
from llmscaler.manifests.service import working_port
from llmscaler.manifests.warnings import spec_warnings
from llmscaler.plan.routers import routers_of
from llmscaler.state import parse
from llmscaler.state.world import LLMDeployment, Node, Pod, PolicyState, Problem, World


@dataclass(frozen=True)
class Snapshot:
    """A World, and the objects that it was read from: writes are conditional on those."""

    world: World
    deployment: Json | None
    pods: dict[str, Json]
    # Its Service, its PodDisruptionBudgets and its NetworkPolicy.
    children: dict[Kind, Json]
    # Its ControllerRevisions, oldest first.
    revisions: list[Json]

    def without_spec(self, problem: Problem) -> Self:
        """Pods that are being deleted still finish terminating."""
        assert self.world.deployment
        deployment = replace(self.world.deployment, spec=None, invalid=problem)
        return replace(self, world=replace(self.world, deployment=deployment))


@dataclass(frozen=True)
class Observer:
    deps: Dependencies

    def observe(self, key: Key) -> Snapshot:
        cache = self.deps.cache
        body = cache.deployments.get(key)
        if body and "deletionTimestamp" in body["metadata"]:
            body = None
        uid = body["metadata"]["uid"] if body else None
        deployment = self._deployment(body) if body else None
        spec = deployment.spec if deployment else None
        policy = spec.autoscaling if spec else None

        bodies = {pod["metadata"]["name"]: pod for pod in cache.pods.group(key)}
        stored = [each for each in cache.revisions.group(key) if parse.owned_by(each, uid)]
        stored.sort(key=lambda each: each["revision"])
        revisions = tuple(map(parse.revision_of, stored))
        known = [spec.revision] if spec else []
        served = None
        # One that cannot be read has no model.
        if revisions and revisions[-1].model:
            served = self._as_known(
                revisions[-1], engine_image(revisions[-1], self.deps.settings), known
            )
            known.append(served)
        by_label: dict[str | None, list[Pod]] = defaultdict(list)
        for each in bodies.values():
            label = proxy_label(each)
            by_label[label].append(self._pod(key, each, uid, [] if label else known))
        pods, balancers = by_label[None], by_label[names.BALANCER_LABEL]

        hpa = min((each["metadata"]["name"] for each in cache.hpas.group(key)), default=None)
        queries = [each.query for each in policy.queries or []] if policy and not hpa else []
        children = {
            kind: found
            for kind, ending in kinds.CHILDREN.items()
            if (found := cache.store_of(kind).get((key[0], key[1] + ending)))
            and parse.owned_by(found, uid)
        }
        service = children.get(kinds.SERVICES)
        rejections = self.deps.rejections.of(key, body)
        world = World(
            namespace=key[0],
            name=key[1],
            deployment=deployment,
            pods=tuple(pods),
            activators=tuple(by_label[names.ACTIVATOR_LABEL]),
            balancers=tuple(balancers),
            balancer_revision=spec and spec.balancer_revision(self.deps.settings.sidecar_image),
            model_names=tuple(ENGINES[spec.engine.type].served_models(spec)) if spec else (),
            model_keys={pod.uid: model_key(pod.revision) for pod in pods if balancers},
            revisions=revisions,
            served=served,
            hpa=hpa,
            routes_may_be_stale=cache.outage.in_grace_period,
            answers=self.deps.promql.results(key, queries),
            service_port=working_port(service) if service else None,
            has_service=service is not None,
            network_policy=_policy_state(children.get(kinds.NETWORK_POLICIES), deployment, uid),
            routers=self.deps.routers.views(key, routers_of(deployment, pods)),
            min_available=_min_available(children.get(kinds.PDBS)),
            balancers_min_available=_min_available(children.get(kinds.BALANCER_PDBS)),
            leak_nodes=self._leak_nodes(deployment),
            pod_rejections={k: each for k, each in rejections.items() if isinstance(k, str)},
            revision_rejection=rejections.get(kinds.REVISIONS),
            service_rejection=rejections.get(kinds.SERVICES),
            budget_rejection=rejections.get(kinds.PDBS),
            balancers_budget_rejection=rejections.get(kinds.BALANCER_PDBS),
            policy_rejection=rejections.get(kinds.NETWORK_POLICIES),
        )
        return Snapshot(world, body, bodies, children, stored)

    def _pod(self, key: Key, body: Json, owner_uid: str | None, known: list[Revision]) -> Pod:
        uid = body["metadata"]["uid"]
        # The link to an ended pod is about to be dropped.
        state = None if has_ended(body) else self.deps.sidecars.state(key, uid)
        pod = parse.pod(body, owner_uid, self.deps.signer.public_pem, state, self.deps.nodes.view)
        revision = self._as_known(pod.revision, parse.engine_image(body), known)
        unreachable, event = self.deps.sidecars.problem(key, uid), self.deps.pod_events.latest(uid)
        return replace(pod, revision=revision, unreachable=unreachable, event=event)

    def _as_known(self, revision: Revision, image: str | None, known: list[Revision]) -> Revision:
        """So that the planner can compare revisions by equality."""
        defaults = self.deps.settings.template
        same = (each for each in known if makes_the_same_pod(each, revision, image, defaults))
        return next(same, revision)

    def _deployment(self, body: Json) -> LLMDeployment:
        deployment = parse.deployment(body)
        problem = self.deps.crd.problem
        template = deployment.spec.pod_template if deployment.spec else None
        if message := refusal(template, self.deps.settings):
            problem = Problem("HostAccessRefused", message)
        if problem or deployment.spec is None:
            return replace(deployment, spec=None, invalid=problem or deployment.invalid)
        warnings = spec_warnings(deployment.spec, self.deps.settings.template)
        return replace(deployment, warnings=tuple(warnings))

    def _leak_nodes(self, deployment: LLMDeployment | None) -> dict[tuple[str, str], Node]:
        return {
            (verdict.node, leak.resource): self.deps.nodes.view(verdict.node, leak.resource)
            for verdict in (deployment.status.gpu_verdicts if deployment else [])
            for leak in verdict.leaks or []
        }


def _min_available(budget: Json | None) -> int | None:
    return budget["spec"].get("minAvailable") if budget else None


def _policy_state(
    body: Json | None, deployment: LLMDeployment | None, uid: str | None
) -> PolicyState:
    if not (body and deployment and deployment.spec and uid):
        return "Absent"
    wanted = network_policy(Owner(*key_of(body), uid), deployment.spec.network_policy)
    return "Current" if is_current(body, wanted) else "Stale"
