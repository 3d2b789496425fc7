"""Which DRA drivers and device classes stand for GPUs. Kubernetes itself has no such notion."""

import re

from llmscaler.api.base import Json

_DRIVER_IN_SELECTOR = re.compile(r"""device\.driver\s*==\s*["']([^"']+)""")


def is_gpu_driver(name: str) -> bool:
    """As NVIDIA's, AMD's and Intel's are named."""
    return name.startswith("gpu.")


def is_gpu_class(name: str, device_class: Json | None) -> bool:
    """By the driver that it selects. Only without one does its name count."""
    selectors = (device_class or {}).get("spec", {}).get("selectors", [])
    expressions = " ".join(each.get("cel", {}).get("expression", "") for each in selectors)
    if drivers := _DRIVER_IN_SELECTOR.findall(expressions):
        return any(map(is_gpu_driver, drivers))
    return bool(re.search(r"^(gpu|mig)\.|(^|[-.])gpus?$", name))


def classes_of(claim_or_template: Json) -> list[str]:
    spec = claim_or_template.get("spec", {})
    requests = spec.get("spec", spec).get("devices", {}).get("requests", [])
    choices = (c for each in requests for c in each.get("firstAvailable") or [each.get("exactly")])
    return [each["deviceClassName"] for each in choices if each]
