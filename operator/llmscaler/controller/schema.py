"""Notices a CRD that is older than the operator. It hides fields, which would read as unset."""

import asyncio
import logging
from collections.abc import Callable, Iterator

from llmscaler.api import crd
from llmscaler.api.base import Json
from llmscaler.kube.client import Kube, KubeError
from llmscaler.kube.kinds import CRDS
from llmscaler.plan.world import Trouble

log = logging.getLogger(__name__)

CHECK_EVERY_SECONDS = 10


class Schema:
    def __init__(self, kube: Kube, on_change: Callable[[], None]) -> None:
        self.trouble: Trouble | None = None
        self._kube = kube
        self._on_change = on_change
        self._ours = crd.definition()

    async def keep_checking(self) -> None:
        while True:
            await asyncio.sleep(CHECK_EVERY_SECONDS)
            await self.check()

    async def check(self) -> None:
        try:
            installed = await self._kube.get(CRDS, None, self._ours["metadata"]["name"])
        except KubeError as error:
            log.warning("cannot check the CRD: %s", error)
            return
        if (trouble := _outdated(self._ours, installed)) != self.trouble:
            log.warning("%s", trouble.message if trouble else "the CRD is up to date again")
            self.trouble = trouble
            self._on_change()


def _outdated(ours: Json, installed: Json) -> Trouble | None:
    known = set(_fields_of(installed))
    missing = [path for path in _fields_of(ours) if path not in known]
    outermost = [path for path in missing if path.rpartition(".")[0] not in missing]
    if not outermost:
        return None
    return Trouble(
        "CRDOutdated",
        f"the CRD is older than the operator and lacks {', '.join(outermost[:5])}; nothing is "
        "scaled or rolled until you run `llmscaler crd | kubectl apply --server-side -f -`",
    )


def _fields_of(definition: Json) -> Iterator[str]:
    for version in definition["spec"]["versions"]:
        yield from _fields(version["schema"]["openAPIV3Schema"], "")


def _fields(schema: Json, prefix: str) -> Iterator[str]:
    for name, child in schema.get("items", schema).get("properties", {}).items():
        yield prefix + name
        yield from _fields(child, f"{prefix}{name}.")
