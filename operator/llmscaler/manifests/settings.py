"""What the administrator, not the resource, decides about pods."""

from typing import Literal

from pydantic import Field

from llmscaler.api.base import Json, Model
from llmscaler.api.engine import EngineType


class PodSettings(Model):
    sidecar_image: str
    sidecar_pull_policy: str = "IfNotPresent"
    sidecar_resources: Json = Field(default_factory=dict)
    log_format: Literal["json", "text"] = "text"
    engine_images: dict[EngineType, str] = Field(default_factory=dict)
    image_pull_secrets: list[Json] = Field(default_factory=list)
    # Merged over our defaults, and under each resource's podTemplate.
    template: Json = Field(default_factory=dict)
    allow_host_access: bool = False
    # False where admission assigns the group itself, as OpenShift does.
    set_fs_group: bool = True
