"""Finds out whether the claims that a podTemplate gives an engine are for GPUs."""

from http import HTTPStatus

from llmscaler.api import dra
from llmscaler.api.base import Json
from llmscaler.kube import kinds
from llmscaler.kube.client import Kube, KubeError, or_none
from llmscaler.manifests.claims import of_the_engine

_SOURCES = {"resourceClaimTemplateName": kinds.CLAIM_TEMPLATES, "resourceClaimName": kinds.CLAIMS}


async def claims_gpus(kube: Kube, pod: Json) -> bool:
    entries = list(of_the_engine(pod))
    # Before 1.34 a claim has another API, and the pod keeps what it asks for.
    if not (entries and await or_none(kube.read(kinds.CLAIMS.root))):
        return False
    for entry in entries:
        for name in await _classes(kube, pod["metadata"]["namespace"], entry):
            if dra.is_gpu_class(name, await or_none(kube.get(kinds.DEVICE_CLASSES, None, name))):
                return True
    return False


async def _classes(kube: Kube, namespace: str, entry: Json) -> list[str]:
    for field, kind in _SOURCES.items():
        if name := entry.get(field):
            if body := await or_none(kube.get(kind, namespace, str(name))):
                return dra.classes_of(body)
            # A pod that was made now might ask for its GPUs twice, for good.
            message = f"podTemplate has the {field} {name}, which does not exist: create it"
            raise KubeError(message, HTTPStatus.UNPROCESSABLE_ENTITY)
    return []
