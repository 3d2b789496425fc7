"""The operator's settings: a YAML file that the chart writes."""

import re
from pathlib import Path
from typing import Self

import yaml
from pydantic import ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from llmscaler.api.base import Model, explain
from llmscaler.common.models import merged
from llmscaler.engines import ENGINES
from llmscaler.gpu.settings import EvidenceSettings
from llmscaler.manifests.params import PodSettings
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
    # The only namespace whose LLMDeployments are served. Without it, all are.
    watch_namespace: str | None = None
    # Where the engines' default images are mirrored, under their usual paths.
    image_registry: str | None = None
    pods: PodSettings
    prometheus: PrometheusSettings | None = None
    gpu_evidence: EvidenceSettings = Field(default_factory=EvidenceSettings)
    # How many nodes may be tainted for a leak at once. 0 forbids it.
    max_tainted_nodes: int = Field(0, ge=0)
    # Keys of further taints that announce a node's end. A `*` stands for any text.
    departure_taints: list[str] = Field(default_factory=list)
    metrics_api_port: int | None = None

    @field_validator("pods")
    @classmethod
    def _mirror_default_images(cls, pods: PodSettings, info: ValidationInfo) -> PodSettings:
        if not (registry := info.data.get("image_registry")):
            return pods
        mirrored = {
            kind: f"{registry}/{_without_registry(engine.default_image)}"
            for kind, engine in ENGINES.items()
            if engine.default_image
        }
        images = mirrored | pods.engine_images
        return merged(pods, PodSettings(sidecar_image=pods.sidecar_image, engine_images=images))

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            return cls.model_validate(yaml.safe_load(path.read_bytes()))
        except yaml.YAMLError as error:
            raise SettingsError(f"{path} is not YAML: {error}") from error
        except ValidationError as error:
            raise SettingsError(f"{path}: {explain(error)}") from error


def _without_registry(image: str) -> str:
    return re.sub(r"^([^/]*[.:][^/]*|localhost)/", "", image)
