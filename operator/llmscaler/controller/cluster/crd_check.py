"""Notices a CRD that is older than the operator. It hides fields, which would read as unset."""

import asyncio
import logging
from collections.abc import Callable
from http import HTTPStatus

from llmscaler.api import crd
from llmscaler.api.base import Json
from llmscaler.kube.client import Kube, KubeError
from llmscaler.kube.kinds import CRDS
from llmscaler.kube.store import Key
from llmscaler.state.world import Problem

log = logging.getLogger(__name__)

CHECK_EVERY_SECONDS = 10
# Made at start, so that a takeover does not wait for it.
OURS = crd.definition()


class CrdCheck:
    def __init__(self, kube: Kube, on_change: Callable[[], None]) -> None:
        self.problem: Problem | None = None
        self._kube = kube
        self._on_change = on_change
        # The spec that each resource was last planned from.
        self._trusted: dict[Key, Json] = {}

    async def problem_with(self, key: Key, body: Json | None) -> Problem | None:
        """A spec that has changed may have lost a field to a CRD that was put back just now."""
        if body is None:
            self._trusted.pop(key, None)
            return None
        # Every CRD has had `replicas`, so scaling waits for no check.
        spec = {**body.get("spec", {}), "replicas": None}
        if self._trusted.setdefault(key, spec) == spec:
            return None
        error = await self.check()
        # Without the right to read it, waiting would stop every rollout for good.
        if error and error.status != HTTPStatus.FORBIDDEN:
            return Problem("CRDUnreadable", "the change waits until the CRD can be read")
        self._trusted[key] = spec
        return self.problem

    async def keep_checking(self) -> None:
        while True:
            await asyncio.sleep(CHECK_EVERY_SECONDS)
            await self.check()

    async def check(self) -> KubeError | None:
        try:
            installed = await self._kube.get(CRDS, None, OURS["metadata"]["name"])
        except KubeError as error:
            log.warning("cannot check the CRD: %s", error)
            return error
        if (problem := _outdated(OURS, installed)) != self.problem:
            log.warning("%s", problem.message if problem else "the CRD is up to date again")
            self.problem = problem
            self._on_change()
        return None


def _outdated(ours: Json, installed: Json) -> Problem | None:
    missing = crd.missing_fields(ours, installed)
    outermost = [path for path in missing if _parent(path) not in missing]
    if not outermost:
        return None
    return Problem(
        "CRDOutdated",
        f"the CRD is older than the operator and lacks {', '.join(outermost[:5])}; nothing is "
        "scaled or rolled until you upgrade the chart, or apply crds/ if skipCrd is set",
    )


def _parent(path: str) -> str:
    return path.rpartition(".")[0].removesuffix("[]")
