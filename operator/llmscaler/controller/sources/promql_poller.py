"""Keeps the answers to each deployment's PromQL queries fresh, beside the loop."""

import asyncio
import math
from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass, field

from llmscaler.kube.store import Key
from llmscaler.promql import Prometheus, QueryError

INTERVAL_SECONDS = 2
# Counts the wait for a thread too, so that no answer outlives a Prometheus that hangs.
DEADLINE_SECONDS = 10


@dataclass
class _Poll:
    answer: float | str = "no answer yet"
    task: asyncio.Task[None] = field(init=False)


class PromQLPoller:
    def __init__(
        self,
        prometheus: Prometheus | None,
        tasks: asyncio.TaskGroup,
        on_change: Callable[[Key], None],
    ) -> None:
        self._prometheus = prometheus
        self._tasks = tasks
        self._on_change = on_change
        self._polls: dict[Key, dict[str, _Poll]] = {}

    def results(self, key: Key, queries: Iterable[str]) -> dict[str, float | str]:
        """Each one's latest value, or why there is none."""
        if self._prometheus is None:
            return dict.fromkeys(queries, "the chart's prometheus.url is not set")
        polls = self._polls.get(key, {})
        return {query: polls.get(query, _Poll()).answer for query in queries}

    def follow(self, key: Key, queries: Set[str]) -> None:
        """Poll exactly these."""
        if self._prometheus is None:
            return
        polls = self._polls.pop(key, {})
        for query in polls.keys() - queries:
            polls.pop(query).task.cancel()
        for query in queries - polls.keys():
            poll = polls[query] = _Poll()
            poll.task = self._tasks.create_task(
                self._keep_polling(self._prometheus, key, query, poll)
            )
        if polls:
            self._polls[key] = polls

    async def _keep_polling(
        self, prometheus: Prometheus, key: Key, query: str, poll: _Poll
    ) -> None:
        while True:
            before, poll.answer = poll.answer, await answer(prometheus, query)
            if poll.answer != before:
                self._on_change(key)
            await asyncio.sleep(INTERVAL_SECONDS)


async def answer(prometheus: Prometheus, query: str) -> float | str:
    try:
        series = await asyncio.wait_for(prometheus.query(query), DEADLINE_SECONDS)
    except QueryError as error:
        return str(error)
    except TimeoutError:
        return "Prometheus did not answer in time"
    if len(series) != 1:
        return (
            f"the result has {len(series)} series: use sum()" if series else "the result is empty"
        )
    value = series[0].value
    return value if math.isfinite(value) and value >= 0 else f"the result is {value}"
