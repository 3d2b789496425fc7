"""The small pod that holds requests while a deployment sleeps."""

from llmscaler.api import names
from llmscaler.api.base import Json
from llmscaler.engines import ENGINES
from llmscaler.manifests import sidecar_container
from llmscaler.manifests.merge import merge
from llmscaler.manifests.params import PodParams, PodSettings
from llmscaler.manifests.pod import GRACE_MARGIN_SECONDS


def pod(params: PodParams, settings: PodSettings) -> Json:
    revision = params.revision
    served_model = ENGINES[revision.engine.type].served_models(revision)[0]
    config = sidecar_container.config(params, "Activator")
    config = config.model_copy(update={"served_model": served_model})
    container = {
        **sidecar_container.defaults(settings, names.ACTIVATOR_CONTAINER),
        **sidecar_container.listening(),
        "command": ["llmscaler", "activator"],
        "env": [*sidecar_container.log_env(settings), *sidecar_container.identity_env(config)],
        "volumeMounts": [sidecar_container.KEY_MOUNT],
        "lifecycle": {"preStop": sidecar_container.pre_stop_hook(params)},
    }
    ours = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": params.metadata({names.ACTIVATOR_LABEL: params.owner.name}),
        "spec": {
            "containers": [container],
            "imagePullSecrets": settings.image_pull_secrets,
            "volumes": [sidecar_container.KEY_VOLUME],
            "readinessGates": [{"conditionType": names.GATE}],
            "terminationGracePeriodSeconds": revision.drain.total_seconds + GRACE_MARGIN_SECONDS,
            # As PID 1 it would drop a SIGTERM that came while it was starting.
            "shareProcessNamespace": True,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
        },
    }
    return merge(_inherited(merge(settings.template, revision.pod_template or {})), ours)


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
