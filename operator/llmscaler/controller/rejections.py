"""What the API server has refused of each deployment's spec. Forgetting it is harmless."""

from collections.abc import Mapping

from llmscaler.api.base import Json
from llmscaler.kube.kinds import Kind
from llmscaler.kube.store import Key
from llmscaler.state.world import Rejection

# A kind of child, or for a pod the digest of its revision.
Subject = Kind | str


class Rejections:
    def __init__(self) -> None:
        self._specs: dict[Key, object] = {}
        self._rejections: dict[Key, dict[Subject, Rejection]] = {}

    def of(self, key: Key, body: Json | None) -> Mapping[Subject, Rejection]:
        return self._rejections[key] if body and self._specs.get(key) == _spec_of(body) else {}

    def follow(self, key: Key, body: Json | None) -> None:
        """Forgets those of any other spec."""
        if body is None:
            self._specs.pop(key, None)
            self._rejections.pop(key, None)
        elif self._specs.get(key) != (spec := _spec_of(body)):
            self._specs[key], self._rejections[key] = spec, {}

    def add(self, key: Key, subject: Subject, rejection: Rejection) -> None:
        self._rejections[key][subject] = rejection

    def clear(self, key: Key, subject: Subject) -> None:
        self._rejections[key].pop(subject, None)


def _spec_of(body: Json) -> object:
    # An autoscaler's changes say nothing about whether a rejection still holds.
    return body["metadata"]["uid"], {**body.get("spec", {}), "replicas": None}
