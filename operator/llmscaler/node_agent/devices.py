"""The node's GPUs, with each process traced to its pod."""

import asyncio
import re
import sys
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from llmscaler.api.gpus import Device, GpuProcess

DEADLINE_SECONDS = 10

# The systemd cgroup driver writes the UID with underscores.
_POD_UID = re.compile(r"pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12})")
_DEVICES = TypeAdapter(list[Device])


class NvmlError(Exception):
    """NVML could not be read."""


async def read_devices() -> list[Device]:
    pipe = asyncio.subprocess.PIPE
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "llmscaler.node_agent.nvml", stdout=pipe, stderr=pipe
    )
    try:
        output, errors = await asyncio.wait_for(child.communicate(), DEADLINE_SECONDS)
        devices = _DEVICES.validate_json(output)
    except TimeoutError:
        raise NvmlError(f"NVML did not answer within {DEADLINE_SECONDS} s") from None
    except ValidationError:
        raise NvmlError(f"NVML failed: {errors.decode(errors='replace').strip()[-300:]}") from None
    finally:
        if child.returncode is None:
            child.kill()
    return [
        device.model_copy(update={"processes": [_traced(each) for each in device.processes]})
        for device in devices
    ]


def has_nvidia_hardware() -> bool:
    """A display or 3D controller of that vendor."""
    return any(
        (each / "vendor").read_text().strip() == "0x10de"
        and (each / "class").read_text().startswith("0x03")
        for each in Path("/sys/bus/pci/devices").glob("*")
    )


def pod_uid_in(cgroups: str) -> str | None:
    match = _POD_UID.search(cgroups)
    return match[1].replace("_", "-") if match else None


def _traced(process: GpuProcess) -> GpuProcess:
    folder = Path(f"/proc/{process.pid}")
    try:
        # The short name only: a command line can hold an API key.
        name = (folder / "comm").read_text(errors="replace").strip()
        pod_uid = pod_uid_in((folder / "cgroup").read_text())
    except OSError:
        return process
    return process.model_copy(update={"name": name, "pod_uid": pod_uid})
