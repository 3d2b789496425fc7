"""An engine's pod: our defaults, the user's podTemplate over them, our essentials over that."""

from llmscaler.api import names
from llmscaler.api.base import Json
from llmscaler.api.sidecar import HOLD_MARGIN_SECONDS
from llmscaler.api.spec import LiveSettings, Revision
from llmscaler.engines import ENGINES
from llmscaler.manifests import claims, engine_container, group, platforms, sidecar_container
from llmscaler.manifests.merge import merge
from llmscaler.manifests.params import PodParams, PodSettings

GRACE_MARGIN_SECONDS = HOLD_MARGIN_SECONDS + 5


def pod(params: PodParams, settings: PodSettings) -> Json:
    defaults = merge(_defaults(params, settings), platforms.defaults(params))
    customised = merge(merge(defaults, settings.template), params.revision.pod_template or {})
    whole = merge(customised, _essentials(params, _engine_env(customised)))
    if key := sidecar_container.api_key_source(params, _engine_env(customised)):
        where = "initContainers", names.SIDECAR_CONTAINER, sidecar_container.API_KEY_FOLDER
        whole = merge(whole, sidecar_container.mounting(*where, key))
    whole = claims.with_our_claim(whole, params.owner, params.revision)
    return platforms.adapted(group.as_member(whole, params))


def engine_image(revision: Revision, settings: PodSettings) -> str:
    kind = revision.engine.type
    return revision.engine.image or settings.engine_images.get(kind) or ENGINES[kind].default_image


def grace_seconds(settings: LiveSettings) -> int:
    """The hook, the engine's exit and the GPU hold all spend the same grace period."""
    drain = settings.drain
    return (
        drain.total_seconds + drain.stop_seconds + settings.release_seconds + GRACE_MARGIN_SECONDS
    )


def _defaults(params: PodParams, settings: PodSettings) -> Json:
    revision = params.revision
    # A container's default 64 MiB of shared memory is too little for PyTorch and NCCL.
    volumes: list[Json] = [{"name": "shm", "emptyDir": {"medium": "Memory"}}]
    volumes.append({"name": engine_container.POD_CACHE, "emptyDir": {}})
    security: Json | None = None
    if revision.cache:
        volumes.append({"name": "cache", "persistentVolumeClaim": revision.cache.to_dict()})
        if settings.set_fs_group and (group := ENGINES[revision.engine.type].fs_group):
            # A new volume belongs to root. The policy spares a full one a walk at each start.
            security = {"fsGroup": group, "fsGroupChangePolicy": "OnRootMismatch"}
    toleration = {"key": revision.gpu.resource, "operator": "Exists", "effect": "NoSchedule"}
    return {
        "metadata": {
            "annotations": {"kubectl.kubernetes.io/default-container": names.ENGINE_CONTAINER}
        },
        "spec": {
            "initContainers": [sidecar_container.defaults(settings)],
            "containers": [engine_container.defaults(params)],
            "volumes": volumes,
            "securityContext": security,
            "imagePullSecrets": settings.image_pull_secrets,
            "tolerations": [toleration] if params.has_gpus else [],
            "automountServiceAccountToken": False,
            # A Service named "vllm" would otherwise set VLLM_PORT, which vLLM reads.
            "enableServiceLinks": False,
        },
    }


def _engine_env(body: Json) -> list[Json]:
    try:
        return [dict(variable) for variable in body["spec"]["containers"][0]["env"]]
    except (LookupError, TypeError, ValueError):
        # The template has put something else there, which the API server will refuse.
        return []


def _essentials(params: PodParams, engine_env: list[Json]) -> Json:
    owner, revision = params.owner, params.revision
    labels = {
        names.DEPLOYMENT_LABEL: owner.name,
        names.ENGINE_LABEL: params.engine,
        names.ROLE_LABEL: "leader" if params.leads else "follower",
    }
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            **params.metadata(labels),
            # It cannot be added once a deletion has begun.
            "finalizers": [names.FINALIZER] if params.has_gpus else [],
        },
        "spec": {
            "initContainers": [sidecar_container.essentials(params, engine_env)],
            "containers": [engine_container.essentials(params)],
            "volumes": [sidecar_container.SHARED_VOLUME, sidecar_container.key_volume(params)],
            "readinessGates": [{"conditionType": names.GATE}],
            "restartPolicy": "Always",
            "terminationGracePeriodSeconds": grace_seconds(revision.settings),
        },
    }
