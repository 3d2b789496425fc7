"""The Secret that keeps other pods out of a deployment's runtime."""

from llmscaler.api.base import Json
from llmscaler.api.engine import SecretKeyRef
from llmscaler.engines.runtimes.base import Runtime
from llmscaler.manifests import env
from llmscaler.manifests.params import Owner


def variable(owner: Owner, runtime: Runtime) -> list[Json]:
    return env.from_secret(runtime.token_env, _reference(owner, runtime))


def _reference(owner: Owner, runtime: Runtime) -> SecretKeyRef:
    # With the UID in the name, it is neither a user's Secret nor that of a deleted namesake.
    return SecretKeyRef(name=f"{owner.name}-{runtime.name.lower()}-{owner.uid[:8]}", key="token")


def secret(owner: Owner, runtime: Runtime, token: str) -> Json:
    where = _reference(owner, runtime)
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": owner.metadata(where.name),
        "immutable": True,
        "stringData": {where.key: token},
    }
