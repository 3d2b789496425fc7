"""The pods that queue requests: balancers, and the activator that does so only at zero."""

from llmscaler.api import names
from llmscaler.api.base import Json
from llmscaler.api.sidecar import SidecarConfig, SidecarRole
from llmscaler.api.templates import inherited
from llmscaler.engines import ENGINES
from llmscaler.manifests import env, platforms, sidecar_container
from llmscaler.manifests.merge import merge
from llmscaler.manifests.params import PodParams, PodSettings
from llmscaler.manifests.pod import GRACE_MARGIN_SECONDS

PROGRESS_FOLDER = "/etc/llmscaler-progress"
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
        # With 1, the scheduler would weigh this as much as keeping off spot nodes.
        "maxSkew": 3,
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
    body = merge(_defaults(name, params, settings), {"spec": placement})
    body = merge(merge(body, inherited(settings.template)), revision.pod_template or {})
    return _with_essentials(body, params, name, labels, _config(params, "Balancer"))


def activator_pod(params: PodParams, settings: PodSettings) -> Json:
    name, revision = names.ACTIVATOR_CONTAINER, params.revision
    body = merge(_defaults(name, params, settings), inherited(settings.template))
    body = merge(body, revision.pod_template or {})
    served_model = ENGINES[revision.engine.type].served_models(revision)[0]
    config = _config(params, "Activator").model_copy(update={"served_model": served_model})
    labels = {names.ACTIVATOR_LABEL: params.owner.name}
    return _with_essentials(body, params, name, labels, config)


def _defaults(name: str, params: PodParams, settings: PodSettings) -> Json:
    return {
        **platforms.defaults(params),
        "spec": {
            "containers": [sidecar_container.defaults(settings, name)],
            "imagePullSecrets": settings.image_pull_secrets,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
        },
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
    body = merge(body, ours)
    key = sidecar_container.api_key_source(params, _key_env(params))
    for folder, each in {PROGRESS_FOLDER: source, sidecar_container.API_KEY_FOLDER: key}.items():
        if each:
            body = merge(body, sidecar_container.mounting("containers", name, folder, each))
    return platforms.adapted(body)


def _config(params: PodParams, role: SidecarRole) -> SidecarConfig:
    return sidecar_container.config(params, role, _key_env(params))


def _key_env(params: PodParams) -> list[Json]:
    engine = params.revision.engine
    return env.from_secret(ENGINES[engine.type].api_key_env, engine.api_key_secret_ref)
