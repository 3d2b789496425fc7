"""Makes the objects that a deployment owns, and remembers what the API server refuses."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from http import HTTPStatus

from llmscaler.api import names, sidecar
from llmscaler.api.base import Json
from llmscaler.api.redaction import redacted
from llmscaler.api.sidecar import SidecarConfig
from llmscaler.api.spec import Revision
from llmscaler.controller import events
from llmscaler.controller.dependencies import Dependencies
from llmscaler.controller.observe import Snapshot
from llmscaler.controller.rejections import Subject
from llmscaler.engines import runtime_of
from llmscaler.engines.runtimes.base import Runtime
from llmscaler.kube import kinds
from llmscaler.kube.client import KubeError
from llmscaler.kube.kinds import Kind
from llmscaler.manifests import balancer, group, pdb, pod, runtime_token, service
from llmscaler.manifests.host_access import refusal
from llmscaler.manifests.network_policy import network_policy
from llmscaler.manifests.params import Owner, PodParams, PodSettings
from llmscaler.manifests.revision import controller_revision
from llmscaler.plan import actions as do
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
        settings = self._deps.settings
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
                if body := await self._create(params, pod.pod(params, settings)):
                    for node_rank in range(1, revision.nodes):
                        await self._follow(body, revision, node_rank)
            case do.CreateFollower(leader, node_rank):
                await self._follow(self._snapshot.pods[leader.name], leader.revision, node_rank)
            case do.CreateActivator(revision):
                params = self._leader(revision, "-activator")
                await self._create(params, balancer.activator_pod(params, settings))
            case do.CreateBalancer(revision):
                params = self._leader(revision, "-balancer")
                await self._create(params, balancer.pod(params, settings))

    def _leader(self, revision: Revision, suffix: str = "") -> PodParams:
        settings, key = self._deps.settings, self._deps.signer.public_pem
        return new_leader(self._owner, revision, settings, key, suffix)

    async def _follow(self, leader: Json, revision: Revision, node_rank: int) -> None:
        key = self._deps.signer.public_pem
        params = new_follower(self._owner, leader, revision, node_rank, key)
        manifest = pod.pod(params, self._deps.settings)
        pod_group = node_rank and group.pod_group(manifest, params, leader["metadata"]["uid"])
        await self._create(params, manifest, pod_group or None)

    async def _create(
        self, params: PodParams, manifest: Json, pod_group: Json | None = None
    ) -> Json | None:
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
            if params.leads and (runtime := runtime_of(params.revision)):
                await self._ensure_token(runtime)
            if pod_group:
                await self._ensure_pod_group(pod_group)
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
        kube, store, outdated = (
            self._deps.kube,
            self._deps.cache.revisions,
            self._snapshot.revisions,
        )
        with self._recording_rejection(kinds.REVISIONS, "ControllerRevision"):
            if self._snapshot.world.revisions[-1:] == (revision,):
                outdated = outdated[:-1]
            else:
                number = 1 + max((each["revision"] for each in outdated), default=0)
                name = fresh_name(self._owner.name)
                body = controller_revision(self._owner, name, revision, number)
                store.put(await kube.create(kinds.REVISIONS, body))
            for body in outdated:
                await kube.delete(kinds.REVISIONS, body)
                store.remove(body)

    async def _ensure_token(self, runtime: Runtime) -> None:
        """Created blind: the operator may not read Secrets outside its own namespace."""
        secret = runtime_token.secret(self._owner, runtime, secrets.token_hex())
        await self._ensure(kinds.SECRETS, secret)

    async def _ensure_pod_group(self, body: Json) -> None:
        try:
            await self._ensure(kinds.POD_GROUPS, body)
        except KubeError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            message = (
                "schedulerName is volcano, but the cluster has no PodGroup API: install Volcano"
            )
            raise KubeError(message, HTTPStatus.UNPROCESSABLE_ENTITY) from error

    async def _ensure(self, kind: Kind, body: Json) -> None:
        try:
            await self._deps.kube.create(kind, body)
        except KubeError as error:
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
