"""The CPU platform, made to pass for one whose GPUs Ray hands out."""

import sys
from typing import Any

from vllm.platforms.cpu import CpuPlatform


class StandInPlatform(CpuPlatform):  # type: ignore[misc]
    ray_device_key = "GPU"
    device_control_env_var = "CUDA_VISIBLE_DEVICES"
    ray_noset_device_env_vars = ("RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES",)

    def is_cuda_alike(self) -> bool:
        """That module allows expert load balancing only on CUDA. Any other would load kernels."""
        asker: str = sys._getframe(1).f_globals["__name__"]
        return asker == "vllm.config.parallel"

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        """Without the CPU's own changes, the scheduler runs as it does on a GPU."""
        vllm_config.parallel_config.worker_cls = "e2e.real.stand_in.worker.StandInWorker"

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: Any) -> None:
        """There is no attention back end to ask."""
