"""Finds what in a podTemplate would reach into the node."""

from collections.abc import Iterator
from typing import Any

from llmscaler.api.base import Json
from llmscaler.manifests.params import PodSettings

# Those of Pod Security's baseline, and IPC_LOCK, which RDMA needs to pin its own memory.
_HARMLESS_CAPABILITIES = (
    *("AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "MKNOD", "IPC_LOCK"),
    *("NET_BIND_SERVICE", "SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT"),
)
_CONTAINER_TYPES = (None, "", "container_t", "container_init_t", "container_kvm_t")
_APP_ARMOR = "container.apparmor.security.beta.kubernetes.io/"


def refusal(template: Json | None, settings: PodSettings) -> str | None:
    if settings.allow_host_access or not (fields := ", ".join(host_access(template))):
        return None
    return f"podTemplate sets {fields}: remove that, or set the chart's allowHostAccess"


def host_access(template: Json | None) -> Iterator[str]:
    """The paths of the fields. Whatever the template holds, this does not raise."""
    spec = _at(template, "spec")
    yield from (f"spec.{name}" for name in ("hostNetwork", "hostPID", "hostIPC") if _at(spec, name))
    yield from (f"spec.{field}" for field in _unconfined(_at(spec, "securityContext")))
    annotations = _at(_at(template, "metadata"), "annotations")
    for name, value in annotations.items() if isinstance(annotations, dict) else ():
        if name.startswith(_APP_ARMOR) and value == "unconfined":
            yield f"metadata.annotations[{name}]"
    for index, volume in enumerate(_items(spec, "volumes")):
        if _at(volume, "hostPath") is not None:
            yield f"spec.volumes[{index}].hostPath"
    for kind in ("containers", "initContainers"):
        for index, container in enumerate(_items(spec, kind)):
            yield from (f"spec.{kind}[{index}].{field}" for field in _in_container(container))


def _in_container(container: Any) -> Iterator[str]:
    context = _at(container, "securityContext")
    yield from _unconfined(context)
    if _at(context, "privileged"):
        yield "securityContext.privileged"
    if _at(context, "procMount") not in (None, "Default"):
        yield "securityContext.procMount"
    added = _items(_at(context, "capabilities"), "add")
    if any(capability not in _HARMLESS_CAPABILITIES for capability in added):
        yield "securityContext.capabilities.add"
    if any(_at(port, "hostPort") for port in _items(container, "ports")):
        yield "ports[].hostPort"


def _unconfined(context: Any) -> Iterator[str]:
    for profile in ("seccompProfile", "appArmorProfile"):
        if _at(_at(context, profile), "type") == "Unconfined":
            yield f"securityContext.{profile}"
    labels = _at(context, "seLinuxOptions")
    if _at(labels, "user") or _at(labels, "role") or _at(labels, "type") not in _CONTAINER_TYPES:
        yield "securityContext.seLinuxOptions"


def _at(value: Any, field: str) -> Any:
    return value.get(field) if isinstance(value, dict) else None


def _items(value: Any, field: str) -> list[Any]:
    found = _at(value, field)
    return found if isinstance(found, list) else []
