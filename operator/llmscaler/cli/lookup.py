"""Finds what the user has named, and says why if it is not there."""

import asyncio
import re
from difflib import get_close_matches
from http import HTTPStatus

from pydantic import ValidationError

from llmscaler.api import names
from llmscaler.api.base import Json
from llmscaler.api.sidecar import STATE_PATH, SidecarState
from llmscaler.cli.runner import CommandError
from llmscaler.kube.client import Kube, KubeError, or_none
from llmscaler.kube.kinds import LLM_DEPLOYMENTS, PODS
from llmscaler.kube.objects import has_ended

STATE_TIMEOUT_SECONDS = 3

DEPLOYMENT_WORDS = ("llm", names.KIND.lower(), names.PLURAL)
POD_WORDS = ("po", "pod", "pods")


def bare(name: str, words: tuple[str, ...]) -> str:
    """Takes `kind/name` too, as `kubectl get --output=name` prints it."""
    kind, slash, rest = name.partition("/")
    plain = rest if slash and kind.partition(".")[0].lower() in words else name
    if not re.fullmatch(r"[a-z0-9]([-a-z0-9.]*[a-z0-9])?", plain):
        raise CommandError(f"{name!r} is not a name: those have lower-case letters, digits, dashes")
    return plain


async def deployments(kube: Kube, namespace: str | None) -> list[Json]:
    try:
        return (await kube.list(LLM_DEPLOYMENTS, namespace))[0]
    except KubeError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            raise CommandError(f"this cluster has no {names.KIND} CRD: install the chart") from None
        raise


async def deployment(kube: Kube, name: str) -> Json:
    name = bare(name, DEPLOYMENT_WORDS)
    if body := await or_none(kube.get(LLM_DEPLOYMENTS, kube.namespace, name)):
        return body
    others = [each["metadata"]["name"] for each in await deployments(kube, kube.namespace)]
    hint = "".join(f"; did you mean {each}?" for each in get_close_matches(name, others, 1))
    raise CommandError(f"namespace {kube.namespace} has no {names.KIND} {name}{hint}")


async def state_of(kube: Kube, pod: Json) -> SidecarState | None:
    """Through the API server's proxy. None if the user may not use it, or nothing answers."""
    metadata, status = pod["metadata"], pod.get("status", {})
    if not status.get("podIP") or has_ended(pod):
        return None
    path = PODS.path(metadata["namespace"], f"{metadata['name']}:{names.CONTROL_PORT}")
    try:
        async with asyncio.timeout(STATE_TIMEOUT_SECONDS):
            return SidecarState.model_validate(await kube.read(f"{path}/proxy{STATE_PATH}"))
    except (KubeError, TimeoutError, ValidationError):
        return None
