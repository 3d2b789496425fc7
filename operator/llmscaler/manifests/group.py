"""What the pods of an engine with several `nodes` have besides: to start, and to be scheduled."""

from llmscaler.api import names
from llmscaler.api.base import Json
from llmscaler.manifests import env
from llmscaler.manifests.merge import merge
from llmscaler.manifests.params import PodParams

LEADER_IP_FIELD = f"metadata.annotations['{names.LEADER_IP_ANNOTATION}']"
_VOLCANO_GROUP = "scheduling.k8s.io/group-name"
_VOLCANO_QUEUE = "scheduling.volcano.sh/queue-name"


def variables(params: PodParams) -> list[Json]:
    if params.revision.nodes == 1:
        return []
    values = {names.NODES_ENV: params.revision.nodes, names.NODE_RANK_ENV: params.node_rank}
    return [
        *env.plain({name: str(value) for name, value in values.items()}),
        env.from_field(names.LEADER_IP_ENV, LEADER_IP_FIELD),
    ]


def as_member(pod: Json, params: PodParams) -> Json:
    if params.revision.nodes == 1:
        return pod
    annotations = {
        "kueue.x-k8s.io/pod-group-total-count": str(params.revision.nodes),
        # No member is ever replaced. Kueue would wait for that, and keep its finalizers.
        "kueue.x-k8s.io/retriable-in-group": "false",
        **({_VOLCANO_GROUP: params.engine} if _is_for_volcano(pod) else {}),
    }
    labels = {"kueue.x-k8s.io/pod-group-name": params.engine}
    pod = merge(pod, {"metadata": {"labels": labels, "annotations": annotations}})
    pod = _appended(pod, {"name": names.SCHEDULING_GATE}, "spec", "schedulingGates")
    if key := params.revision.engine.topology_key:
        peers = {"matchLabels": {names.ENGINE_LABEL: params.engine}}
        required = "requiredDuringSchedulingIgnoredDuringExecution"
        term = {"topologyKey": key, "labelSelector": peers}
        pod = _appended(pod, term, "spec", "affinity", "podAffinity", required)
    return pod


def pod_group(pod: Json, params: PodParams, leader_uid: str) -> Json | None:
    """Volcano's, if that schedules the pod. It goes with the leader."""
    if not _is_for_volcano(pod):
        return None
    revision = params.revision
    owner = {"apiVersion": "v1", "kind": "Pod", "name": params.engine, "uid": leader_uid}
    spec = {
        "minMember": revision.nodes,
        "minResources": {revision.gpu.resource: params.gpu_limit * revision.nodes or None},
        "queue": pod["metadata"]["annotations"].get(_VOLCANO_QUEUE),
        "priorityClassName": pod["spec"].get("priorityClassName"),
    }
    return {
        "apiVersion": "scheduling.volcano.sh/v1beta1",
        "kind": "PodGroup",
        "metadata": params.owner.metadata(params.engine) | {"ownerReferences": [owner]},
        "spec": merge({}, spec),
    }


def _is_for_volcano(pod: Json) -> bool:
    return bool(pod["spec"].get("schedulerName") == "volcano")


def _appended(body: Json, item: Json, name: str, *below: str) -> Json:
    """A template may hold anything. The API server refuses what makes no sense."""
    old = body.get(name, {} if below else [])
    if below and isinstance(old, dict):
        return body | {name: _appended(old, item, *below)}
    return body | {name: [*old, item]} if isinstance(old, list) and not below else body
