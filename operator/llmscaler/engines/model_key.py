"""Tells engines that give the same meaning to a token, and so can take over each other's work."""

import hashlib
import json

from llmscaler.api.spec import Revision
from llmscaler.engines import ENGINES


def model_key(revision: Revision) -> str:
    engine = revision.engine
    args = ENGINES[engine.type].model_args(engine.args or [])
    parts: list[object] = [revision.model, engine.type, engine.command, args]
    pod = (revision.pod_template or {}).get("spec")
    # A template can add arguments too. What a path holds is up to the image and the volumes.
    parts.append(_values(pod, "args"))
    if revision.model.startswith(("/", ".")):
        parts += [engine.image, revision.cache and revision.cache.claim_name]
        parts += [_values(pod, name) for name in ("image", "volumes", "volumeMounts")]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:10]


def _values(value: object, name: str) -> list[object]:
    """At any depth, since nothing has checked a template's shape."""
    if isinstance(value, dict):
        return [value[name]] if name in value else _values(list(value.values()), name)
    return (
        [found for each in value for found in _values(each, name)]
        if isinstance(value, list)
        else []
    )
