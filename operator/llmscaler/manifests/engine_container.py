"""The container that runs the engine, or on an elastic follower its runtime alone."""

import json

from llmscaler.api import names
from llmscaler.api.base import Json
from llmscaler.engines import ELASTIC_ENGINES, ENGINES, runtime_of
from llmscaler.engines.base import LEADER_IP, POD_IP, HasFrontend
from llmscaler.manifests import env, group, runtime_token, sidecar_container
from llmscaler.manifests.merge import merge
from llmscaler.manifests.params import PodParams
from llmscaler.protocol.topology import topology_of

CACHE_PATH = "/cache"
# It outlives a restart of the container, for pods that have no `cache` or cannot write to it.
POD_CACHE, POD_CACHE_PATH = "llmscaler-cache", "/var/cache/llmscaler"


def defaults(params: PodParams) -> Json:
    """What a podTemplate may change."""
    revision = params.revision
    resources = revision.engine.resources.to_dict() if revision.engine.resources else {}
    if params.has_gpus:
        # Kubernetes takes the request from the limit, and refuses any other.
        ours = {"limits": params.gpu_limit or None, "requests": None}
        resources = merge(resources, {k: {revision.gpu.resource: v} for k, v in ours.items()})
        resources = {kind: amounts for kind, amounts in resources.items() if amounts}
    mounts = [
        {"name": "shm", "mountPath": "/dev/shm"},
        {"name": POD_CACHE, "mountPath": POD_CACHE_PATH},
    ]
    if revision.cache:
        mounts.append({"name": "cache", "mountPath": CACHE_PATH})
    container = {
        "name": names.ENGINE_CONTAINER,
        "image": params.image,
        "env": _env(params),
        "resources": resources,
        "volumeMounts": mounts,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    return merge(container, {"env": [each.to_dict() for each in revision.engine.env or []]})


def essentials(params: PodParams) -> Json:
    """What a podTemplate may not."""
    # A follower answers no engine's probes. One that runs the runtime alone takes no flags either.
    probes = ("livenessProbe", "readinessProbe", "startupProbe")
    runtime = runtime_of(params.revision)
    takes_flags = params.leads or runtime is None or runtime.followers_run_the_engine
    return {
        **({} if params.leads else dict.fromkeys(probes)),
        **({} if takes_flags else {"args": None}),
        "name": names.ENGINE_CONTAINER,
        **_start(params),
        "volumeMounts": [{**sidecar_container.SHARED_MOUNT, "readOnly": True}],
        "lifecycle": {"preStop": sidecar_container.pre_stop_hook(params)},
    }


def _start(params: PodParams) -> Json:
    engine = params.revision.engine
    if command := ENGINES[engine.type].command(params.revision, params.node_rank):
        arguments = _launcher_arguments(params, command)
        return {"command": ["python3", sidecar_container.LAUNCHER_PATH, *arguments]}
    return engine.model_dump(include={"command", "args"}, exclude_none=True)


def _launcher_arguments(params: PodParams, command: list[str]) -> list[str]:
    revision = params.revision
    options = [f"--stop-seconds={revision.drain.stop_seconds}"]
    caches = [CACHE_PATH, POD_CACHE_PATH] if revision.cache else [POD_CACHE_PATH]
    options += [f"--cache={each}" for each in caches]
    if revision.nodes > 1:
        options += ["--meet-at", LEADER_IP, str(names.RENDEZVOUS_PORT)]
        options += [f"--followers={revision.nodes - 1}"] * params.leads
    if params.leads:
        options.append(f"--serves-on=127.0.0.1:{names.ENGINE_PORT}")
        if isinstance(engine := ENGINES[revision.engine.type], HasFrontend):
            options.append(f"--beside={json.dumps(engine.frontend_command)}")
    if (runtime := runtime_of(revision)) is None:
        return [*options, "--", *command]
    if params.leads or runtime.followers_run_the_engine:
        newer_flags = ELASTIC_ENGINES[revision.engine.type].newer_flags
        options.append(f"--newer-flags={json.dumps(dict(newer_flags))}")
    if params.leader_ip:
        return options + runtime.follower_arguments(
            topology_of(revision), params.leader_ip, command
        )
    return options + runtime.leader_arguments(topology_of(revision), command)


def _env(params: PodParams) -> list[Json]:
    revision = params.revision
    engine = ENGINES[revision.engine.type]
    values = engine.env(revision)
    secrets = [
        *env.from_secret("HF_TOKEN", revision.engine.hf_token_secret_ref),
        *env.from_secret(engine.api_key_env, revision.engine.api_key_secret_ref),
    ]
    if revision.cache:
        values["HF_HOME"] = CACHE_PATH
    if not params.has_gpus:
        # CUDA images ask for every GPU of the node unless told otherwise.
        values["NVIDIA_VISIBLE_DEVICES"] = "void"
    if runtime := runtime_of(revision):
        values |= runtime.env(params.leader_ip or POD_IP)
        secrets += runtime_token.variable(params.owner, runtime)
    return [env.POD_IP, *group.variables(params), *env.plain(values), *secrets]
