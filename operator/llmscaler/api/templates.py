"""Reads a podTemplate, whose shape nothing has checked."""

from llmscaler.api.base import Json


def containers(template: Json | None) -> list[Json]:
    spec = (template or {}).get("spec")
    found = spec.get("containers") if isinstance(spec, dict) else None
    return [each for each in found if isinstance(each, dict)] if isinstance(found, list) else []


def container(template: Json | None, name: str) -> Json:
    """Empty if it has none of that name."""
    return next((each for each in containers(template) if each.get("name") == name), {})


def inherited(template: Json | None) -> Json:
    """What policies, registries and taints go by. The rest would tie a pod to a GPU node."""
    sections = {
        "metadata": ("labels",),
        "spec": ("imagePullSecrets", "tolerations", "priorityClassName"),
    }
    return {
        name: kept
        for name, fields in sections.items()
        if isinstance(section := (template or {}).get(name), dict)
        and (kept := {field: section[field] for field in fields if field in section})
    }
