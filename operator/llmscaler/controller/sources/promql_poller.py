"""Keeps the answers to each deployment's PromQL queries fresh, beside the loop."""

import asyncio
import math
from collections.abc import Callable, Sequence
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


class Queries:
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

    def follow(self, key: Key, queries: Sequence[str]) -> dict[str, float | str]:
        """Poll exactly these. Returns each one's latest value, or why there is none."""
        if self._prometheus is None:
            return dict.fromkeys(queries, "the chart's prometheus.url is not set")
        polls = self._polls.pop(key, {})
        for query in polls.keys() - queries:
            polls.pop(query).task.cancel()
        for query in set(queries) - polls.keys():
            poll = polls[query] = _Poll()
            poll.task = self._tasks.create_task(
                self._keep_asking(self._prometheus, key, query, poll)
            )
        if polls:
            self._polls[key] = polls
        return {query: poll.answer for query, poll in polls.items()}

    async def _keep_asking(self, prometheus: Prometheus, key: Key, query: str, poll: _Poll) -> None:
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
