"""When each pod had its GPUs: from being bound to a node until the scheduler may reuse them."""

import time
from dataclasses import dataclass
from math import inf

from e2e.bench.contenders import GPU, owner
from e2e.harness.kubectl import Json
from e2e.harness.namespace import Namespace


@dataclass
class Holding:
    pod: str
    owner: str
    gpus: int
    began: float
    ended: float = inf
    ip: str | None = None


class Holdings:
    def __init__(self, space: Namespace) -> None:
        self._space = space
        self._by_uid: dict[str, Holding] = {}
        space.on_pod_change = self._look

    def of(self, name: str) -> list[Holding]:
        return [each for each in self._by_uid.values() if each.owner == name]

    async def next_to_end(self, name: str, after: float) -> Holding:
        return await self._space.until(
            lambda: next((each for each in self.of(name) if after < each.ended < inf), None),
            f"a pod of {name} to give its GPU back",
        )

    def gpu_seconds(self, name: str, start: float, end: float) -> float:
        return sum(
            each.gpus * max(min(each.ended, end) - max(each.began, start), 0)
            for each in self.of(name)
        )

    def peak(self, name: str) -> int:
        held = self.of(name)
        return max(
            sum(each.gpus for each in held if each.began <= new.began < each.ended) for new in held
        )

    def _look(self) -> None:
        now = time.monotonic()
        live = {pod["metadata"]["uid"]: pod for pod in self._space.all_pods.values() if _holds(pod)}
        for uid, pod in live.items():
            limits = pod["spec"]["containers"][0]["resources"].get("limits", {})
            new = Holding(pod["metadata"]["name"], owner(pod), int(limits.get(GPU, 0)), now)
            holding = self._by_uid.setdefault(uid, new)
            holding.ip = holding.ip or pod["status"].get("podIP")
        for uid in self._by_uid.keys() - live.keys():
            self._by_uid[uid].ended = min(self._by_uid[uid].ended, now)


def _holds(pod: Json) -> bool:
    return "nodeName" in pod["spec"] and pod["status"]["phase"] not in ("Succeeded", "Failed")
