"""Follows the Events of pods that the kubelet takes long over. A pod's status does not say why."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from datetime import datetime, timedelta

from llmscaler.api.redaction import redacted
from llmscaler.kube.client import Kube, KubeError
from llmscaler.kube.kinds import EVENTS
from llmscaler.kube.store import Key, version_of
from llmscaler.state.pod_errors import MAX_MESSAGE
from llmscaler.state.world import Pod, PodEvent

log = logging.getLogger(__name__)

SLOW_AFTER = timedelta(seconds=10)
INTERVAL_SECONDS = 10
# Of each deployment. The rest most likely wait for the same thing.
MOST_FOLLOWED = 4


class PodEvents:
    def __init__(
        self, kube: Kube, tasks: asyncio.TaskGroup, on_change: Callable[[Key], None]
    ) -> None:
        self._kube = kube
        self._tasks = tasks
        self._on_change = on_change
        self._polls: dict[Key, dict[str, asyncio.Task[None]]] = {}
        self._latest: dict[str, PodEvent] = {}

    def latest(self, uid: str) -> PodEvent | None:
        return self._latest.get(uid)

    def follow(self, key: Key, pods: Iterable[Pod], now: datetime) -> None:
        slow = sorted((pod for pod in pods if _is_slow(pod, now)), key=lambda pod: pod.created)
        uids, polls = {pod.uid for pod in slow[:MOST_FOLLOWED]}, self._polls.pop(key, {})
        for uid in polls.keys() - uids:
            polls.pop(uid).cancel()
            self._latest.pop(uid, None)
        for uid in uids - polls.keys():
            polls[uid] = self._tasks.create_task(self._keep_polling(key, uid))
        if polls:
            self._polls[key] = polls

    async def _keep_polling(self, key: Key, uid: str) -> None:
        while True:
            try:
                found, _ = await self._kube.list(EVENTS, key[0], fields=f"involvedObject.uid={uid}")
            except KubeError as error:
                log.warning("cannot read the Events of %s/%s: %s", *key, error)
            else:
                # A startup probe fails until its container is up.
                telling = (each for each in found if each.get("reason") != "Unhealthy")
                if last := max(telling, key=version_of, default=None):
                    message = redacted(last.get("message", ""))[:MAX_MESSAGE]
                    is_warning = last.get("type") == "Warning"
                    self._latest[uid] = PodEvent(last.get("reason", ""), message, is_warning)
                    self._on_change(key)
            await asyncio.sleep(INTERVAL_SECONDS)


def _is_slow(pod: Pod, now: datetime) -> bool:
    stage = None if pod.leaving or pod.problem else pod.stage
    return stage is not None and stage.name == "Setup" and now - stage.since >= SLOW_AFTER
