"""An API server in memory. An object is never changed in place, so nothing needs copying."""

from collections import defaultdict
from http import HTTPStatus

from llmscaler.kube.client import KubeError

PODS, DEPLOYMENTS, NODES = "pods", "llmdeployments", "nodes"


class ApiServer:
    def __init__(self, clock):
        self.version = 0
        # By plural and name: there is one namespace.
        self.objects = defaultdict(dict)
        self.on_event = lambda plural, body, gone: None
        self._clock = clock

    def find(self, plural, name):
        return self.objects[plural].get(name)

    def get(self, plural, name):
        if body := self.find(plural, name):
            return body
        raise KubeError(f"{plural} {name} not found", HTTPStatus.NOT_FOUND)

    def list(self, plural, selector=""):
        return [each for each in self.objects[plural].values() if selects(selector, each)]

    def create(self, plural, body):
        if self.find(plural, body["metadata"]["name"]):
            raise KubeError("it already exists", HTTPStatus.CONFLICT)
        born = {
            "uid": f"{self.version:08}-uid",
            "generation": 1,
            "creationTimestamp": self._clock.stamp(),
        }
        return self._store(plural, {**body, "metadata": body["metadata"] | born})

    def unchanged(self, plural, seen):
        """The object, if the preconditions hold."""
        body = self.get(plural, seen["metadata"]["name"])
        if body["metadata"]["resourceVersion"] != seen["metadata"]["resourceVersion"]:
            raise KubeError("the object has been modified", HTTPStatus.CONFLICT)
        return body

    def update(self, plural, body):
        metadata = body["metadata"]
        old = self.get(plural, metadata["name"])
        if body == old:
            return old
        if body.get("spec") != old.get("spec"):
            body = {**body, "metadata": metadata | {"generation": metadata["generation"] + 1}}
        gone = metadata.get("deletionGracePeriodSeconds") == 0 and not metadata.get("finalizers")
        return self._store(plural, body, gone)

    def patch(self, plural, name, patch):
        return self.update(plural, merged(self.get(plural, name), patch))

    def set_conditions(self, name, conditions, metadata=None, **status):
        """A strategic merge: a pod's conditions are matched by type."""
        before = self.get(PODS, name).get("status", {}).get("conditions", [])
        by_type = {each["type"]: each for each in [*before, *conditions]}
        status["conditions"] = [*by_type.values()]
        return self.patch(PODS, name, {"metadata": metadata or {}, "status": status})

    def delete(self, plural, name, grace=None):
        body = self.get(plural, name)
        ended = body.get("status", {}).get("phase") in ("Succeeded", "Failed")
        if plural != PODS or "nodeName" not in body["spec"] or ended:
            grace = 0
        elif grace is None:
            grace = body["spec"]["terminationGracePeriodSeconds"]
        if grace >= body["metadata"].get("deletionGracePeriodSeconds", grace + 1):
            return body
        marks = {"deletionTimestamp": self._clock.stamp(grace), "deletionGracePeriodSeconds": grace}
        return self.patch(plural, name, {"metadata": marks})

    def collect_garbage(self):
        owners = {each["metadata"]["uid"] for each in self.objects[DEPLOYMENTS].values()}
        for plural, bodies in list(self.objects.items()):
            for name, body in list(bodies.items()):
                if any(o["uid"] not in owners for o in body["metadata"].get("ownerReferences", [])):
                    self.delete(plural, name)

    def orphan_dependents(self, uid):
        for plural, bodies in list(self.objects.items()):
            for name, body in list(bodies.items()):
                if any(o["uid"] == uid for o in body["metadata"].get("ownerReferences", [])):
                    self.patch(plural, name, {"metadata": {"ownerReferences": None}})

    def _store(self, plural, body, gone=False):
        self.version += 1
        body = {**body, "metadata": body["metadata"] | {"resourceVersion": str(self.version)}}
        if gone:
            del self.objects[plural][body["metadata"]["name"]]
        else:
            self.objects[plural][body["metadata"]["name"]] = body
        self.on_event(plural, body, gone)
        return body


def merged(target, patch):
    """A JSON merge patch."""
    if not isinstance(patch, dict):
        return patch
    result = dict(target) if isinstance(target, dict) else {}
    for key, value in patch.items():
        if value is None:
            result.pop(key, None)
        else:
            result[key] = merged(result.get(key), value)
    return result


def selects(selector, body):
    wanted = {tuple(term.split("=")) for term in (selector or "").split(",") if term}
    return wanted <= body["metadata"].get("labels", {}).items()


def holds(body, kind):
    conditions = body.get("status", {}).get("conditions", []) if body else []
    return any(each["type"] == kind and each["status"] == "True" for each in conditions)


def is_deleted(body):
    return body is None or "deletionTimestamp" in body["metadata"]
