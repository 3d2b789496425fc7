"""A cache of one kind, fed by its watch, by our own writes and by periodic lists."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable

from llmscaler.api.base import Json

Key = tuple[str, str]


def key_of(body: Json) -> Key:
    return body["metadata"].get("namespace", ""), body["metadata"]["name"]


def version_of(body: Json) -> int:
    return int(body["metadata"]["resourceVersion"])


class Store:
    """The three feeds race, so the resource version decides which of them is right."""

    def __init__(
        self,
        group_of: Callable[[Json], Hashable] = key_of,
        trim: Callable[[Json], None] = lambda body: None,
    ) -> None:
        """`trim` drops, in place, what is not worth keeping of an object."""
        self.on_change: Callable[[Json | None, Json | None], None] = lambda old, new: None
        self._group_of = group_of
        self._trim = trim
        self._objects: dict[Key, Json] = {}
        self._groups: dict[Hashable, set[Key]] = defaultdict(set)
        self._removed_at: dict[Key, int] = {}
        self._listed_at = 0

    def get(self, key: Key) -> Json | None:
        return self._objects.get(key)

    def all(self) -> list[Json]:
        return list(self._objects.values())

    def group(self, group: Hashable) -> list[Json]:
        return [self._objects[key] for key in self._groups.get(group, ())]

    def compact(self, body: Json) -> Json:
        """The form in which it is kept: our own copy if we have one, so a list needs no second."""
        held = self._objects.get(key_of(body))
        if held and version_of(held) == version_of(body):
            return held
        # A third of a pod's size. Only who has set the size is of use to us.
        if managers := body["metadata"].pop("managedFields", None):
            body["metadata"]["managedFields"] = [
                {"subresource": each.get("subresource")}
                for each in managers
                if "f:replicas" in each.get("fieldsV1", {}).get("f:spec", {})
            ]
        self._trim(body)
        return body

    def put(self, body: Json) -> None:
        if version_of(body) > self._known_version(key_of(body)):
            self._set(key_of(body), self.compact(body))

    def remove(self, body: Json) -> None:
        key = key_of(body)
        if version_of(body) >= self._known_version(key):
            self._removed_at[key] = version_of(body)
            self._set(key, None)

    def correct(self, items: Iterable[Json], listed_at: int) -> None:
        """A watch that reconnects can miss a deletion, and nothing else would ever tell."""
        if listed_at < self._listed_at:
            return
        listed = {key_of(item): item for item in items}
        for item in listed.values():
            self.put(item)
        for key, body in list(self._objects.items()):
            if key not in listed and version_of(body) <= listed_at:
                self._set(key, None)
        self._listed_at = listed_at
        self._removed_at = {key: at for key, at in self._removed_at.items() if at > listed_at}

    def _known_version(self, key: Key) -> int:
        if body := self._objects.get(key):
            return version_of(body)
        return max(self._removed_at.get(key, 0), self._listed_at)

    def _set(self, key: Key, new: Json | None) -> None:
        if old := self._objects.pop(key, None):
            group = self._group_of(old)
            self._groups[group].discard(key)
            if not self._groups[group]:
                del self._groups[group]
        if new:
            self._objects[key] = new
            self._groups[self._group_of(new)].add(key)
        self.on_change(old, new)
