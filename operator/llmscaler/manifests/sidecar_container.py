"""The native sidecar: it starts before the engine and is stopped after it."""

from llmscaler.api import names, sidecar
from llmscaler.api.base import Json
from llmscaler.api.sidecar import HOLD_MARGIN_SECONDS, SidecarConfig, SidecarRole
from llmscaler.api.spec import DAY
from llmscaler.common import logs
from llmscaler.engines import ELASTIC_ENGINES, ENGINES, runtime_of
from llmscaler.manifests import env, group, runtime_token
from llmscaler.manifests.params import PodParams, PodSettings

SHARED_MOUNT = {"name": "llmscaler", "mountPath": names.SHARED_PATH}
LAUNCHER_PATH = f"{names.SHARED_PATH}/launcher.py"
KEY_MOUNT = {"name": "llmscaler-key", "mountPath": "/etc/llmscaler", "readOnly": True}
PUBLIC_KEY_PATH = "/etc/llmscaler/public.pem"
LEADER_IP_PATH = "/etc/llmscaler/leader-ip"
API_KEY_FOLDER = "/etc/llmscaler-api-key"

START_SECONDS = 300
AWAIT_START = ["python", "-m", "llmscaler.sidecar.await_start"]

SHARED_VOLUME = {"name": SHARED_MOUNT["name"], "emptyDir": {"medium": "Memory"}}


def key_volume(params: PodParams) -> Json:
    """Through annotations, which the operator can change in a running pod."""
    fields = {"public.pem": f"metadata.annotations['{names.PUBLIC_KEY_ANNOTATION}']"}
    fields |= {"leader-ip": group.LEADER_IP_FIELD} if params.revision.nodes > 1 else {}
    items = [{"path": path, "fieldRef": {"fieldPath": field}} for path, field in fields.items()]
    return {"name": KEY_MOUNT["name"], "downwardAPI": {"items": items}}


def api_key_source(params: PodParams, engine_env: list[Json]) -> Json | None:
    """A volume of the Secret that the engine has its key from. Unlike a variable, it is renewed."""
    name = ENGINES[params.revision.engine.type].api_key_env
    sources = (each.get("valueFrom") for each in engine_env if each.get("name") == name)
    reference = next((each.get("secretKeyRef") for each in sources if isinstance(each, dict)), None)
    if not (params.leads and isinstance(reference, dict)):
        return None
    items = [{"key": reference.get("key"), "path": "key"}]
    # If it is missing, the engine's container says so.
    return {"secret": {"secretName": reference.get("name"), "items": items, "optional": True}}


def mounting(kind: str, container: str, folder: str, source: Json) -> Json:
    name = folder.removeprefix("/etc/")
    mount = {"name": name, "mountPath": folder, "readOnly": True}
    containers = [{"name": container, "volumeMounts": [mount]}]
    return {"spec": {kind: containers, "volumes": [{"name": name, **source}]}}


def defaults(settings: PodSettings, name: str = names.SIDECAR_CONTAINER) -> Json:
    """What a podTemplate may change."""
    return {
        "name": name,
        "image": settings.sidecar_image,
        "imagePullPolicy": settings.sidecar_pull_policy,
        "resources": settings.sidecar_resources,
        "env": log_env(settings),
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "runAsNonRoot": True,
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }


def essentials(params: PodParams, engine_env: list[Json]) -> Json:
    """What a podTemplate may not."""
    return {
        "name": names.SIDECAR_CONTAINER,
        "command": ["llmscaler", "sidecar"],
        "args": None,
        "restartPolicy": "Always",
        "env": [*identity_env(_own_config(params, engine_env)), *_secrets_env(params, engine_env)],
        "volumeMounts": [SHARED_MOUNT, KEY_MOUNT],
        "lifecycle": {"preStop": {"exec": {"command": AWAIT_START}}},
        # The other pods of its engine may wait for room for that long.
        **listening(start_seconds=DAY if params.revision.nodes > 1 else START_SECONDS),
    }


def listening(start_seconds: int = START_SECONDS) -> Json:
    return {
        "ports": [
            {"name": "http", "containerPort": names.PROXY_PORT},
            {"name": "control", "containerPort": names.CONTROL_PORT},
        ],
        # Holds the engine's container back until the launcher is on the shared volume.
        "startupProbe": _probe(sidecar.STARTED_PATH, failures=start_seconds),
        # Takes a dead engine out of the Service even while the operator is down.
        "readinessProbe": _probe(sidecar.READY_PATH, failures=2),
    }


def identity_env(settings: SidecarConfig) -> list[Json]:
    return [env.POD_IP, env.POD_UID, *env.plain({sidecar.CONFIG_ENV: settings.to_json()})]


def log_env(settings: PodSettings) -> list[Json]:
    return env.plain({logs.FORMAT_ENV: settings.log_format})


def pre_stop_hook(params: PodParams) -> Json:
    return {
        "httpGet": {
            "port": names.CONTROL_PORT,
            "path": sidecar.PRE_STOP_PATH,
            "httpHeaders": [{"name": sidecar.HOOK_HEADER, "value": params.hook_token}],
        }
    }


def config(params: PodParams, role: SidecarRole, engine_env: list[Json]) -> SidecarConfig:
    revision = params.revision
    return SidecarConfig(
        role=role,
        deployment=params.owner.name,
        engine=revision.engine.type,
        drain=revision.drain,
        health=revision.health,
        hold_seconds=revision.gpu.release.timeout_seconds + HOLD_MARGIN_SECONDS,
        on_gpu=params.has_gpus,
        hook_token=params.hook_token,
        launcher_path=LAUNCHER_PATH,
        public_key_path=PUBLIC_KEY_PATH,
        leader_ip=params.leader_ip,
        leader_ip_path=LEADER_IP_PATH if revision.nodes > 1 else None,
        data_parallel=revision.ranks_per_replica if revision.ranks_per_replica > 1 else None,
        extra_paths=revision.engine.extra_paths,
        api_key_path=f"{API_KEY_FOLDER}/key" if api_key_source(params, engine_env) else None,
        has_adapters=revision.lora is not None or None,
    )


def _own_config(params: PodParams, engine_env: list[Json]) -> SidecarConfig:
    revision = params.revision
    if not (revision.elastic and params.leads):
        return config(params, "Engine" if params.leads else "Follower", engine_env)
    # A value that comes from a Secret or a ConfigMap is unknown here.
    values = {str(each.get("name")): str(each.get("value", "")) for each in engine_env}
    engine = ELASTIC_ENGINES[revision.engine.type]
    return config(params, "ElasticLeader", engine_env).model_copy(
        update={
            "gpus_per_elastic_rank": revision.gpus_per_rank,
            "elastic": revision.elastic,
            "resize_settings": engine.resize_settings(revision.engine.args or [], values),
        }
    )


def _probe(path: str, failures: int) -> Json:
    return {
        "httpGet": {"port": names.CONTROL_PORT, "path": path},
        "periodSeconds": 1,
        "timeoutSeconds": 5,
        "failureThreshold": failures,
    }


def _secrets_env(params: PodParams, engine_env: list[Json]) -> list[Json]:
    if not params.leads:
        return []
    # The probe needs the API key, whichever way the engine was given it.
    key_name = ENGINES[params.revision.engine.type].api_key_env
    variables = [
        each | {"name": sidecar.API_KEY_ENV} for each in engine_env if each.get("name") == key_name
    ]
    if runtime := runtime_of(params.revision):
        variables += runtime_token.variable(params.owner, runtime)
    return variables
