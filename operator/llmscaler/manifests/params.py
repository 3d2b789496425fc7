"""What objects are built from: their owner, the administrator's settings, a pod's parameters."""

from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from llmscaler.api import names
from llmscaler.api.base import Json, Model
from llmscaler.api.engine import EngineType
from llmscaler.api.spec import Revision


@dataclass(frozen=True)
class Owner:
    namespace: str
    name: str
    uid: str

    @property
    def reference(self) -> Json:
        return {
            "apiVersion": names.API_VERSION,
            "kind": names.KIND,
            "name": self.name,
            "uid": self.uid,
        }

    @property
    def controller(self) -> Json:
        return {**self.reference, "controller": True, "blockOwnerDeletion": True}

    def metadata(self, name: str, labels: dict[str, str] | None = None) -> Json:
        return {
            "namespace": self.namespace,
            "name": name,
            "labels": {names.PART_OF_LABEL: names.PART_OF, **(labels or {})},
            "ownerReferences": [self.controller],
        }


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


@dataclass(frozen=True)
class PodParams:
    owner: Owner
    revision: Revision
    name: str
    # The name of the engine's leader pod. Any pod but a follower leads its own.
    engine: str
    image: str
    hook_token: str
    public_key: str
    # Set on a follower: the first in an elastic engine, the second in one with several nodes.
    leader_ip: str | None = None
    node_rank: int = 0
    # A claim in its podTemplate is for GPUs.
    template_claims_gpus: bool = False

    @property
    def has_gpus(self) -> bool:
        return self.revision.gpus_per_pod > 0 or self.template_claims_gpus

    @property
    def gpu_limit(self) -> int:
        is_by_claim = self.template_claims_gpus or self.revision.gpu.device_class_name
        return 0 if is_by_claim else self.revision.gpus_per_pod

    @property
    def leads(self) -> bool:
        return self.leader_ip is None and self.node_rank == 0

    def metadata(self, labels: dict[str, str]) -> Json:
        annotations: Json = {
            names.REVISION_ANNOTATION: self.revision.to_json(),
            names.PUBLIC_KEY_ANNOTATION: self.public_key,
            # A null removes what a podTemplate has put there.
            names.PROGRESS_ANNOTATION: None,
            names.LEADER_IP_ANNOTATION: self.leader_ip,
        }
        labels = {**labels, names.MEMBER_LABEL: self.owner.name}
        # An activator or a balancer gets it when its gate opens.
        if self.leads and names.ENGINE_LABEL in labels:
            labels[names.SERVICE_LABEL] = self.owner.name
        return {**self.owner.metadata(self.name, labels), "annotations": annotations}
