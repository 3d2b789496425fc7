"""DeviceTaintRules, which keep new claims off one device. Their version follows the cluster's."""

import hashlib
from http import HTTPStatus

from llmscaler.api import names
from llmscaler.api.base import Json
from llmscaler.api.gpus import DraDevice
from llmscaler.kube.client import Kube, KubeError, or_none
from llmscaler.kube.kinds import DEVICE_TAINT_RULES


async def add(kube: Kube, node: Json, device: DraDevice) -> str | None:
    """Returns the rule's name, or None if the cluster has no such API."""
    name = f"llmscaler-{hashlib.sha256(device.to_json().encode()).hexdigest()[:16]}"
    owner = {field: node["metadata"][field] for field in ("name", "uid")}
    body = {
        "metadata": {
            "name": name,
            "labels": {names.PART_OF_LABEL: names.PART_OF},
            "ownerReferences": [{"apiVersion": "v1", "kind": "Node", **owner}],
        },
        "spec": {
            "deviceSelector": device.to_dict(),
            "taint": {"key": names.LEAK_TAINT, "effect": "NoSchedule"},
        },
    }
    for kind in DEVICE_TAINT_RULES:
        try:
            if await or_none(kube.create(kind, body)):
                return name
        except KubeError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
            return name
    return None


async def remove(kube: Kube, name: str) -> None:
    for kind in DEVICE_TAINT_RULES:
        if rule := await or_none(kube.get(kind, None, name)):
            await kube.delete(kind, rule)
            return
