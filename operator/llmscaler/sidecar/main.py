"""A sidecar's life: place the launcher, do its duty, outlive the engine."""

import asyncio
import gc
import logging
import os
import resource
import signal
from importlib import resources
from pathlib import Path

from llmscaler.api import sidecar
from llmscaler.api.sidecar import Intent, SidecarConfig
from llmscaler.api.signing import Verifier
from llmscaler.common.tasks import until
from llmscaler.engines import ray
from llmscaler.sidecar import settings_file
from llmscaler.sidecar.activator import Activator
from llmscaler.sidecar.control import Control
from llmscaler.sidecar.duty import Duty
from llmscaler.sidecar.follower import Follower
from llmscaler.sidecar.leader import Leader
from llmscaler.sidecar.presence import OperatorPresence
from llmscaler.sidecar.surroundings import Surroundings

log = logging.getLogger(__name__)


async def main() -> None:
    config = SidecarConfig.model_validate_json(os.environ[sidecar.CONFIG_ENV])
    pod = Surroundings(
        pod_ip=os.environ["POD_IP"],
        pod_uid=os.environ["POD_UID"],
        # A Secret made from a file often ends in a newline, which no header may hold.
        api_key=os.environ.get(sidecar.API_KEY_ENV, "").strip(),
        ray_token=os.environ.get(ray.TOKEN_ENV),
    )
    # Each request takes two descriptors, and some runtimes start a container with 1024.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # A full collection stalls every stream, mostly to look over modules that never go.
    gc.freeze()
    sigterm = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, sigterm.set)
    await run(config, pod, sigterm)


async def run(config: SidecarConfig, pod: Surroundings, sigterm: asyncio.Event) -> None:
    operator = OperatorPresence()
    duty = _duty(config, pod, operator)
    if settings := settings_file.read(config):
        duty.obey(Intent(settings=settings))
    verifier = Verifier(Path(config.public_key_path), pod.pod_uid)
    control = Control(duty, operator, verifier, config)
    async with duty.running(), control.listening(pod.listen_on):
        # The kubelet signals a native sidecar after the engine's container has exited.
        await sigterm.wait()
        await duty.engine_exit()
        control.engine_stopped = True
        log.info("the engine has stopped")
        # While any container lives, the kubelet keeps the pod's GPUs from the next pod.
        await until(
            lambda: not (duty.state().intent.hold and operator.is_around),
            config.updated(duty.state().intent.settings).hold_seconds,
        )
        log.info("letting the pod go")


def _duty(config: SidecarConfig, pod: Surroundings, operator: OperatorPresence) -> Duty:
    if config.served_model:
        return Activator(config, config.served_model, pod, operator)
    _place_launcher(Path(config.launcher_path))
    if config.leader_ip:
        return Follower(config, config.leader_ip, pod.pod_ip)
    return Leader(config, pod, operator)


def _place_launcher(path: Path) -> None:
    # Swapped in whole, since a restarted sidecar may find the engine starting from it.
    draft = path.with_suffix(".new")
    draft.write_bytes(resources.files("llmscaler").joinpath("launcher.py").read_bytes())
    draft.chmod(0o644)
    draft.replace(path)
