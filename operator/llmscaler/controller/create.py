"""Makes the objects that a deployment owns, and remembers what the API server refuses."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from http import HTTPStatus

from llmscaler.api import names, sidecar
from llmscaler.api.base import Json
from llmscaler.api.redaction import redacted
from llmscaler.api.sidecar import SidecarConfig
from llmscaler.api.spec import Revision
from llmscaler.controller import events
from llmscaler.controller.claims import claims_gpus
from llmscaler.controller.dependencies import Dependencies
from llmscaler.controller.observe import Snapshot
from llmscaler.controller.rejections import Subject
from llmscaler.engines import runtime_of
from llmscaler.kube import kinds
from llmscaler.kube.client import KubeError
from llmscaler.kube.kinds import Kind
from llmscaler.manifests import balancer, claims, group, pdb, pod, runtime_token, service
from llmscaler.manifests.host_access import refusal
from llmscaler.manifests.network_policy import network_policy
from llmscaler.manifests.params import Owner, PodParams, PodSettings
from llmscaler.manifests.revision import controller_revision
from llmscaler.plan import actions as do
from llmscaler.state.parse import revision_of
from llmscaler.state.world import Problem, Rejection, digest

Creation = (
    do.CreateLeader
    | do.CreateFollower
    | do.CreateActivator
    | do.CreateBalancer
    | do.KeepRevision
    | do.ApplyService
    | do.DeleteService
    | do.ApplyPolicy
    | do.DeletePolicy
    | do.ApplyBudget
    | do.SetBalancersBudget
)

Build = Callable[[PodParams, PodSettings], Json]

KEPT_REVISIONS = 10
_NAME_LETTERS = "bcdfghjklmnpqrstvwxz2456789"


class Creator:
    def __init__(self, deps: Dependencies, snapshot: Snapshot, owner: Owner, now: datetime) -> None:
        self._now = now
        self._deps = deps
        self._snapshot = snapshot
        self._owner = owner
        self._key = owner.namespace, owner.name
        # The digests of the revisions whose last pod could not be made.
        self._failed: set[str] = set()

    async def act(self, action: Creation) -> None:  # noqa: C901 (one flat case per action)
        match action:
            case do.ApplyService(port):
                await self._apply(kinds.SERVICES, service.service(self._owner, port))
            case do.DeleteService():
                await self._delete(kinds.SERVICES)
            case do.ApplyPolicy():
                deployment = self._snapshot.world.deployment
                assert deployment
                assert deployment.spec
                policy = network_policy(self._owner, deployment.spec.network_policy)
                await self._apply(kinds.NETWORK_POLICIES, policy)
            case do.DeletePolicy():
                await self._delete(kinds.NETWORK_POLICIES)
            case do.ApplyBudget(min_available):
                await self._apply(kinds.PDBS, pdb.budget(self._owner, min_available))
            case do.SetBalancersBudget(None):
                await self._delete(kinds.BALANCER_PDBS)
            case do.SetBalancersBudget(int(min_available)):
                await self._apply(
                    kinds.BALANCER_PDBS, pdb.for_balancers(self._owner, min_available)
                )
            case do.KeepRevision(revision):
                await self._store_revision(revision)
            case do.CreateLeader(revision):
                params = self._leader(revision)
                if body := await self._create(params, pod.pod):
                    for node_rank in range(1, revision.nodes):
                        await self._follow(body, revision, node_rank)
            case do.CreateFollower(leader, node_rank):
                await self._follow(self._snapshot.pods[leader.name], leader.revision, node_rank)
            case do.CreateActivator(revision):
                params = self._leader(revision, "-activator")
                await self._create(params, balancer.activator_pod)
            case do.CreateBalancer(revision):
                params = self._leader(revision, "-balancer")
                await self._create(params, balancer.pod)

    def _leader(self, revision: Revision, suffix: str = "") -> PodParams:
        settings, key = self._deps.settings, self._deps.signer.public_pem
        return new_leader(self._owner, revision, settings, key, suffix)

    async def _follow(self, leader: Json, revision: Revision, node_rank: int) -> None:
        key = self._deps.signer.public_pem
        params = new_follower(self._owner, leader, revision, node_rank, key)
        await self._create(params, pod.pod, leader["metadata"]["uid"])

    async def _create(self, params: PodParams, build: Build, leader_uid: str = "") -> Json | None:
        kube, batch = self._deps.kube, digest(params.revision)
        # The rest of a batch would fail in the same way.
        if batch in self._failed:
            return None
        self._failed.add(batch)
        # A stored revision has not passed the check that the spec has.
        if message := refusal(params.revision.pod_template, self._deps.settings):
            self._reject(batch, "HostAccessRefused", message)
            return None
        with self._recording_rejection(batch, "Pod", params.name):
            manifest = build(params, self._deps.settings)
            if await claims_gpus(kube, manifest):
                params = replace(params, template_claims_gpus=True)
                manifest = build(params, self._deps.settings)
            await self._ensure_needs(params, manifest, leader_uid)
            try:
                self._deps.cache.pods.put(body := await kube.create(kinds.PODS, manifest))
            except KubeError as error:
                if not error.is_refusal:
                    self._deps.cache.expectations.add((self._owner.namespace, self._owner.name))
                raise
        self._failed.remove(batch)
        await events.publish(kube, self._owner, do.Event("PodCreated", f"created {params.name}"))
        return body

    async def _store_revision(self, revision: Revision) -> None:
        kube, store, stored = self._deps.kube, self._deps.cache.revisions, self._snapshot.revisions
        with self._recording_rejection(kinds.REVISIONS, "ControllerRevision"):
            number = 1 + max((each["revision"] for each in stored), default=0)
            body = controller_revision(self._owner, fresh_name(self._owner.name), revision, number)
            store.put(await kube.create(kinds.REVISIONS, body))
            # One that serves again gets a new number, as in a Deployment.
            others = [each for each in stored if revision_of(each) != revision]
            kept = others[-(KEPT_REVISIONS - 1) :]
            for body in (each for each in stored if each not in kept):
                await kube.delete(kinds.REVISIONS, body)
                store.remove(body)

    async def _ensure_needs(self, params: PodParams, manifest: Json, leader_uid: str) -> None:
        """Created blind: the operator may not read Secrets outside its own namespace."""
        if params.leads and (runtime := runtime_of(params.revision)):
            secret = runtime_token.secret(self._owner, runtime, secrets.token_hex())
            await self._ensure(kinds.SECRETS, secret)
        if template := claims.template(self._owner, params.revision):
            absent = "gpu.deviceClassName needs the DRA API of Kubernetes 1.34 or later"
            await self._ensure(kinds.CLAIM_TEMPLATES, template, absent)
        if params.node_rank and (pod_group := group.pod_group(manifest, params, leader_uid)):
            absent = (
                "schedulerName is volcano, but the cluster has no PodGroup API: install Volcano"
            )
            await self._ensure(kinds.POD_GROUPS, pod_group, absent)

    async def _ensure(self, kind: Kind, body: Json, if_the_api_is_absent: str = "") -> None:
        try:
            await self._deps.kube.create(kind, body)
        except KubeError as error:
            if error.status == HTTPStatus.NOT_FOUND and if_the_api_is_absent:
                raise KubeError(if_the_api_is_absent, HTTPStatus.UNPROCESSABLE_ENTITY) from error
            if error.status != HTTPStatus.CONFLICT:
                raise

    async def _apply(self, kind: Kind, wanted: Json) -> None:
        kube = self._deps.kube
        with self._recording_rejection(kind, wanted["kind"]):
            if old := self._snapshot.children.get(kind):
                body = await kube.replace(kind, {**old, "spec": old["spec"] | wanted["spec"]})
            else:
                body = await kube.create(kind, wanted)
        self._deps.cache.store_of(kind).put(body)

    async def _delete(self, kind: Kind) -> None:
        await self._deps.kube.delete(kind, self._snapshot.children[kind])
        self._deps.cache.store_of(kind).remove(self._snapshot.children[kind])

    @contextmanager
    def _recording_rejection(
        self, subject: Subject, noun: str, pod_name: str = ""
    ) -> Iterator[None]:
        is_new_child = subject in kinds.CHILDREN and subject not in self._snapshot.children
        try:
            yield
        except KubeError as error:
            if error.is_refusal:
                # Each try has a new name, which would rewrite the status every time.
                message = str(error).replace(f'"{pod_name}"', f'"{self._owner.name}-..."')
                self._reject(subject, f"{noun}Rejected", redacted(message))
            elif error.status == HTTPStatus.CONFLICT and is_new_child:
                assert isinstance(subject, Kind)
                name = self._owner.name + kinds.CHILDREN[subject]
                message = f"{noun} {name} is not ours: delete it, or use another name"
                self._reject(subject, f"{noun}Conflict", message)
            raise
        self._deps.rejections.clear(self._key, subject)

    def _reject(self, subject: Subject, reason: str, message: str) -> None:
        problem = Problem(reason, message[: events.MAX_MESSAGE])
        self._deps.rejections.add(self._key, subject, Rejection(problem, self._now))


def fresh_name(prefix: str) -> str:
    # Never reused: the kubelet lists devices by a pod's name, not its UID.
    return f"{prefix}-{''.join(secrets.choice(_NAME_LETTERS) for _ in range(5))}"


def new_leader(
    owner: Owner, revision: Revision, settings: PodSettings, public_key: str, suffix: str = ""
) -> PodParams:
    name = fresh_name(owner.name + suffix)
    image = pod.engine_image(revision, settings)
    return PodParams(owner, revision, name, name, image, secrets.token_urlsafe(), public_key)


def new_follower(
    owner: Owner, leader: Json, revision: Revision, node_rank: int, public_key: str
) -> PodParams:
    """Made like its leader, whatever the defaults are now: the runtime's versions must match."""
    spec, engine = leader["spec"], leader["metadata"]["name"]
    sidecar_env = _named(spec["initContainers"], names.SIDECAR_CONTAINER)["env"]
    config = SidecarConfig.model_validate_json(_named(sidecar_env, sidecar.CONFIG_ENV)["value"])
    return PodParams(
        owner=owner,
        revision=revision,
        name=f"{engine}-{node_rank}" if node_rank else fresh_name(engine),
        engine=engine,
        image=_named(spec["containers"], names.ENGINE_CONTAINER)["image"],
        hook_token=config.hook_token,
        public_key=public_key,
        leader_ip=None if node_rank else leader["status"]["podIP"],
        node_rank=node_rank,
    )


def _named(items: list[Json], name: str) -> Json:
    return next(item for item in items if item["name"] == name)
