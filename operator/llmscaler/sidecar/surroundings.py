"""Where a sidecar runs."""

from dataclasses import dataclass

from llmscaler.api import names
from llmscaler.engines import ray


@dataclass(frozen=True)
class Surroundings:
    pod_ip: str
    pod_uid: str
    # None is every address, which `kubectl port-forward` and dual-stack Services need.
    listen_on: str | None = None
    api_key: str | None = None
    ray_token: str | None = None
    engine_url: str = f"http://127.0.0.1:{names.ENGINE_PORT}"
    dashboard_url: str = ray.DASHBOARD_URL
