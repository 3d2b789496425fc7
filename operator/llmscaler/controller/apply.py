"""Carries out a plan. What each write returns goes into the cache, so the next plan sees it."""

import logging
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

import yaml

from llmscaler.api import names
from llmscaler.api.base import Json
from llmscaler.api.explanation import Explanation
from llmscaler.api.redaction import redacted
from llmscaler.controller import events
from llmscaler.controller.create import Creator
from llmscaler.controller.dependencies import Dependencies
from llmscaler.controller.observe import Snapshot
from llmscaler.controller.sources.sidecars import SidecarError
from llmscaler.kube import kinds
from llmscaler.kube.client import MERGE, STRATEGIC, KubeError
from llmscaler.kube.store import key_of
from llmscaler.manifests.params import Owner
from llmscaler.manifests.pod import grace_seconds
from llmscaler.plan import actions as do
from llmscaler.state.world import Pod

log = logging.getLogger(__name__)


@dataclass
class Applier:
    """One plan being applied to the snapshot that it was made from."""

    means: Dependencies
    seen: Snapshot
    now: datetime

    async def run(self, plan: do.Plan) -> bool:
        """Whether every action succeeded."""
        succeeded, subject = True, f"{self.seen.world.namespace}/{self.seen.world.name}"
        for action in plan.actions:
            try:
                await self._act(action)
            except (KubeError, SidecarError) as error:
                succeeded = False
                routine = isinstance(error, KubeError) and error.stale
                level = logging.DEBUG if routine else logging.WARNING
                cause = redacted(str(error))
                log.log(level, "%s: %s failed: %s", subject, type(action).__name__, cause)
        return succeeded

    async def _act(self, action: do.Action) -> None:  # noqa: C901 (one flat case per action)
        means, world = self.means, self.seen.world
        match action:
            case do.WriteStatus(status):
                assert self.seen.deployment
                body = {**self.seen.deployment, "status": status.to_dict()}
                means.cache.deployments.put(
                    await means.kube.replace(kinds.DEPLOYMENTS, body, "status")
                )
            case do.Scale():
                await self._scale(action)
            case do.Record():
                await self._record(action)
            case do.TrustKey(pod):
                await self._annotate(pod, names.PUBLIC_KEY_ANNOTATION, means.signer.public_pem)
            case do.Explain(pod, explanation):
                await self._annotate(pod, names.EXPLANATION_ANNOTATION, _as_yaml(explanation))
            case do.AddFinalizer(pod):
                finalizers = self.seen.pods[pod.name]["metadata"].get("finalizers", [])
                await self._patch(pod, {"metadata": {"finalizers": [*finalizers, names.FINALIZER]}})
            case do.SetMembers(router, roster):
                means.routers.set_members((world.namespace, world.name), router, roster)
            case do.SendIntent(pod):
                await means.sidecars.send(
                    (world.namespace, world.name), pod.uid, pod.progress.intent
                )
            case do.SetGate():
                await self._set_gate(action)
            case do.DeletePod(pod, event):
                # The pod's own grace period is for the times that it was made with.
                grace = grace_seconds(pod.settings) if pod.progress.intent.settings else None
                body = await means.kube.delete(kinds.PODS, self.seen.pods[pod.name], grace)
                means.cache.pods.put(body)
                await self._publish(pod, event)
            case do.ReadGpus(node, resource):
                means.evidence.refresh(node, resource)
            case do.TaintNode(node, leaks, leaker):
                await means.quarantine.taint(node, leaks, leaker, (world.namespace, world.name))
            case do.RemoveFinalizer():
                await self._remove_finalizer(action)
            case _:
                await self._creator.act(action)

    @property
    def _owner(self) -> Owner:
        assert self.seen.deployment
        world = self.seen.world
        return Owner(world.namespace, world.name, self.seen.deployment["metadata"]["uid"])

    @cached_property
    def _creator(self) -> Creator:
        return Creator(self.means, self.seen, self._owner, self.now)

    async def _remove_finalizer(self, action: do.RemoveFinalizer) -> None:
        pod = action.pod
        try:
            await self._publish(pod, action.verdict, once_for=pod.uid)
        except KubeError as error:
            if action.needs_event:
                raise
            log.warning("%s goes without its Event: %s", pod.name, error)
        finalizers = self.seen.pods[pod.name]["metadata"]["finalizers"]
        others = [each for each in finalizers if each != names.FINALIZER]
        await self._patch(pod, {"metadata": {"finalizers": others}})

    async def _publish(self, pod: Pod, event: do.Event | None, once_for: str | None = None) -> None:
        # Through the pod's own reference, which still names a deployment that is gone.
        for owner in self.seen.pods[pod.name]["metadata"].get("ownerReferences", []):
            if event and owner["kind"] == names.KIND:
                about = Owner(self.seen.world.namespace, owner["name"], owner["uid"])
                await events.publish(self.means.kube, about, event, once_for)

    async def _patch(
        self, pod: Pod, patch: Json, subresource: str = "", style: str = MERGE
    ) -> None:
        seen = self.seen.pods[pod.name]
        self.means.cache.pods.put(
            await self.means.kube.patch(kinds.PODS, seen, patch, subresource, style)
        )

    async def _annotate(self, pod: Pod, name: str, value: str | None) -> None:
        await self._patch(pod, {"metadata": {"annotations": {name: value}}})

    async def _record(self, action: do.Record) -> None:
        annotations: Json = {names.PROGRESS_ANNOTATION: action.progress.to_json()}
        if (protects := action.progress.do_not_disrupt) != action.pod.progress.do_not_disrupt:
            annotations[names.DO_NOT_DISRUPT_ANNOTATION] = "true" if protects else None
        if action.closes_gate:
            await self._close_gate(action.pod, annotations)
        else:
            await self._patch(action.pod, {"metadata": {"annotations": annotations}})
        await self._publish(action.pod, action.event)

    async def _close_gate(self, pod: Pod, annotations: Json) -> None:
        try:
            await self._set_gate(
                do.SetGate(pod, open=False, reason="Draining"), annotations=annotations
            )
        except KubeError:
            self.means.cache.in_doubt.add((self.seen.world.namespace, self.seen.world.name))
            raise

    async def _set_gate(self, action: do.SetGate, **metadata: Json) -> None:
        """A pod's status subresource takes labels and annotations too."""
        if action.pod.leads:
            service = self.seen.world.name if action.open else None
            metadata["labels"] = {names.SERVICE_LABEL: service}
        condition = {
            "type": names.GATE,
            "status": str(action.open),
            "reason": action.reason,
            "lastTransitionTime": self.now.isoformat(timespec="seconds"),
        }
        # A strategic merge writes our condition alone. Ready belongs to the kubelet.
        patch = {"status": {"conditions": [condition]}, "metadata": metadata}
        await self._patch(action.pod, patch, "status", STRATEGIC)

    async def _scale(self, action: do.Scale) -> None:
        assert self.seen.deployment
        kube, store, decision = self.means.kube, self.means.cache.deployments, action.decision
        # Our own status write has moved the version on. Anyone else's spec voids the decision.
        body = store.get(key_of(self.seen.deployment))
        if body is None or body["spec"] != self.seen.deployment["spec"]:
            return
        patch = {"spec": {"replicas": decision.to_replicas}}
        scale = await kube.patch(kinds.DEPLOYMENTS, body, patch, "scale")
        reason = "ScaledUp" if decision.to_replicas > decision.from_replicas else "ScaledDown"
        message = f"from {decision.from_replicas} to {decision.to_replicas}: {decision.reason}"
        recorded = {
            **body,
            "metadata": body["metadata"]
            | {"resourceVersion": scale["metadata"]["resourceVersion"]},
            "status": body["status"] | {"autoscaling": action.memory.to_dict()},
        }
        try:
            store.put(await kube.replace(kinds.DEPLOYMENTS, recorded, "status"))
        finally:
            await events.publish(kube, self._owner, do.Event(reason, message))


def _as_yaml(explanation: Explanation | None) -> str | None:
    """`kubectl describe` shows this line by line, where it would cut JSON short."""
    if explanation is None:
        return None
    return yaml.safe_dump(explanation.to_dict(), sort_keys=False, width=100)
