"""Revisions: how the last one that served is stored, and whether two of them make the same pod."""

import json
from functools import lru_cache
from typing import Any

from llmscaler.api import names
from llmscaler.api.base import Json
from llmscaler.api.spec import Drain, Health, Release, Revision
from llmscaler.manifests import pod
from llmscaler.manifests.params import Owner, PodParams, PodSettings

# An empty label selector selects everything, and a missing one nothing.
_MEANINGFUL_IF_EMPTY = ("labelSelector", "namespaceSelector")


def controller_revision(owner: Owner, name: str, revision: Revision, number: int) -> Json:
    metadata = owner.metadata(name, {names.DEPLOYMENT_LABEL: owner.name})
    return {
        "apiVersion": "apps/v1",
        "kind": "ControllerRevision",
        "metadata": metadata | {"annotations": {names.REVISION_ANNOTATION: revision.to_json()}},
        "revision": number,
        # This is immutable byte for byte, and a patch, such as the garbage collector's, re-encodes.
        "data": {},
    }


def makes_the_same_pod(
    wanted: Revision, made_from: Revision, image: str | None, pod_defaults: Json
) -> bool:
    """But for its times and probes. `image` is the one that `made_from` resulted in."""
    if wanted == made_from:
        return True
    if (wanted.engine.type, wanted.elastic) != (made_from.engine.type, made_from.elastic):
        return False
    if made_from.engine.image is None and wanted.engine.image == image:
        engine = wanted.engine.model_copy(update={"image": None})
        wanted = wanted.model_copy(update={"engine": engine})
    # The chart's defaults may have changed since the pod was made, so they must not matter.
    return all(
        _rendered(wanted.to_json(), defaults) == _rendered(made_from.to_json(), defaults)
        for defaults in ("{}", json.dumps(pod_defaults))
    )


@lru_cache(maxsize=256)
def _rendered(document: str, pod_defaults: str) -> object:
    revision = Revision.model_validate_json(document)
    gpu = revision.gpu.model_copy(update={"release": Release()})
    revision = revision.model_copy(update={"drain": Drain(), "health": Health(), "gpu": gpu})
    params = PodParams(Owner("", "", ""), revision, "", "", revision.engine.image or "", "", "")
    body = pod.pod(params, PodSettings(sidecar_image="", template=json.loads(pod_defaults)))
    del body["metadata"]["annotations"][names.REVISION_ANNOTATION]
    return _without_empties(body)


def _without_empties(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_empties(item) for item in value]
    if not isinstance(value, dict):
        return value
    fields = {name: _without_empties(item) for name, item in value.items()}
    return {
        name: item
        for name, item in fields.items()
        if (item not in ([], {}) or name in _MEANINGFUL_IF_EMPTY) and (name, item) != ("value", "")
    }
