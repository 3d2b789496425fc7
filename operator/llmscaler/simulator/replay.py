"""One run of a trace, and its score."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llmscaler.api.traffic import Target
from llmscaler.protocol.latency import is_on_time
from llmscaler.simulator.cluster import Cluster, Scaler
from llmscaler.simulator.engine import Request

DEFAULT_TARGET = Target(first_token_seconds=2, per_token_seconds=0.05)


class Arrival(NamedTuple):
    seconds: float
    prompt: int
    output: int


@dataclass(frozen=True)
class Result:
    requests: list[Request]
    on_time: list[bool]
    # For each second: the replicas that held GPUs, and those of them that served.
    held: list[int]
    serving: list[int]

    @property
    def attainment(self) -> float:
        return sum(self.on_time) / len(self.on_time)

    @property
    def refused(self) -> int:
        return sum(each.ended == math.inf for each in self.requests)

    def first_token_seconds(self) -> list[float]:
        served = (each for each in self.requests if each.ended < math.inf)
        return sorted(each.first_token - each.arrived for each in served)

    def per_token_seconds(self) -> list[float]:
        served = (each for each in self.requests if each.ended < math.inf and each.output > 1)
        return sorted((each.ended - each.first_token) / (each.output - 1) for each in served)


def replay(
    trace: Sequence[Arrival],
    cluster: Cluster,
    replicas: int,
    scaler: Scaler,
    target: Target,
    on_progress: Callable[[int], None] = lambda ended: None,
) -> Result:
    requests, held, serving = [Request(*each) for each in trace], [], []
    for _ in cluster.run(requests, replicas, scaler):
        held.append(len(cluster.pods))
        serving.append(len(cluster.serving))
        on_progress(len(cluster.ended))

    def passes(request: Request) -> bool:
        extra = request.first_token - request.arrived - cluster.profile.idle_prefill(request.prompt)
        return is_on_time(target, extra, request.ended - request.first_token, request.output)

    return Result(requests, [*map(passes, requests)], held, serving)


def percentile(ordered: Sequence[float], percent: float) -> float | None:
    return ordered[max(math.ceil(len(ordered) * percent / 100) - 1, 0)] if ordered else None
