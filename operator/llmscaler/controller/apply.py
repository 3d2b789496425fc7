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
from llmscaler.kube.store import Key
from llmscaler.manifests.params import Owner
from llmscaler.manifests.pod import grace_seconds
from llmscaler.plan import actions as do
from llmscaler.state.world import Pod

log = logging.getLogger(__name__)


@dataclass
class Applier:
    """One plan being applied to the snapshot that it was made from."""

    deps: Dependencies
    snapshot: Snapshot
    now: datetime

    async def run(self, plan: do.Plan) -> bool:
        """Whether every action succeeded."""
        succeeded = True
        for action in plan.actions:
            try:
                await self._act(action)
            except (KubeError, SidecarError) as error:
                succeeded = False
                routine = isinstance(error, KubeError) and error.stale
                level = logging.DEBUG if routine else logging.WARNING
                cause = redacted(str(error))
                log.log(level, "%s/%s: %s failed: %s", *self._key, type(action).__name__, cause)
        return succeeded

    async def _act(self, action: do.Action) -> None:  # noqa: C901 (one flat case per action)
        deps = self.deps
        match action:
            case do.WriteStatus(status):
                assert self.snapshot.deployment
                body = {**self.snapshot.deployment, "status": status.to_dict()}
                deps.cache.deployments.put(
                    await deps.kube.replace(kinds.LLM_DEPLOYMENTS, body, "status")
                )
                await self._warn(status.warnings or [])
            case do.Scale():
                await self._scale(action)
            case do.Record():
                await self._record(action)
            case do.TrustKey(pod):
                await self._annotate(pod, names.PUBLIC_KEY_ANNOTATION, deps.signer.public_pem)
            case do.AllowScheduling(pod):
                gates = self.snapshot.pods[pod.name]["spec"]["schedulingGates"]
                others = [each for each in gates if each["name"] != names.SCHEDULING_GATE]
                await self._patch(pod, {"spec": {"schedulingGates": others}})
            case do.SetLeaderIp(pod, ip):
                await self._annotate(pod, names.LEADER_IP_ANNOTATION, ip)
            case do.Explain(pod, explanation):
                await self._annotate(pod, names.EXPLANATION_ANNOTATION, _as_yaml(explanation))
            case do.AddFinalizer(pod):
                finalizers = self.snapshot.pods[pod.name]["metadata"].get("finalizers", [])
                await self._patch(pod, {"metadata": {"finalizers": [*finalizers, names.FINALIZER]}})
            case do.SetMembers(router, members):
                deps.routers.set_members(self._key, router, members)
            case do.SendIntent(pod):
                await deps.sidecars.send(self._key, pod.uid, pod.progress.intent)
            case do.SetGate():
                await self._set_gate(action)
            case do.DeletePod(pod, event):
                # The pod's own grace period is for the times that it was made with.
                grace = grace_seconds(pod.settings) if pod.progress.intent.settings else None
                body = await deps.kube.delete(kinds.PODS, self.snapshot.pods[pod.name], grace)
                deps.cache.pods.put(body)
                await self._publish(pod, event)
            case do.ReadGpus(node, resource):
                deps.gpu_readers.refresh(node, resource)
            case do.TaintNode(node, leaks, leaker):
                await deps.taints.taint(node, leaks, leaker, self._key)
            case do.RemoveFinalizer():
                await self._remove_finalizer(action)
            case _:
                await self._creator.act(action)

    @property
    def _key(self) -> Key:
        return self.snapshot.world.namespace, self.snapshot.world.name

    @property
    def _owner(self) -> Owner:
        assert self.snapshot.deployment
        return Owner(*self._key, self.snapshot.deployment["metadata"]["uid"])

    @cached_property
    def _creator(self) -> Creator:
        return Creator(self.deps, self.snapshot, self._owner, self.now)

    async def _warn(self, warnings: list[str]) -> None:
        deployment = self.snapshot.world.deployment
        before = (deployment and deployment.status.warnings) or []
        for warning in (each for each in warnings if each not in before):
            event = do.Event("SpecWarning", warning, warning=True)
            await events.publish(self.deps.kube, self._owner, event)

    async def _remove_finalizer(self, action: do.RemoveFinalizer) -> None:
        pod = action.pod
        try:
            await self._publish(pod, action.verdict, once_for=pod.uid)
        except KubeError as error:
            if action.needs_event:
                raise
            log.warning("%s goes without its Event: %s", pod.name, error)
        finalizers = self.snapshot.pods[pod.name]["metadata"]["finalizers"]
        others = [each for each in finalizers if each != names.FINALIZER]
        await self._patch(pod, {"metadata": {"finalizers": others}})

    async def _publish(self, pod: Pod, event: do.Event | None, once_for: str | None = None) -> None:
        # Through the pod's own reference, which still names a deployment that is gone.
        for owner in self.snapshot.pods[pod.name]["metadata"].get("ownerReferences", []):
            if event and owner["kind"] == names.KIND:
                about = Owner(self.snapshot.world.namespace, owner["name"], owner["uid"])
                await events.publish(self.deps.kube, about, event, once_for)

    async def _patch(
        self, pod: Pod, patch: Json, subresource: str = "", style: str = MERGE
    ) -> None:
        body = self.snapshot.pods[pod.name]
        patched = await self.deps.kube.patch(kinds.PODS, body, patch, subresource, style)
        self.deps.cache.pods.put(patched)

    async def _annotate(self, pod: Pod, name: str, value: str | None) -> None:
        await self._patch(pod, {"metadata": {"annotations": {name: value}}})

    async def _record(self, action: do.Record) -> None:
        annotations: Json = {names.PROGRESS_ANNOTATION: action.progress.to_json()}
        if (protects := action.progress.do_not_disrupt) != action.pod.progress.do_not_disrupt:
            annotations[names.DO_NOT_DISRUPT_ANNOTATION] = "true" if protects else None
        metadata = {"annotations": annotations}
        if (behind := action.progress.behind_balancers) != action.pod.progress.behind_balancers:
            metadata["labels"] = self._service_label(not behind and action.pod.gate is not False)
        if action.closes_gate:
            await self._close_gate(action.pod, annotations)
        else:
            await self._patch(action.pod, {"metadata": metadata})
        await self._publish(action.pod, action.event)

    async def _close_gate(self, pod: Pod, annotations: Json) -> None:
        try:
            await self._set_gate(
                do.SetGate(pod, open=False, reason="Draining"), annotations=annotations
            )
        except KubeError:
            self.deps.cache.expectations.add(self._key)
            raise

    async def _set_gate(self, action: do.SetGate, **metadata: Json) -> None:
        """A pod's status subresource takes labels and annotations too."""
        if action.pod.leads:
            in_service = action.open and not action.pod.progress.behind_balancers
            metadata["labels"] = self._service_label(in_service)
        condition = {
            "type": names.GATE,
            "status": str(action.open),
            "reason": action.reason,
            "lastTransitionTime": self.now.isoformat(timespec="seconds"),
        }
        # A strategic merge writes our condition alone. Ready belongs to the kubelet.
        patch = {"status": {"conditions": [condition]}, "metadata": metadata}
        await self._patch(action.pod, patch, "status", STRATEGIC)

    def _service_label(self, in_service: bool) -> Json:
        return {names.SERVICE_LABEL: self.snapshot.world.name if in_service else None}

    async def _scale(self, action: do.Scale) -> None:
        assert self.snapshot.deployment
        kube, store, decision = self.deps.kube, self.deps.cache.deployments, action.decision
        # Our own status write has moved the version on. Anyone else's spec voids the decision.
        body = store.get(self._key)
        if body is None or body["spec"] != self.snapshot.deployment["spec"]:
            return
        patch = {"spec": {"replicas": decision.to_replicas}}
        scale = await kube.patch(kinds.LLM_DEPLOYMENTS, body, patch, "scale")
        reason = "ScaledUp" if decision.to_replicas > decision.from_replicas else "ScaledDown"
        message = f"from {decision.from_replicas} to {decision.to_replicas}: {decision.reason}"
        recorded = {
            **body,
            "metadata": body["metadata"]
            | {"resourceVersion": scale["metadata"]["resourceVersion"]},
            "status": body["status"] | {"autoscaling": action.memory.to_dict()},
        }
        try:
            store.put(await kube.replace(kinds.LLM_DEPLOYMENTS, recorded, "status"))
        finally:
            await events.publish(kube, self._owner, do.Event(reason, message))


def _as_yaml(explanation: Explanation | None) -> str | None:
    """`kubectl describe` shows this line by line, where it would cut JSON short."""
    if explanation is None:
        return None
    return yaml.safe_dump(explanation.to_dict(), sort_keys=False, width=100)
