"""A node's annotation of its leaks, and the taint for those that have no DeviceTaintRule."""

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
    # The DeviceTaintRule that takes out this one GPU.
    rule: str | None = None


_ENTRIES = TypeAdapter(list[Entry])


def is_tainted(node: Json) -> bool:
    return any(taint["key"] == names.LEAK_TAINT for taint in node["spec"].get("taints", []))


def has_leaks(node: Json) -> bool:
    return is_tainted(node) or bool(read(node))


def read(node: Json) -> list[Entry]:
    """Without those whose taint someone has lifted by hand."""
    try:
        entries = _ENTRIES.validate_json(node["metadata"]["annotations"][names.LEAKS_ANNOTATION])
    except (KeyError, ValidationError):
        return []
    return [each for each in entries if each.rule or is_tainted(node)]


def patch(node: Json, entries: list[Entry]) -> Json:
    taints = [each for each in node["spec"].get("taints", []) if each["key"] != names.LEAK_TAINT]
    if any(not each.rule for each in entries):
        taints.append({"key": names.LEAK_TAINT, "effect": "NoSchedule"})
    annotation = _ENTRIES.dump_json(entries, exclude_none=True).decode() if entries else None
    return {
        "metadata": {"annotations": {names.LEAKS_ANNOTATION: annotation}},
        "spec": {"taints": taints},
    }
