"""Notices that a worker of an elastic engine has died. vLLM does not, and its requests hang."""

import asyncio
import logging
from collections.abc import Callable, Mapping

import httpx

from llmscaler.engines import ray
from llmscaler.engines.base import EngineError
from llmscaler.sidecar.health import EngineHealth

log = logging.getLogger(__name__)

# Listing actors is what costs Ray the most.
LOOK_SECONDS = 3.0


async def watch_workers(
    dashboard: httpx.AsyncClient, health: EngineHealth, tell: Callable[[Mapping[int, str]], None]
) -> None:
    """After each look, tells what has become of each rank that has lost a process."""
    before: Mapping[int, str] = {}
    while True:
        await asyncio.sleep(LOOK_SECONDS)
        try:
            # Not only once it serves: beside a restarted sidecar, a dead engine never will.
            found = await ray.read_dead_ranks(dashboard) if health.port_is_open else {}
        except EngineError as error:
            log.debug("%s", error)
            continue
        # Seen twice: an engine that notices a death exits, and is restarted in its pod.
        tell({rank: fate for rank, fate in found.items() if rank in before})
        before = found
