"""The operator's settings: a YAML file that the chart writes."""

from pathlib import Path
from typing import Self

import yaml
from pydantic import ConfigDict, Field, ValidationError

from llmscaler.api.base import Model, explain
from llmscaler.gpu.settings import EvidenceSettings
from llmscaler.manifests.settings import PodSettings
from llmscaler.promql import PrometheusSettings


class SettingsError(Exception):
    """The settings cannot be read."""


class Settings(Model):
    model_config = ConfigDict(extra="forbid")

    # Where the Lease, the signing key and the node agents are.
    namespace: str
    # Names the Lease and the signing key's Secret.
    name: str = "llmscaler"
    health_port: int | None = None
    pods: PodSettings
    prometheus: PrometheusSettings | None = None
    gpu_evidence: EvidenceSettings = Field(default_factory=EvidenceSettings)
    # How many nodes may be tainted for a leak at once. 0 forbids it.
    max_tainted_nodes: int = Field(0, ge=0)
    metrics_api_port: int | None = None

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            return cls.model_validate(yaml.safe_load(path.read_bytes()))
        except yaml.YAMLError as error:
            raise SettingsError(f"{path} is not YAML: {error}") from error
        except ValidationError as error:
            raise SettingsError(f"{path}: {explain(error)}") from error
