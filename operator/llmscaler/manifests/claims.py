"""GPUs by DRA: the claim that `gpu.deviceClassName` asks for, and those that a template names."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress

from llmscaler.api import names
from llmscaler.api.base import Json
from llmscaler.api.spec import Revision
from llmscaler.manifests.merge import merge
from llmscaler.manifests.params import Owner

CLAIM = "llmscaler-gpus"


def template(owner: Owner, revision: Revision) -> Json | None:
    device_class, count = revision.gpu.device_class_name, revision.gpus_per_pod
    if not (device_class and count):
        return None
    # It cannot be changed, and a deleted namesake's may be about to go.
    digest = hashlib.sha256(f"{owner.uid} {device_class} {count}".encode()).hexdigest()[:10]
    request = {"name": "gpus", "exactly": {"deviceClassName": device_class, "count": count}}
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaimTemplate",
        "metadata": owner.metadata(f"{owner.name}-gpus-{digest}"),
        "spec": {"spec": {"devices": {"requests": [request]}}},
    }


def with_our_claim(pod: Json, owner: Owner, revision: Revision) -> Json:
    if (ours := template(owner, revision)) is None:
        return pod
    engine = {"name": names.ENGINE_CONTAINER, "resources": {"claims": [{"name": CLAIM}]}}
    claim = {"name": CLAIM, "resourceClaimTemplateName": ours["metadata"]["name"]}
    return merge(pod, {"spec": {"containers": [engine], "resourceClaims": [claim]}})


def of_the_engine(pod: Json) -> Iterator[Json]:
    """The entries of `resourceClaims` that templates have given the engine's container."""
    # What makes no sense is for the API server to refuse.
    with suppress(LookupError, TypeError, AttributeError):
        used = {each["name"] for each in pod["spec"]["containers"][0]["resources"]["claims"]}
        yield from (
            each for each in pod["spec"]["resourceClaims"] if each["name"] in used - {CLAIM}
        )
