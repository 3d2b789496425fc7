"""`llmscaler logs`: the logs of all engines of a deployment, each line under its pod's name."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass
from http import HTTPStatus
from typing import NamedTuple

import typer

from llmscaler.api import names
from llmscaler.api.base import Json
from llmscaler.cli import lookup, output
from llmscaler.kube.client import Kube, KubeError
from llmscaler.kube.kinds import PODS

POLL_SECONDS = 1


class Run(NamedTuple):
    """One life of a container."""

    pod: str
    id: str
    is_previous: bool
    has_ended: bool


@dataclass(frozen=True)
class Logs:
    kube: Kube
    container: str
    tail: int
    only_previous: bool

    async def show(self, name: str, *, follow: bool) -> None:
        name = (await lookup.deployment(self.kube, name))["metadata"]["name"]
        runs = await self._runs(name)
        if not runs:
            which = "crashed" if self.only_previous else "started"
            output.warn(f"no container {self.container} of {name} has {which}: see `status`")
        for run in (each for each in runs if each.has_ended or not follow):
            await self._print(run, self.tail, follow=False)
        if follow:
            await self._follow(name, runs)

    async def _follow(self, name: str, at_first: list[Run]) -> None:
        seen = {run.id for run in at_first}
        running = (each for each in at_first if not each.has_ended)
        tasks = {asyncio.create_task(self._print(run, self.tail, follow=True)) for run in running}
        while True:
            await asyncio.sleep(POLL_SECONDS)
            for task in [each for each in tasks if each.done()]:
                tasks.remove(task)
                task.result()
            for run in (each for each in await self._runs(name) if each.id not in seen):
                seen.add(run.id)
                tasks.add(asyncio.create_task(self._print(run, -1, follow=not run.has_ended)))

    async def _runs(self, name: str) -> list[Run]:
        pods, _ = await self.kube.list(PODS, self.kube.namespace, f"{names.MEMBER_LABEL}={name}")
        runs = (run for pod in pods for run in _runs_of(pod, self.container))
        return [run for run in runs if run.has_ended or not self.only_previous]

    async def _print(self, run: Run, tail: int, *, follow: bool) -> None:
        query = {"container": self.container, "follow": follow, "previous": run.is_previous}
        query |= {"tailLines": tail} if tail >= 0 else {}
        prefix = f"[{run.pod}{' exited' * run.has_ended}] ".encode()
        path = f"{PODS.path(self.kube.namespace, run.pod)}/log"
        try:
            async for line in self.kube.lines(path, query):
                typer.echo(prefix + line)
        except KubeError as error:
            if error.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                raise
            output.warn(f"{run.pod}: {error}")


def _runs_of(pod: Json, container: str) -> Iterator[Run]:
    name, status = pod["metadata"]["name"], pod.get("status", {})
    for each in status.get("initContainerStatuses", []) + status.get("containerStatuses", []):
        if each["name"] != container:
            continue
        state = each.get("state", {})
        # Once it has exited again, the kubelet may have removed the run before.
        if (last := each.get("lastState", {}).get("terminated")) and "terminated" not in state:
            yield Run(name, last.get("containerID", ""), is_previous=True, has_ended=True)
        if "waiting" not in state and "containerID" in each:
            ended = "terminated" in state
            yield Run(name, each["containerID"], is_previous=False, has_ended=ended)
