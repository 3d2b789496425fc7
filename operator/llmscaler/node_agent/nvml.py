"""Reads NVML once and prints the devices as JSON.

It runs as a child with a deadline: a call can hang on a sick GPU, and a handle that stays open
blocks driver upgrades. It starts often, so it imports nothing heavy.
"""

import json
import sys
from typing import Any

import pynvml

MIB = 2**20


def read_devices() -> list[dict[str, Any]]:
    pynvml.nvmlInit()
    try:
        return [device for index in range(pynvml.nvmlDeviceGetCount()) for device in _gpu(index)]
    finally:
        pynvml.nvmlShutdown()


def _gpu(index: int) -> list[dict[str, Any]]:
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        return [_device(each) for each in _mig_instances(handle) or [handle]]
    except pynvml.NVMLError as error:
        # One lost GPU must not hide the others.
        return [{"id": f"index-{index}", "error": str(error)}]


def _mig_instances(gpu: Any) -> list[Any]:
    if (_if_there(pynvml.nvmlDeviceGetMigMode, gpu) or [0])[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return []
    slots = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(gpu))
    handles = (_if_there(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, gpu, slot) for slot in slots)
    return [handle for handle in handles if handle is not None]


def _device(handle: Any) -> dict[str, Any]:
    device: dict[str, Any] = {"id": pynvml.nvmlDeviceGetUUID(handle)}
    try:
        # Version 1 counts the driver's own reservation as used.
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
        return {**device, "usedMib": memory.used // MIB, "processes": _processes(handle)}
    except pynvml.NVMLError as error:
        return {**device, "error": str(error)}


def _processes(handle: Any) -> list[dict[str, int | None]]:
    running = [
        *pynvml.nvmlDeviceGetComputeRunningProcesses(handle),
        *(_if_there(pynvml.nvmlDeviceGetGraphicsRunningProcesses, handle) or []),
        *(_if_there(pynvml.nvmlDeviceGetMPSComputeRunningProcesses, handle) or []),
    ]
    used = {process.pid: process.usedGpuMemory for process in running}
    return [{"pid": pid, "usedMib": size and size // MIB} for pid, size in used.items()]


def _if_there(call: Any, *arguments: Any) -> Any:
    absent = (
        pynvml.NVML_ERROR_NOT_SUPPORTED,
        pynvml.NVML_ERROR_NOT_FOUND,
        pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    )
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
