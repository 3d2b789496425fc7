"""Runs in the image: a vLLM plugin that replaces the GPU worker, and nothing else.

vLLM loads these entry points while it is itself being imported, so this file imports none of it.
"""


def platform_class() -> str:
    return "e2e.real.stand_in.platform.StandInPlatform"


def choose_the_gpu_runner() -> None:
    """With Triton, vLLM configures its V2 runner, whose commit waits for open requests."""
    import vllm.config.vllm

    vllm.config.vllm.HAS_TRITON = True
