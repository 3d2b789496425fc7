"""Merges one pod fragment over another, much as `kubectl patch` would."""

import re
from typing import Any

from llmscaler.api.base import Json

# Lists whose items are matched by a key.
_MERGE_KEYS = {
    "containers": "name",
    "initContainers": "name",
    "env": "name",
    "volumes": "name",
    "imagePullSecrets": "name",
    "resourceClaims": "name",
    "claims": "name",
    "volumeMounts": "mountPath",
    "ports": "containerPort",
    "readinessGates": "conditionType",
}
# Items that hold one of several sources, so that half of each would be invalid.
_REPLACED_ITEMS = {"env", "volumes", "volumeMounts", "resourceClaims"}
_APPENDED_LISTS = {"tolerations", "finalizers"}
_REPLACED_FIELDS = {"preStop", "startupProbe", "readinessProbe"}
_REFERENCE = re.compile(r"\$\(([^()]+)\)")


def merge(base: Json, overlay: Json) -> Json:
    """A null in the overlay removes the field."""
    merged = dict(base)
    for field, value in overlay.items():
        merged[field] = _merge_field(field, base.get(field), value)
    return {field: value for field, value in merged.items() if value is not None}


def _merge_field(field: str, old: Any, new: Any) -> Any:
    if isinstance(new, dict) and field not in _REPLACED_FIELDS:
        return merge(old if isinstance(old, dict) else {}, new)
    if isinstance(old, list) and isinstance(new, list):
        if field in _APPENDED_LISTS:
            return old + [item for item in new if item not in old]
        if field in _MERGE_KEYS and all(isinstance(item, dict) for item in old + new):
            return _merge_items(field, old, new)
    return new


def _merge_items(field: str, old: list[Json], new: list[Json]) -> list[Json]:
    key = _MERGE_KEYS[field]
    items = {str(item.get(key)): item for item in old}
    for item in new:
        name = str(item.get(key))
        items[name] = item if field in _REPLACED_ITEMS else merge(items.get(name, {}), item)
    if field == "env":
        overridden = (item for item in old if items[str(item.get(key))] != item)
        return _definitions_first(items, {str(item.get(key)) for item in overridden})
    return list(items.values())


def _definitions_first(variables: dict[str, Json], overridden: set[str]) -> list[Json]:
    """Kubernetes expands $(NAME) only from earlier in the list, where an override may now stand."""
    ordered: dict[str, Json] = {}
    seen: set[str] = set()
    for first in variables:
        stack = [first]
        while stack:
            name = stack[-1]
            if name not in seen and (name != first or name in overridden):
                seen.add(name)
                used = _REFERENCE.findall(str(variables[name].get("value")))
                stack += [each for each in reversed(used) if each in variables and each not in seen]
            else:
                seen.add(stack.pop())
                ordered.setdefault(name, variables[name])
    return list(ordered.values())
