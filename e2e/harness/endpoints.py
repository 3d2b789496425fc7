"""A live view of a Service's EndpointSlices."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from e2e.harness.kubectl import Json, watch
from e2e.harness.namespace import Namespace


class Endpoints:
    def __init__(self) -> None:
        self._slices: dict[str, list[Json]] = {}

    @classmethod
    @asynccontextmanager
    async def follow(cls, space: Namespace, service: str) -> AsyncIterator["Endpoints"]:
        """Starts with an endpoint in view, so that an empty view is never taken for a removal."""
        endpoints = cls()
        watching = asyncio.create_task(endpoints._watch(space, service))
        try:
            await space.until(lambda: endpoints.listed, f"an endpoint of {service}")
            yield endpoints
            if watching.done():
                watching.result()
        finally:
            watching.cancel()
            await asyncio.wait([watching])

    @property
    def listed(self) -> dict[str, Json]:
        """By address, ready or not."""
        return {each["addresses"][0]: each for part in self._slices.values() for each in part}

    def is_ready(self, address: str) -> bool:
        return address in self.listed and bool(self.listed[address]["conditions"]["ready"])

    async def _watch(self, space: Namespace, service: str) -> None:
        path = f"/apis/discovery.k8s.io/v1/namespaces/{space.name}/endpointslices"
        async for change in watch(path):
            metadata = change["object"]["metadata"]
            if metadata["labels"]["kubernetes.io/service-name"] == service:
                listed = change["type"] != "DELETED" and change["object"]["endpoints"]
                self._slices[metadata["name"]] = listed or []
