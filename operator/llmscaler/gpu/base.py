"""A source of evidence about one node's GPUs."""

from typing import Protocol

from llmscaler.api.gpus import GpuReport


class GpuSource(Protocol):
    @property
    def min_interval_seconds(self) -> float:
        """How often it is worth asking."""

    async def read(self) -> GpuReport:
        """What is on the devices. A failure is a report with an `error`."""
