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
from llmscaler.controller import create, events
from llmscaler.controller.dependencies import Dependencies
from llmscaler.controller.observe import Snapshot
from llmscaler.kube import kinds
from llmscaler.kube.client import KubeError
from llmscaler.kube.kinds import Kind
from llmscaler.manifests import activator, pdb, pod, ray_token, service
from llmscaler.manifests.host_access import refusal
from llmscaler.manifests.network_policy import network_policy
from llmscaler.manifests.params import Owner, PodParams, PodSettings
from llmscaler.manifests.revision import controller_revision
from llmscaler.plan import actions as do
from llmscaler.state.world import Pod, Problem, Rejection, digest

Creation = (
    do.CreateLeader
    | do.CreateFollower
    | do.CreateActivator
    | do.KeepRevision
    | do.ApplyService
    | do.DeleteService
    | do.ApplyPolicy
    | do.DeletePolicy
    | do.ApplyBudget
)

_NAMESAKES = {kinds.SERVICES, kinds.BUDGETS, kinds.POLICIES}


class Creator:
    def __init__(self, means: Dependencies, seen: Snapshot, owner: Owner, now: datetime) -> None:
        self._now = now
        self._means = means
        self._seen = seen
        self._owner = owner
        # The digests of the revisions whose last pod could not be made.
        self._failed: set[str] = set()

    async def act(self, action: Creation) -> None:
        settings = self._means.settings
        match action:
            case do.ApplyService(port):
                await self._apply(kinds.SERVICES, service.service(self._owner, port))
            case do.DeleteService():
                await self._delete(kinds.SERVICES)
            case do.ApplyPolicy():
                deployment = self._seen.world.deployment
                assert deployment
                assert deployment.spec
                policy = network_policy(self._owner, deployment.spec.network_policy)
                await self._apply(kinds.POLICIES, policy)
            case do.DeletePolicy():
                await self._delete(kinds.POLICIES)
            case do.ApplyBudget(min_available):
                await self._apply(kinds.BUDGETS, pdb.budget(self._owner, min_available))
            case do.KeepRevision(revision):
                await self._keep(revision)
            case do.CreateLeader(revision):
                member = self._leader(revision)
                await self._create(member, pod.pod(member, settings))
            case do.CreateFollower(leader):
                body, key = self._seen.pods[leader.name], self._means.signer.public_pem
                member = create.new_follower(self._owner, leader, body, key)
                await self._create(member, pod.pod(member, settings))
            case do.CreateActivator(revision):
                member = self._leader(revision, "-activator")
                await self._create(member, activator.pod(member, settings))

    def _leader(self, revision: Revision, suffix: str = "") -> PodParams:
        settings, key = self._means.settings, self._means.signer.public_pem
        return create.new_leader(self._owner, revision, settings, key, suffix)

    async def _create(self, member: PodParams, manifest: Json) -> None:
        kube, batch = self._means.kube, digest(member.revision)
        # The rest of a batch would fail in the same way.
        if batch in self._failed:
            return
        self._failed.add(batch)
        # A stored revision has not passed the check that the spec has.
        if message := refusal(member.revision.pod_template, self._means.settings):
            self._reject(batch, "HostAccessRefused", message)
            return
        with self._noting_refusal(batch, "Pod", member.name):
            if member.revision.elastic and member.leads:
                await self._ensure_ray_token()
            self._means.cache.pods.put(await kube.create(kinds.PODS, manifest))
        self._failed.remove(batch)
        await events.publish(kube, self._owner, do.Event("PodCreated", f"created {member.name}"))

    async def _keep(self, revision: Revision) -> None:
        kube, store, outdated = self._means.kube, self._means.cache.revisions, self._seen.revisions
        with self._noting_refusal(kinds.REVISIONS, "ControllerRevision"):
            if self._seen.world.revisions[-1:] == (revision,):
                outdated = outdated[:-1]
            else:
                number = 1 + max((each["revision"] for each in outdated), default=0)
                name = create.fresh_name(self._owner.name)
                body = controller_revision(self._owner, name, revision, number)
                store.put(await kube.create(kinds.REVISIONS, body))
            for body in outdated:
                await kube.delete(kinds.REVISIONS, body)
                store.remove(body)

    async def _ensure_ray_token(self) -> None:
        """Created blind: the operator may not read Secrets outside its own namespace."""
        secret = ray_token.secret(self._owner, secrets.token_hex())
        try:
            await self._means.kube.create(kinds.SECRETS, secret)
        except KubeError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise

    async def _apply(self, kind: Kind, wanted: Json) -> None:
        kube = self._means.kube
        with self._noting_refusal(kind, wanted["kind"]):
            if seen := self._seen.namesakes.get(kind):
                body = await kube.replace(kind, {**seen, "spec": seen["spec"] | wanted["spec"]})
            else:
                body = await kube.create(kind, wanted)
        self._means.cache.stores[kind].put(body)

    async def _delete(self, kind: Kind) -> None:
        await self._means.kube.delete(kind, self._seen.namesakes[kind])
        self._means.cache.stores[kind].remove(self._seen.namesakes[kind])

    @contextmanager
    def _noting_refusal(self, kind: Kind | str, noun: str, pod_name: str = "") -> Iterator[None]:
        try:
            yield
        except KubeError as error:
            if error.is_refusal:
                # Each try has a new name, which would rewrite the status every time.
                message = str(error).replace(f'"{pod_name}"', f'"{self._owner.name}-..."')
                self._reject(kind, f"{noun}Rejected", redacted(message))
            elif error.status == HTTPStatus.CONFLICT and kind in _NAMESAKES - {
                *self._seen.namesakes
            }:
                message = f"{noun} {self._owner.name} is not ours: delete it, or use another name"
                self._reject(kind, f"{noun}Conflict", message)
            raise
        self._seen.rejections.pop(kind, None)

    def _reject(self, kind: Kind | str, reason: str, message: str) -> None:
        trouble = Problem(reason, message[: events.MAX_MESSAGE])
        self._seen.rejections[kind] = Rejection(trouble, self._now)


_NAME_LETTERS = "bcdfghjklmnpqrstvwxz2456789"


def fresh_name(prefix: str) -> str:
    # Never reused: the kubelet lists devices by a pod's name, not its UID.
    return f"{prefix}-{''.join(secrets.choice(_NAME_LETTERS) for _ in range(5))}"


def new_leader(
    owner: Owner, revision: Revision, settings: PodSettings, public_key: str, suffix: str = ""
) -> PodParams:
    name = fresh_name(owner.name + suffix)
    image = pod.engine_image(revision, settings)
    return PodParams(owner, revision, name, name, image, secrets.token_urlsafe(), public_key)


def new_follower(owner: Owner, leader: Pod, leader_body: Json, public_key: str) -> PodParams:
    """Made like its leader, whatever the defaults are by now: Ray's versions must match."""
    spec = leader_body["spec"]
    sidecar_env = _named(spec["initContainers"], names.SIDECAR_CONTAINER)["env"]
    config = SidecarConfig.model_validate_json(_named(sidecar_env, sidecar.CONFIG_ENV)["value"])
    return PodParams(
        owner=owner,
        revision=leader.revision,
        name=fresh_name(leader.name),
        engine=leader.name,
        image=_named(spec["containers"], names.ENGINE_CONTAINER)["image"],
        hook_token=config.hook_token,
        public_key=public_key,
        leader_ip=leader.ip,
    )


def _named(items: list[Json], name: str) -> Json:
    return next(item for item in items if item["name"] == name)
