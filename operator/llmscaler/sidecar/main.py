"""A sidecar's life: place the launcher, play its role, outlive the engine."""

import asyncio
import fcntl
import gc
import logging
import os
import resource
import signal
from collections.abc import Callable
from contextlib import suppress
from importlib import resources
from pathlib import Path

from llmscaler.api import sidecar
from llmscaler.api.sidecar import Intent, SidecarConfig, SidecarRole
from llmscaler.api.signing import Verifier
from llmscaler.common.tasks import until
from llmscaler.engines import runtime_for
from llmscaler.sidecar import settings_file
from llmscaler.sidecar.control import Control
from llmscaler.sidecar.pod import OperatorConnection, PodEnv
from llmscaler.sidecar.roles.balancer import BalancerRole
from llmscaler.sidecar.roles.base import Role
from llmscaler.sidecar.roles.elastic import ElasticLeaderRole
from llmscaler.sidecar.roles.engine import EngineRole
from llmscaler.sidecar.roles.follower import FollowerRole

log = logging.getLogger(__name__)

SIGNAL_IS_DUE_SECONDS = 5

ROLES: dict[SidecarRole, Callable[[SidecarConfig, PodEnv, OperatorConnection], Role]] = {
    "Engine": EngineRole,
    "ElasticLeader": ElasticLeaderRole,
    "Follower": lambda config, pod, _: FollowerRole(config, pod.pod_ip),
    "Activator": BalancerRole,
    "Balancer": BalancerRole,
}


async def main() -> None:
    config = SidecarConfig.model_validate_json(os.environ[sidecar.CONFIG_ENV])
    pod = PodEnv(
        pod_ip=os.environ["POD_IP"],
        pod_uid=os.environ["POD_UID"],
        # A Secret made from a file often ends in a newline, which no header may hold.
        api_key=os.environ.get(sidecar.API_KEY_ENV, "").strip(),
        runtime_token=os.environ.get(runtime_for(config.elastic).token_env),
    )
    # Each request takes two descriptors, and some runtimes start a container with 1024.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # A full collection stalls every stream, mostly to look over modules that never go.
    gc.freeze()
    sigterm = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, sigterm.set)
    await run(config, pod, sigterm)


async def run(config: SidecarConfig, pod: PodEnv, sigterm: asyncio.Event) -> None:
    operator = OperatorConnection()
    name = role_of(config)
    if name not in ("Activator", "Balancer"):
        _place(Path(config.launcher_path))
        _place(Path(config.launcher_path).with_name("rank_agent.py"))
    role = ROLES[name](config, pod, operator)
    if settings := settings_file.read(config):
        role.apply(Intent(settings=settings))
    verifier = Verifier(Path(config.public_key_path), pod.pod_uid)
    control = Control(role, operator, verifier, config)
    async with role.running(), control.listening(pod.listen_on):
        # The kubelet signals a native sidecar after the engine's container has exited.
        await _until_the_engine_ends(Path(config.launcher_path), role, sigterm)
        await role.engine_exit()
        control.engine_stopped = True
        log.info("the engine has stopped")
        # While any container lives, the kubelet keeps the pod's GPUs from the next pod.
        await until(
            lambda: not (role.state().intent.hold and operator.is_around),
            config.updated(role.state().intent.settings).hold_seconds,
        )
        log.info("letting the pod go")
        await sigterm.wait()


async def _until_the_engine_ends(launcher: Path, role: Role, sigterm: asyncio.Event) -> None:
    """The signal waits for every container, and an injected one may outstay the grace period."""
    has_run, ended_for = False, 0
    while ended_for < SIGNAL_IS_DUE_SECONDS and not sigterm.is_set():
        runs = _is_locked(launcher)
        has_run |= runs
        ended_for = ended_for + 1 if has_run and not runs and role.state().terminating else 0
        with suppress(TimeoutError):
            await asyncio.wait_for(sigterm.wait(), 1)


def _is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def role_of(config: SidecarConfig) -> SidecarRole:
    if config.role:
        return config.role
    # An older operator has made the pod.
    if config.served_model:
        return "Activator"
    if config.leader_ip:
        return "Follower"
    return "ElasticLeader" if config.gpus_per_elastic_rank else "Engine"


def _place(path: Path) -> None:
    # Swapped in whole, since a restarted sidecar may find the engine starting from it.
    draft = path.with_suffix(".new")
    draft.write_bytes(resources.files("llmscaler").joinpath(path.name).read_bytes())
    draft.chmod(0o644)
    draft.replace(path)
