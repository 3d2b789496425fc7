"""The milestones of each pod that leaves, as the API server showed them."""

from collections.abc import Callable
from dataclasses import dataclass, field

from e2e.harness.kubectl import Json

MILESTONES = ("gate closed", "drained", "engine stopped", "GPU confirmed free", "pod gone")
_EVENT_MILESTONES = {
    "Drained": "drained",
    "EngineStopped": "engine stopped",
    "GPUReleased": "GPU confirmed free",
}


def condition(body: Json, kind: str) -> Json:
    conditions = body.get("status", {}).get("conditions", [])
    return next((each for each in conditions if each["type"] == kind), {})


def gate_is_open(pod: Json) -> bool:
    return bool(condition(pod, "llmscaler.dev/serving").get("status") == "True")


@dataclass
class Departures:
    on_milestone: Callable[[str, str, str], None] = lambda pod, milestone, detail: None
    # Resource versions come from one counter in etcd, so they order pods' changes and Events.
    versions: dict[str, dict[str, int]] = field(default_factory=dict)

    def see_pod(self, change: str, pod: Json) -> None:
        name = pod["metadata"]["name"]
        if condition(pod, "llmscaler.dev/serving").get("reason") == "Draining":
            self._reach(name, "gate closed", pod)
        if change == "DELETED":
            self._reach(name, "pod gone", pod)

    def see_event(self, event: Json) -> None:
        if milestone := _EVENT_MILESTONES.get(event["reason"]):
            subject, _, detail = event["message"].partition(": ")
            self._reach(subject.split()[0], milestone, event, detail)

    def gone(self) -> list[str]:
        return [pod for pod, reached in self.versions.items() if "pod gone" in reached]

    def order(self, pod: str) -> tuple[str, ...]:
        reached = self.versions[pod]
        return tuple(sorted(reached, key=reached.__getitem__))

    def out_of_order(self) -> dict[str, tuple[str, ...]]:
        return {pod: self.order(pod) for pod in self.gone() if self.order(pod) != MILESTONES}

    def _reach(self, pod: str, milestone: str, body: Json, detail: str = "") -> None:
        reached = self.versions.setdefault(pod, {})
        if milestone not in reached:
            reached[milestone] = int(body["metadata"]["resourceVersion"])
            self.on_milestone(pod, milestone, detail)
