"""A node's taint, and the annotation that says which leaks it stands for."""

from datetime import datetime

from pydantic import TypeAdapter, ValidationError

from llmscaler.api import names
from llmscaler.api.base import Json, Model
from llmscaler.api.status import Leak


class Entry(Model):
    leak: Leak
    namespace: str
    deployment: str
    pod: str = ""
    since: datetime


_ENTRIES = TypeAdapter(list[Entry])


def is_tainted(node: Json) -> bool:
    return any(taint["key"] == names.LEAK_TAINT for taint in node["spec"].get("taints", []))


def read(node: Json) -> list[Entry]:
    """Nothing, if someone has lifted the taint by hand."""
    if not is_tainted(node):
        return []
    try:
        return _ENTRIES.validate_json(node["metadata"]["annotations"][names.LEAKS_ANNOTATION])
    except (KeyError, ValidationError):
        return []


def patch(node: Json, entries: list[Entry]) -> Json:
    taints = [each for each in node["spec"].get("taints", []) if each["key"] != names.LEAK_TAINT]
    if entries:
        taints.append({"key": names.LEAK_TAINT, "effect": "NoSchedule"})
    annotation = _ENTRIES.dump_json(entries).decode() if entries else None
    return {
        "metadata": {"annotations": {names.LEAKS_ANNOTATION: annotation}},
        "spec": {"taints": taints},
    }
