"""`llmscaler scale`, `restart` and `undo`: change the spec, and follow what comes of it."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from http import HTTPStatus

import typer

from llmscaler.api import names
from llmscaler.api.base import Json
from llmscaler.cli import lookup, output
from llmscaler.cli.history import History
from llmscaler.cli.options import Format
from llmscaler.cli.runner import CommandError
from llmscaler.cli.status.fetch import current_condition
from llmscaler.kube.client import Kube, KubeError
from llmscaler.kube.kinds import HPAS, LLM_DEPLOYMENTS
from llmscaler.kube.objects import target_of
from llmscaler.kube.store import key_of
from llmscaler.state.parse import stored_status

POLL_SECONDS = 0.5
ATTEMPTS = 5
# Any other stall may pass by itself, as when a node is added.
FINAL_STALLS = ("Paused", "InvalidSpec", "HostAccessRefused")


@dataclass(frozen=True)
class SpecChange:
    kube: Kube
    name: str
    # None: do not wait.
    seconds: int | None
    output_format: Format

    async def scale(self, replicas: int) -> None:
        body = await lookup.deployment(self.kube, self.name)
        await self.kube.patch(
            LLM_DEPLOYMENTS, body, {"spec": {"replicas": replicas}}, "scale", lock=False
        )
        self._print(f"{_title(body)} scaled from {body['spec']['replicas']} to {replicas}")
        if scaler := await self._other_scaler(body):
            output.warn(f"{scaler} also sets the size, and may change it again")
        await self._follow(replicas)

    async def restart(self) -> None:
        body = await lookup.deployment(self.kube, self.name)
        if body["spec"].get("paused"):
            raise CommandError(f"{_title(body)} is paused: unset spec.paused first")
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        template = {"metadata": {"annotations": {names.RESTARTED_AT_ANNOTATION: now}}}
        await self.kube.patch(
            LLM_DEPLOYMENTS, body, {"spec": {"podTemplate": template}}, lock=False
        )
        self._print(f"{_title(body)} is restarting")
        await self._follow(None)

    async def undo(self, number: int | None) -> None:
        for attempts_left in reversed(range(ATTEMPTS)):
            found = await History.fetch(self.kube, self.name)
            body, entry = found.deployment, found.numbered(number) if number else found.previous()
            if body["spec"].get("paused"):
                raise CommandError(f"{_title(body)} is paused: unset spec.paused first")
            try:
                await self.kube.replace(LLM_DEPLOYMENTS, body | {"spec": found.spec_at(entry)})
                break
            except KubeError as error:
                # The operator may have written the status meanwhile.
                if not (error.stale and attempts_left):
                    raise
        done = "is already at" if entry == found.current else "is going back to"
        self._print(f"{_title(body)} {done} revision {entry.number}")
        await self._follow(None)

    async def _follow(self, replicas: int | None) -> None:
        if self.seconds is None:
            body = await lookup.deployment(self.kube, self.name)
        else:
            body = await self._await_ready(replicas, self.seconds)
        if self.output_format is Format.JSON:
            output.show_json(body)

    async def _await_ready(self, replicas: int | None, seconds: int) -> Json:
        began, printed = time.monotonic(), None
        while True:
            body, progress, ready = await self._poll(replicas)
            waited = time.monotonic() - began
            if progress != printed:
                printed = progress
                self._print(f"{waited:5.0f}s  {progress}")
            if ready:
                return body
            if waited >= seconds:
                raise CommandError(f"not ready after {seconds} s; the change stands. {progress}")
            await asyncio.sleep(POLL_SECONDS)

    async def _poll(self, replicas: int | None) -> tuple[Json, str, bool]:
        try:
            body = await lookup.deployment(self.kube, self.name)
        except KubeError as error:
            if error.status and error.status < HTTPStatus.TOO_MANY_REQUESTS:
                raise
            return {}, str(error), False
        if replicas not in (None, size := body["spec"]["replicas"]):
            raise CommandError(f"something else has set the size to {size} meanwhile")
        if not (now := current_condition(stored_status(body), body["metadata"]["generation"])):
            return body, "The operator has not seen the change yet", False
        progress = f"{now.type} ({now.reason}): {now.message}"
        if now.reason in FINAL_STALLS:
            raise CommandError(progress)
        return body, progress, now.type == "Ready"

    async def _other_scaler(self, body: Json) -> str | None:
        # RBAC may allow scaling but not listing HPAs.
        with suppress(KubeError):
            for hpa in (await self.kube.list(HPAS, self.kube.namespace))[0]:
                if target_of(hpa) == key_of(body):
                    return f"HorizontalPodAutoscaler {hpa['metadata']['name']}"
        return "spec.autoscaling" if "autoscaling" in body["spec"] else None

    def _print(self, line: str) -> None:
        typer.echo(line, err=self.output_format is Format.JSON)


def _title(body: Json) -> str:
    return "{namespace}/{name}".format_map(body["metadata"])
