"""Adopts and releases, as a ReplicaSet does, and puts back the labels that we depend on."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from http import HTTPStatus

from llmscaler.api import names
from llmscaler.api.base import Json
from llmscaler.controller import events
from llmscaler.controller.cluster.cache import Cache
from llmscaler.kube import kinds
from llmscaler.kube.client import Kube, KubeError, or_none
from llmscaler.kube.kinds import Kind
from llmscaler.kube.objects import deployment_of, proxy_label
from llmscaler.kube.store import Key
from llmscaler.manifests.params import Owner
from llmscaler.plan.actions import Event
from llmscaler.protocol.topology import topology_of
from llmscaler.state import parse

log = logging.getLogger(__name__)


@dataclass
class OwnerRefManager:
    """Serves one reconcile."""

    kube: Kube
    cache: Cache
    key: Key
    _must_retry: bool = False

    async def claim(self) -> bool:
        """False if it must be tried again first, or a plan would replace pods that we have."""
        with self._noting_errors():
            await self._find_vanished_pods()
        for pod in self.cache.pods.group(self.key):
            with self._noting_errors():
                await self._claim_pod(await self._refreshed(pod))
        for kind in (kinds.SERVICES, kinds.PDBS, kinds.NETWORK_POLICIES, kinds.REVISIONS):
            for body in self.cache.stores[kind].group(self.key):
                with self._noting_errors():
                    if deployment_of(body) == self.key and await self._may_adopt(body):
                        await self._adopt(kind, body)
        return not self._must_retry

    @contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except KubeError as error:
            level = logging.DEBUG if error.stale else logging.WARNING
            log.log(level, "%s/%s: cannot claim an object: %s", *self.key, error)
            # Waiting for that would hold up every drain and repair.
            self._must_retry |= not (error.is_refusal or error.status == HTTPStatus.NOT_FOUND)

    async def _publish(self, owner: Owner, event: Event) -> None:
        with suppress(KubeError):
            await events.publish(self.kube, owner, event)

    @cached_property
    def _owner(self) -> Owner | None:
        body = self.cache.deployments.get(self.key)
        if body is None or "deletionTimestamp" in body["metadata"]:
            return None
        return Owner(*self.key, body["metadata"]["uid"])

    async def _find_vanished_pods(self) -> None:
        """The watch selects by a label, so it shows nothing of a pod that has lost that."""
        cache, key = self.cache, self.key
        deployment = cache.deployments.get(key)
        if key not in cache.vanished:
            # One may have left while no operator ran.
            engines = parse.stored_status(deployment or {}).engines
            cache.vanished[key] = {name for engine in engines for name in engine.pods}
        for name in sorted(cache.vanished[key]):
            if cache.pods.get((key[0], name)) is None:
                pod = await self._get(kinds.PODS, name)
                if pod and _is_held(pod):
                    await self._patch(kinds.PODS, pod, labels={names.PART_OF_LABEL: names.PART_OF})
            cache.vanished[key].discard(name)
        if not (deployment or cache.pods.group(key) or cache.vanished[key]):
            del cache.vanished[key]

    async def _refreshed(self, pod: Json) -> Json:
        """A namesake's pod may have been orphaned unseen, and we would replace it."""
        owner, metadata = self._owner, pod["metadata"]
        is_a_namesakes = owner and _is_held(pod) and not parse.owned_by(pod, owner.uid)
        if not is_a_namesakes or "deletionTimestamp" in metadata:
            return pod
        if live := await self._get(kinds.PODS, metadata["name"]):
            self.cache.pods.put(live)
        return live or pod

    async def _claim_pod(self, pod: Json) -> None:
        metadata, owner = pod["metadata"], self._owner
        labels = metadata.get("labels", {})
        selector = proxy_label(pod) or names.DEPLOYMENT_LABEL
        matches = labels.get(selector) == self.key[1]
        if owner and parse.owned_by(pod, owner.uid):
            # One pod cannot leave an engine that has several, and a deleted one must be drained.
            stays = proxy_label(pod) or "deletionTimestamp" in metadata
            if not (matches or stays or topology_of(parse.revision_of(pod)).has_followers):
                await self._release(pod)
                message = f"{metadata['name']} no longer has its label {selector}, and is replaced"
                await self._publish(owner, Event("PodReleased", message))
            elif edits := {k: v for k, v in _labels(pod, owner).items() if labels.get(k) != v}:
                await self._patch(kinds.PODS, pod, labels=edits)
        elif not (matches or _has_a_controller(pod)):
            await self._release(pod)
        elif owner and parse.revision_of(pod).model and await self._may_adopt(pod):
            await self._claim_pod(await self._adopt(kinds.PODS, pod))
            event = Event("PodAdopted", f"adopted {metadata['name']}")
            await self._publish(owner, event)

    async def _may_adopt(self, body: Json) -> bool:
        if self._owner is None or _has_a_controller(body):
            return False
        # The cache may not yet show the deletion that orphaned it, which would then take it along.
        live = await self._get(kinds.LLM_DEPLOYMENTS, self.key[1])
        metadata = live["metadata"] if live else {}
        return metadata.get("uid") == self._owner.uid and "deletionTimestamp" not in metadata

    async def _adopt(self, kind: Kind, body: Json) -> Json:
        assert self._owner
        owners = [*body["metadata"].get("ownerReferences", []), self._owner.controller]
        return await self._patch(kind, body, ownerReferences=owners)

    async def _release(self, pod: Json) -> None:
        metadata = pod["metadata"]
        await self._patch(
            kinds.PODS,
            pod,
            ownerReferences=[
                o for o in metadata.get("ownerReferences", []) if o["kind"] != names.KIND
            ],
            finalizers=[each for each in metadata.get("finalizers", []) if each != names.FINALIZER],
            # Nothing would drain it.
            labels={names.SERVICE_LABEL: None},
        )

    async def _patch(self, kind: Kind, body: Json, **metadata: object) -> Json:
        patched = await self.kube.patch(kind, body, {"metadata": metadata})
        self.cache.stores[kind].put(patched)
        return patched

    async def _get(self, kind: Kind, name: str) -> Json | None:
        return await or_none(self.kube.get(kind, self.key[0], name))


def _has_a_controller(body: Json) -> bool:
    return any(each.get("controller") for each in body["metadata"].get("ownerReferences", []))


def _is_held(pod: Json) -> bool:
    metadata = pod["metadata"]
    owned = any(each["kind"] == names.KIND for each in metadata.get("ownerReferences", []))
    return owned or names.FINALIZER in metadata.get("finalizers", [])


def _labels(pod: Json, owner: Owner) -> dict[str, str | None]:
    """Those that it should have. None is for one that it should not."""
    name, gate = pod["metadata"]["name"], parse.gate_of(pod)
    labels: dict[str, str | None] = {names.MEMBER_LABEL: owner.name}
    if label := proxy_label(pod):
        return labels | {label: owner.name, names.SERVICE_LABEL: owner.name if gate else None}
    if parse.revision_of(pod).nodes > 1:
        leads = parse.node_rank_of(pod) == 0
    else:
        leads = names.LEADER_IP_ANNOTATION not in pod["metadata"].get("annotations", {})
    labels |= {
        names.DEPLOYMENT_LABEL: owner.name,
        names.ENGINE_LABEL: name if leads else name.rpartition("-")[0],
    }
    labels[names.ROLE_LABEL] = "leader" if leads else "follower"
    in_service = leads and gate is not False and not parse.progress_of(pod).behind_balancers
    return labels | {names.SERVICE_LABEL: owner.name if in_service else None}
