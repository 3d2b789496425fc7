"""Reads API objects into the planner's types. Whatever they hold, it does not raise."""

from collections.abc import Callable
from datetime import datetime, timedelta
from functools import lru_cache

import yaml
from pydantic import ValidationError

from llmscaler.api import names
from llmscaler.api.base import Json, explain
from llmscaler.api.explanation import Explanation
from llmscaler.api.progress import Progress
from llmscaler.api.sidecar import SidecarState
from llmscaler.api.spec import LiveSettings, Revision, Spec
from llmscaler.api.status import Status
from llmscaler.kube.objects import has_ended
from llmscaler.state.pod_errors import engine_exit, problem_of
from llmscaler.state.stage import stage_of
from llmscaler.state.world import LLMDeployment, Node, Pod, Problem


def stored_status(body: Json) -> Status:
    try:
        return Status.model_validate(body.get("status", {}))
    except ValidationError:
        return Status()


def deployment(body: Json) -> LLMDeployment:
    generation, status = body["metadata"]["generation"], stored_status(body)
    try:
        spec = Spec.model_validate(body.get("spec"))
    except ValidationError as error:
        return LLMDeployment(
            generation, None, status, invalid=Problem("InvalidSpec", explain(error))
        )
    managers = {each.get("subresource") for each in body["metadata"].get("managedFields", [])}
    # A server-side apply that drops it leaves it to nobody, and /scale is then not recorded.
    was_dropped = not managers and bool(status.replicas_in_manifest) and spec.replicas == 1
    in_manifest = was_dropped or (bool(managers) and "scale" not in managers)
    return LLMDeployment(generation, spec, status, size_is_from_manifest=in_manifest)


def pod(
    body: Json,
    owner_uid: str | None,
    public_key: str,
    state: SidecarState | None,
    view_node: Callable[[str, str, list[Json] | None], Node],
) -> Pod:
    metadata, spec, status = body["metadata"], body["spec"], body.get("status", {})
    annotations = metadata.get("annotations", {})
    conditions = {each["type"]: each for each in status.get("conditions", [])}
    holds = {kind: each["status"] == "True" for kind, each in conditions.items()}
    revision = revision_of(body)
    node = spec.get("nodeName")
    return Pod(
        name=metadata["name"],
        uid=metadata["uid"],
        engine=metadata["labels"].get(names.ENGINE_LABEL, metadata["name"]),
        revision=revision,
        progress=progress_of(body),
        created=datetime.fromisoformat(metadata["creationTimestamp"]),
        initial_settings=_settings(annotations.get(names.REVISION_ANNOTATION, "")),
        owned=owned_by(body, owner_uid),
        trusts_our_key=annotations.get(names.PUBLIC_KEY_ANNOTATION) == public_key,
        node=view_node(node, revision.gpu.resource, _tolerations(spec, revision)) if node else None,
        admitted=_time(status.get("startTime")),
        ip=status.get("podIP"),
        leader_ip=annotations.get(names.LEADER_IP_ANNOTATION),
        node_rank=node_rank_of(body),
        gated={"name": names.SCHEDULING_GATE} in spec.get("schedulingGates", []),
        gate=holds.get(names.GATE),
        gate_changed=_time(conditions.get(names.GATE, {}).get("lastTransitionTime")),
        ready=holds.get("Ready", False),
        containers_ready=holds.get("ContainersReady", False),
        engine_started=names.GATE in holds or _engine_started(status),
        restarts=sum(
            each.get("restartCount", 0)
            for kind in ("containerStatuses", "initContainerStatuses")
            for each in status.get(kind, [])
        ),
        last_exit=engine_exit(status, spec) if revision.nodes > 1 else None,
        # A container keeps its restart count and its last exit long after it has recovered.
        problem=None if holds.get(names.GATE) and holds.get("Ready") else problem_of(status, spec),
        stage=None if holds.get("Ready") else stage_of(body),
        deadline=_time(metadata.get("deletionTimestamp")),
        grace=timedelta(seconds=metadata.get("deletionGracePeriodSeconds", 0)),
        ended=has_ended(body),
        end_message=status.get("message") or status.get("reason", "no reason was given"),
        finalizer=names.FINALIZER in metadata.get("finalizers", []),
        state=state,
        sidecar_started=_sidecar_started(status),
        do_not_disrupt=names.DO_NOT_DISRUPT_ANNOTATION in annotations,
        skips_hold=annotations.get(names.SKIP_HOLD_ANNOTATION, "").lower() == "true",
        explanation=_explanation(annotations.get(names.EXPLANATION_ANNOTATION, "")),
    )


def revision_of(body: Json) -> Revision:
    return _revision(body["metadata"].get("annotations", {}).get(names.REVISION_ANNOTATION, ""))


def node_rank_of(pod: Json) -> int:
    """From its name, which nobody can edit."""
    ending = pod["metadata"]["name"].rpartition("-")[2]
    is_member = revision_of(pod).nodes > 1
    return int(ending) if is_member and ending.isdigit() and len(ending) <= 2 else 0


def gate_of(pod: Json) -> bool | None:
    conditions = pod.get("status", {}).get("conditions", [])
    return next((c["status"] == "True" for c in conditions if c["type"] == names.GATE), None)


def engine_image(pod: Json) -> str | None:
    engines = (each for each in pod["spec"]["containers"] if each["name"] == names.ENGINE_CONTAINER)
    return next((each.get("image") for each in engines), None)


def progress_of(body: Json) -> Progress:
    return _progress(body["metadata"].get("annotations", {}).get(names.PROGRESS_ANNOTATION, "{}"))


def owned_by(body: Json, uid: str | None) -> bool:
    return any(owner["uid"] == uid for owner in body["metadata"].get("ownerReferences", []))


@lru_cache(maxsize=4096)
def _revision(annotation: str) -> Revision:
    """Read with today's defaults, as the spec is, so that a new field or default rolls nothing."""
    try:
        return Revision.model_validate_json(annotation)
    except ValidationError:
        # Equal to no spec, so the pod is replaced.
        return Revision(model="")


@lru_cache(maxsize=4096)
def _settings(revision: str) -> LiveSettings:
    return _revision(revision).settings


@lru_cache(maxsize=8192)
def _progress(annotation: str) -> Progress:
    try:
        return Progress.model_validate_json(annotation)
    except ValidationError:
        return Progress()


@lru_cache(maxsize=1024)
def _explanation(annotation: str) -> Explanation | None:
    try:
        return Explanation.model_validate(yaml.safe_load(annotation))
    # YAML raises a plain ValueError for a date that does not exist.
    except (ValueError, RecursionError, yaml.YAMLError):
        return None


def _tolerations(pod_spec: Json, revision: Revision) -> list[Json] | None:
    """None if it names its node, and so passes every taint."""
    template = (revision.pod_template or {}).get("spec")
    is_pinned = isinstance(template, dict) and template.get("nodeName")
    return None if is_pinned else pod_spec.get("tolerations", [])


def _engine_started(status: Json) -> bool:
    return any(
        container["name"] == names.ENGINE_CONTAINER and container.get("containerID")
        for container in status.get("containerStatuses", [])
    )


def _sidecar_started(status: Json) -> datetime | None:
    for each in status.get("initContainerStatuses", []) + status.get("containerStatuses", []):
        if each["name"] in names.OUR_CONTAINERS:
            return _time(each.get("state", {}).get("running", {}).get("startedAt"))
    return None


def _time(text: str | None) -> datetime | None:
    return datetime.fromisoformat(text) if text else None
