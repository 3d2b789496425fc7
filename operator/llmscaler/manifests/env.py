"""Entries of a container's `env`."""

from llmscaler.api.base import Json
from llmscaler.api.engine import SecretKeyRef


def plain(values: dict[str, str]) -> list[Json]:
    return [{"name": name, "value": value} for name, value in values.items()]


def from_field(name: str, path: str) -> Json:
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}


def from_secret(name: str, reference: SecretKeyRef | None) -> list[Json]:
    return [{"name": name, "valueFrom": {"secretKeyRef": reference.to_dict()}}] if reference else []


POD_IP = from_field("POD_IP", "status.podIP")
POD_UID = from_field("POD_UID", "metadata.uid")
