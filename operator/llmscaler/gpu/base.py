"""A source of evidence about one node's GPUs."""

from typing import Protocol

from llmscaler.api.gpus import GpuReport


class Source(Protocol):
    def covers(self, resource: str) -> bool:
        """Whether it can see devices of this extended resource."""

    async def read(self) -> GpuReport:
        """What is on the devices now. A failure is a report with an `error`."""
