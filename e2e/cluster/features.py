"""What the cluster turns on beyond its release's defaults."""

from e2e.cluster.tools import KUBERNETES_MINOR

HAS_DRA = KUBERNETES_MINOR >= 34
GATES = {"DRADeviceTaints": True} if HAS_DRA else {}
APIS = {"resource.k8s.io/v1alpha3": "true"} if HAS_DRA else {}


def as_flag(settings: dict[str, bool] | dict[str, str]) -> str:
    return ",".join(f"{name}={str(value).lower()}" for name, value in settings.items())
