"""The container that runs the engine, or a Ray node for a follower."""

import json

from llmscaler.api import names
from llmscaler.api.base import Json
from llmscaler.engines import ELASTIC_ENGINES, ENGINES, ray
from llmscaler.engines.base import POD_IP, Fronted
from llmscaler.manifests import env, ray_token, sidecar_container
from llmscaler.manifests.merge import merge
from llmscaler.manifests.params import PodParams

CACHE_PATH = "/cache"


def defaults(member: PodParams) -> Json:
    """What a podTemplate may change."""
    revision = member.revision
    resources = revision.engine.resources.to_dict() if revision.engine.resources else {}
    if revision.gpus_per_pod:
        resources = merge(resources, {"limits": {revision.gpu.resource: revision.gpus_per_pod}})
    mounts = [{"name": "shm", "mountPath": "/dev/shm"}]
    if revision.cache:
        mounts.append({"name": "cache", "mountPath": CACHE_PATH})
    container = {
        "name": names.ENGINE_CONTAINER,
        "image": member.image,
        "env": _env(member),
        "resources": resources,
        "volumeMounts": mounts,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    return merge(container, {"env": [each.to_dict() for each in revision.engine.env or []]})


def essentials(member: PodParams) -> Json:
    """What a podTemplate may not."""
    # A follower runs Ray alone: it takes no engine's flags, and answers no engine's probes.
    meant_for_the_engine = ("args", "livenessProbe", "readinessProbe", "startupProbe")
    return {
        **({} if member.leads else dict.fromkeys(meant_for_the_engine)),
        "name": names.ENGINE_CONTAINER,
        **_start(member),
        "volumeMounts": [{**sidecar_container.SHARED_MOUNT, "readOnly": True}],
        "lifecycle": {"preStop": sidecar_container.pre_stop_hook(member)},
    }


def _start(member: PodParams) -> Json:
    engine = member.revision.engine
    if command := ENGINES[engine.type].command(member.revision):
        arguments = _launcher_arguments(member, command)
        return {"command": ["python3", sidecar_container.LAUNCHER_PATH, *arguments]}
    return engine.model_dump(include={"command", "args"}, exclude_none=True)


def _launcher_arguments(member: PodParams, command: list[str]) -> list[str]:
    revision = member.revision
    options = [f"--stop-seconds={revision.drain.stop_seconds}"]
    if member.leader_ip:
        options.append(f"--await-address={ray.address(member.leader_ip)}")
        return [*options, "--", *ray.join_command(member.leader_ip, revision.gpus_per_pod)]
    options.append(f"--serves-on=127.0.0.1:{names.ENGINE_PORT}")
    if revision.elastic:
        # vLLM places its ranks once, at start, and fails if their GPUs have not joined yet.
        options += [
            f"--first={json.dumps(ray.head_command(revision.gpus_per_pod))}",
            f"--ray-dashboard={ray.DASHBOARD_URL}",
            f"--await-gpus={revision.min_ranks * revision.gpus_per_rank}",
            f"--newer-flags={json.dumps(dict(ELASTIC_ENGINES[revision.engine.type].newer_flags))}",
        ]
    if isinstance(engine := ENGINES[revision.engine.type], Fronted):
        options.append(f"--beside={json.dumps(engine.frontend_command)}")
    return [*options, "--", *command]


def _env(member: PodParams) -> list[Json]:
    revision = member.revision
    engine = ENGINES[revision.engine.type]
    values = engine.env(revision)
    secrets = [
        *env.from_secret("HF_TOKEN", revision.engine.hf_token_secret_ref),
        *env.from_secret(engine.api_key_env, revision.engine.api_key_secret_ref),
    ]
    if revision.cache:
        values["HF_HOME"] = CACHE_PATH
    if not revision.gpus_per_pod:
        # CUDA images ask for every GPU of the node unless told otherwise.
        values["NVIDIA_VISIBLE_DEVICES"] = "void"
    if revision.elastic:
        values |= ray.env(member.leader_ip or POD_IP)
        secrets += env.from_secret(ray.TOKEN_ENV, ray_token.reference(member.owner))
    return [env.POD_IP, *env.plain(values), *secrets]
