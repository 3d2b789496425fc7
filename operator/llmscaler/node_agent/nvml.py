"""Reads NVML once and prints the devices as JSON.

It runs as a child with a deadline: a call can hang on a sick GPU, and a handle that stays open
blocks driver upgrades. It starts often, so it imports nothing heavy.
"""

import json
import sys
from typing import Any

import pynvml

MIB = 2**20
UNSUPPORTED = (pynvml.NVML_ERROR_NOT_SUPPORTED,)
ABSENT = (*UNSUPPORTED, pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)


def read_devices() -> list[dict[str, Any]]:
    pynvml.nvmlInit()
    try:
        return [device for index in range(pynvml.nvmlDeviceGetCount()) for device in _gpu(index)]
    finally:
        pynvml.nvmlShutdown()


def _gpu(index: int) -> list[dict[str, Any]]:
    try:
        gpu = pynvml.nvmlDeviceGetHandleByIndex(index)
        uuid, minor = pynvml.nvmlDeviceGetUUID(gpu), _if_there(pynvml.nvmlDeviceGetMinorNumber, gpu)
        if not (instances := _mig_instances(gpu)):
            # As NVIDIA's device plugin may name it, as GKE's does, and as NVIDIA's DRA driver does.
            return [_device(gpu, uuid, [str(index), f"nvidia{minor}", f"gpu-{minor}"])]
        numbers = [pynvml.nvmlDeviceGetGpuInstanceId(each) for each in instances.values()]
        devices = []
        for (slot, handle), number in zip(instances.items(), numbers, strict=True):
            own = pynvml.nvmlDeviceGetUUID(handle)
            aliases = [own, f"{index}:{slot}", f"nvidia{minor}/gi{number}"]
            aliases += [f"gpu-{minor}-mig-{each}" for each in _placement(gpu, number)]
            # Compute instances that share a GPU instance can be told apart only by their own names.
            name = f"{uuid}/{number}" if numbers.count(number) == 1 else own
            devices.append(_device(handle, name, aliases))
    except pynvml.NVMLError as error:
        # One lost GPU must not hide the others.
        return [{"id": f"index-{index}", "error": str(error)}]
    return devices


def _mig_instances(gpu: Any) -> dict[int, Any]:
    if (_if_there(pynvml.nvmlDeviceGetMigMode, gpu) or [0])[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return {}
    slots = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(gpu))
    handles = {n: _if_there(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, gpu, n) for n in slots}
    return {slot: handle for slot, handle in handles.items() if handle is not None}


def _placement(gpu: Any, number: int) -> list[str]:
    """Its profile and its first slice, which only a privileged process is told."""
    try:
        info = pynvml.nvmlGpuInstanceGetInfo(pynvml.nvmlDeviceGetGpuInstanceById(gpu, number))
    except pynvml.NVMLError:
        return []
    return [f"{info.profileId}-{info.placement.start}"]


def _device(handle: Any, name: str, aliases: list[str]) -> dict[str, Any]:
    device: dict[str, Any] = {"id": name, "aliases": aliases}
    try:
        # Version 1 counts the driver's own reservation as used.
        memory = _if_there(
            pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2, absent=UNSUPPORTED
        )
        processes = _processes(handle)
    except pynvml.NVMLError as error:
        return {**device, "error": str(error)}
    used = memory.used // MIB if memory else sum(each["usedMib"] or 0 for each in processes)
    return {**device, "usedMib": used, "processes": processes, "isUnmetered": not memory}


def _processes(handle: Any) -> list[dict[str, int | None]]:
    running = [
        *pynvml.nvmlDeviceGetComputeRunningProcesses(handle),
        *(_if_there(pynvml.nvmlDeviceGetGraphicsRunningProcesses, handle) or []),
        *(_if_there(pynvml.nvmlDeviceGetMPSComputeRunningProcesses, handle) or []),
    ]
    used = {process.pid: process.usedGpuMemory for process in running}
    return [{"pid": pid, "usedMib": size and size // MIB} for pid, size in used.items()]


def _if_there(call: Any, *arguments: Any, absent: tuple[int, ...] = ABSENT) -> Any:
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if error.value in absent:
            return None
        raise


if __name__ == "__main__":
    try:
        json.dump(read_devices(), sys.stdout)
    except pynvml.NVMLError as failure:
        sys.exit(str(failure))
