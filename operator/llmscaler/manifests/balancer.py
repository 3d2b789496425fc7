"""The pods that queue requests: balancers, and the activator that does so only at zero."""

from llmscaler.api import names
from llmscaler.api.base import Json
from llmscaler.api.sidecar import SidecarConfig
from llmscaler.engines import ENGINES
from llmscaler.manifests import sidecar_container
from llmscaler.manifests.merge import merge
from llmscaler.manifests.params import PodParams, PodSettings
from llmscaler.manifests.pod import GRACE_MARGIN_SECONDS

PROGRESS_FOLDER, API_KEY_FOLDER = "/etc/llmscaler-progress", "/etc/llmscaler-api-key"
# With any of these, it would be taken for an engine or be sent requests too soon.
_ENGINE_LABELS = (names.DEPLOYMENT_LABEL, names.ENGINE_LABEL, names.ROLE_LABEL, names.SERVICE_LABEL)
# A balancer takes its open replies with it, so it keeps off these nodes where there are others.
_SPOT_LABELS = {
    "karpenter.sh/capacity-type": "spot",
    "eks.amazonaws.com/capacityType": "SPOT",
    "cloud.google.com/gke-spot": "true",
    "cloud.google.com/gke-preemptible": "true",
    "kubernetes.azure.com/scalesetpriority": "spot",
}


def pod(params: PodParams, settings: PodSettings) -> Json:
    name, revision = names.BALANCER_CONTAINER, params.revision
    labels = {names.BALANCER_LABEL: params.owner.name}
    spread = {
        "topologyKey": "kubernetes.io/hostname",
        "maxSkew": 1,
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": labels},
    }
    not_spot = [{"key": k, "operator": "NotIn", "values": [v]} for k, v in _SPOT_LABELS.items()]
    preferred = [{"weight": 100, "preference": {"matchExpressions": not_spot}}]
    placement = {
        "topologySpreadConstraints": [spread],
        "affinity": {
            "nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}
        },
    }
    body = merge(_defaults(name, settings), {"spec": placement})
    body = merge(merge(body, _inherited(settings.template)), revision.pod_template or {})
    config = sidecar_container.config(params, "Balancer")
    if key := revision.engine.api_key_secret_ref:
        # If it is missing, the engines' pods say so.
        secret = {
            "secretName": key.name,
            "items": [{"key": key.key, "path": "key"}],
            "optional": True,
        }
        body = merge(body, _mounting(name, API_KEY_FOLDER, {"secret": secret}))
        config = config.model_copy(update={"api_key_path": f"{API_KEY_FOLDER}/key"})
    return _with_essentials(body, params, name, labels, config)


def activator_pod(params: PodParams, settings: PodSettings) -> Json:
    name, revision = names.ACTIVATOR_CONTAINER, params.revision
    inherited = _inherited(merge(settings.template, revision.pod_template or {}))
    served_model = ENGINES[revision.engine.type].served_models(revision)[0]
    config = sidecar_container.config(params, "Activator")
    config = config.model_copy(update={"served_model": served_model})
    labels = {names.ACTIVATOR_LABEL: params.owner.name}
    return _with_essentials(
        merge(_defaults(name, settings), inherited), params, name, labels, config
    )


def _defaults(name: str, settings: PodSettings) -> Json:
    return {
        "spec": {
            "containers": [sidecar_container.defaults(settings, name)],
            "imagePullSecrets": settings.image_pull_secrets,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
        }
    }


def _with_essentials(
    body: Json, params: PodParams, name: str, labels: dict[str, str], config: SidecarConfig
) -> Json:
    config = config.model_copy(update={"progress_path": f"{PROGRESS_FOLDER}/progress.json"})
    container = {
        **sidecar_container.listening(),
        "name": name,
        "command": ["llmscaler", name],
        "args": None,
        "env": sidecar_container.identity_env(config),
        "volumeMounts": [sidecar_container.KEY_MOUNT],
        "lifecycle": {"preStop": sidecar_container.pre_stop_hook(params)},
    }
    grace_seconds = params.revision.drain.total_seconds + GRACE_MARGIN_SECONDS
    ours = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": params.metadata(labels),
        "spec": {
            "containers": [container],
            "volumes": [sidecar_container.key_volume(params)],
            "readinessGates": [{"conditionType": names.GATE}],
            "restartPolicy": "Always",
            "terminationGracePeriodSeconds": grace_seconds,
            # As PID 1 it would drop a SIGTERM that came while it was starting.
            "shareProcessNamespace": True,
        },
    }
    progress = {"fieldPath": f"metadata.annotations['{names.PROGRESS_ANNOTATION}']"}
    source = {"downwardAPI": {"items": [{"path": "progress.json", "fieldRef": progress}]}}
    body = merge(body, {"metadata": {"labels": dict.fromkeys(_ENGINE_LABELS)}})
    return merge(merge(body, ours), _mounting(name, PROGRESS_FOLDER, source))


def _mounting(container: str, folder: str, source: Json) -> Json:
    name = folder.removeprefix("/etc/")
    mount = {"name": name, "mountPath": folder, "readOnly": True}
    containers = [{"name": container, "volumeMounts": [mount]}]
    return {"spec": {"containers": containers, "volumes": [{"name": name, **source}]}}


def _inherited(template: Json) -> Json:
    """What policies, registries and taints go by. The rest would tie it to a GPU node."""
    sections = {
        "metadata": ("labels",),
        "spec": ("imagePullSecrets", "tolerations", "priorityClassName"),
    }
    return {
        name: {field: section[field] for field in fields if field in section}
        for name, fields in sections.items()
        if isinstance(section := template.get(name), dict)
    }
