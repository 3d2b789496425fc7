"""Device memory that belongs to a process and is freed only by its death.

A device is the folder `devices/<uuid>`. An allocation is a file in it, named `<MiB>-<anything>`,
and counts for as long as a process holds a POSIX lock on it. nvml.c reads the same layout.
"""

import fcntl
import os
import uuid
from pathlib import Path

DEFAULT_STATE_DIR = Path("/run/sim-gpu")

# Keep in step with nvml.c.
TOTAL_MIB = 81920
RESERVED_MIB = 512
IDLE_MIB = 3
OWNER_BYTE, SHARER_BYTE = 0, 1


class CudaError(Exception):
    """A failure that the CUDA runtime would report."""


def state_dir() -> Path:
    return Path(os.environ.get("SIM_GPU_DIR", DEFAULT_STATE_DIR))


def visible_devices() -> list[str]:
    listed = os.environ.get("NVIDIA_VISIBLE_DEVICES", "").split(",")
    return [device for device in listed if device.startswith("GPU-")]


def create_devices(state: Path, node: str, count: int) -> list[str]:
    """Create a node's devices, with the same ids every time."""
    devices = [f"GPU-{uuid.uuid5(uuid.NAMESPACE_DNS, f'{i}.{node}')}" for i in range(count)]
    for device in devices:
        folder = state / "devices" / device
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o777)  # engines run as any user
    return devices


def minor_number(device: str) -> int:
    """As in nvml.c, it is not the index."""
    return sorted((each.name for each in (state_dir() / "devices").iterdir()), reverse=True).index(
        device
    )


def allocate(device: str, mib: int) -> None:
    """Hold memory until this process ends. Call it once per device.

    A second call would open and close this process's own file, which drops a POSIX lock.
    """
    folder = state_dir() / "devices" / device
    if not folder.is_dir():
        raise CudaError(f"CUDA error: no CUDA-capable device is detected ({device})")
    guard = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(guard, fcntl.LOCK_EX)
        free = TOTAL_MIB - RESERVED_MIB - IDLE_MIB - _sweep(folder)
        if mib > free:
            raise CudaError(
                f"CUDA out of memory. Tried to allocate {mib / 1024:.2f} GiB. {device} has a "
                f"total capacity of {TOTAL_MIB / 1024:.2f} GiB of which {free / 1024:.2f} GiB "
                "is free."
            )
        held = os.open(folder / f"{mib}-{uuid.uuid4().hex}", os.O_RDWR | os.O_CREAT)
        os.fchmod(held, 0o644)
        fcntl.lockf(held, fcntl.LOCK_EX, 1, OWNER_BYTE)
    finally:
        os.close(guard)


def inherit(device: str) -> int:
    """Wait for the holder of the device's memory to die, and be charged for it in its place.

    That is what happens to memory that was imported through CUDA IPC.
    """
    folder = state_dir() / "devices" / device
    allocation = next((each for each in folder.iterdir() if _is_held(each)), None)
    if allocation is None:
        raise CudaError(f"CUDA error: invalid resource handle ({device} is idle)")
    held = os.open(allocation, os.O_RDWR)
    # Taken while the owner lives. A lock that is only waited for passes on once the waiter runs,
    # and until then the memory would read as free.
    fcntl.lockf(held, fcntl.LOCK_EX, 1, SHARER_BYTE)
    print(f"sharing {allocation.name} on {device}", flush=True)
    fcntl.lockf(held, fcntl.LOCK_EX, 1, OWNER_BYTE)
    return int(allocation.name.partition("-")[0])


def used_mib(device: str) -> int:
    folder = state_dir() / "devices" / device
    held = (each for each in folder.iterdir() if _is_held(each))
    return IDLE_MIB + sum(int(each.name.partition("-")[0]) for each in held)


def _sweep(folder: Path) -> int:
    """Remove the allocations of dead processes and return the MiB of the others."""
    used = 0
    for allocation in folder.iterdir():
        if _is_held(allocation):
            used += int(allocation.name.partition("-")[0])
        else:
            allocation.unlink()
    return used


def _is_held(allocation: Path) -> bool:
    with allocation.open("rb") as file:
        try:
            # Shared, so that nvml.c, which looks for an exclusive lock, does not count us.
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return True
    return False
