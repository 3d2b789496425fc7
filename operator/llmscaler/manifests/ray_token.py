"""The Secret that keeps other pods out of a deployment's Ray clusters."""

from llmscaler.api.base import Json
from llmscaler.api.engine import SecretKeyRef
from llmscaler.manifests.params import Owner


def reference(owner: Owner) -> SecretKeyRef:
    # With the UID in the name, it is neither a user's Secret nor that of a deleted namesake.
    return SecretKeyRef(name=f"{owner.name}-ray-{owner.uid[:8]}", key="token")


def secret(owner: Owner, token: str) -> Json:
    where = reference(owner)
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": owner.metadata(where.name),
        "immutable": True,
        "stringData": {where.key: token},
    }
