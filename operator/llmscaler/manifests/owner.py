"""The LLMDeployment that an object belongs to."""

from dataclasses import dataclass

from llmscaler.api import names
from llmscaler.api.base import Json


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
        return {**self.reference, "controller": True}

    def metadata(self, name: str, labels: dict[str, str] | None = None) -> Json:
        return {
            "namespace": self.namespace,
            "name": name,
            "labels": {names.PART_OF_LABEL: names.PART_OF, **(labels or {})},
            "ownerReferences": [self.controller],
        }
