"""Each contender has a ladder of settings, from the thriftiest up, and may have variants."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from e2e.bench.scaling import peers
from llmscaler.api.spec import Autoscaling, Latency, Spec
from llmscaler.api.traffic import Target
from llmscaler.simulator.autoscaler import Autoscaler
from llmscaler.simulator.cluster import Scaler

OURS, OURS_ALONE = "latency", "latency, no balancer"
HPA, HPA_BALANCED, ORACLE = "tuned HPA", "tuned HPA, our balancer", "oracle"
CONCURRENCY, ORACLE_ALONE = "targetConcurrency, no balancer", "oracle, no balancer"
PEERS = ("Knative KPA", "Dynamo planner", "llm-d SLO rule")


@dataclass(frozen=True)
class Setting:
    rung: float
    variant: tuple[float, ...]
    target: Target
    work: Sequence[float]

    @property
    def first_size(self) -> int:
        """Every contender but a fixed size begins with it."""
        return max(math.ceil(sum(self.work[:300]) / 300 / 0.6), 1)

    @property
    def busiest_minute(self) -> float:
        return max(sum(self.work[at : at + 60]) for at in range(0, len(self.work), 10)) / 60


@dataclass(frozen=True)
class Contender:
    make: Callable[[Setting], Scaler]
    ladder: Sequence[float]
    has_balancer: bool
    # The best on the first half is used on the second.
    variants: Sequence[tuple[float, ...]] = ((),)
    is_fixed: bool = False


def _built_in(setting: Setting, policy: Autoscaling) -> Scaler:
    spec = Spec(model="any", replicas=setting.first_size, autoscaling=policy)
    return Autoscaler(spec, datetime.fromtimestamp(0, UTC))


def _ours(setting: Setting) -> Scaler:
    latency = Latency(
        first_token_seconds=setting.target.first_token_seconds,
        per_token_seconds=setting.target.per_token_seconds,
        percent=setting.rung,
    )
    return _built_in(setting, Autoscaling(max_replicas=peers.MOST_REPLICAS, latency=latency))


def _concurrency(setting: Setting) -> Scaler:
    target = round(setting.rung)
    return _built_in(
        setting, Autoscaling(max_replicas=peers.MOST_REPLICAS, target_concurrency=target)
    )


def _tuned_hpa(setting: Setting) -> Scaler:
    window_seconds, most_per_work = setting.variant
    most = min(math.ceil(most_per_work * setting.busiest_minute), peers.MOST_REPLICAS)
    return peers.Hpa(setting.rung, int(window_seconds), most)


def _oracle(setting: Setting) -> Scaler:
    return peers.Oracle(setting.rung, setting.work, int(setting.variant[0]))


def _falling(first: float, last: float, count: int) -> list[float]:
    return [float(f"{first * (last / first) ** (n / (count - 1)):.3g}") for n in range(count)]


_TARGETS, _UTILIZATIONS = _falling(160, 0.5, 40), _falling(1.2, 0.15, 20)
_PERCENTS = (50, 70, 80, 90, 95, 98, 99, 99.5, 99.9, 99.99)
# The window, and maxReplicas over the work of the busiest minute.
_HPAS = ((60, 1.6), (300, 1.6), (300, 2.2), (300, 64), (900, 2.2), (900, 4))
# The seconds over which the oracle averages the work.
_SPANS = ((20,), (90,))

CONTENDERS = {
    OURS: Contender(_ours, _PERCENTS, True),
    HPA: Contender(_tuned_hpa, _TARGETS, False, _HPAS),
    HPA_BALANCED: Contender(_tuned_hpa, _TARGETS, True, _HPAS),
    ORACLE: Contender(_oracle, _UTILIZATIONS, True, _SPANS),
    ORACLE_ALONE: Contender(_oracle, _UTILIZATIONS, False, _SPANS),
    OURS_ALONE: Contender(_ours, _PERCENTS, False),
    CONCURRENCY: Contender(_concurrency, [each for each in _TARGETS if each >= 1], False),
    "default HPA": Contender(lambda s: peers.Hpa(s.rung), _TARGETS, False),
    "fixed size": Contender(lambda s: lambda _: int(s.rung), range(2, 33), False, is_fixed=True),
    PEERS[0]: Contender(lambda s: peers.Kpa(s.rung), _TARGETS, True),
    PEERS[1]: Contender(
        lambda s: peers.DynamoPlanner(s.rung, s.work, s.target), _UTILIZATIONS, True
    ),
    PEERS[2]: Contender(lambda s: peers.LlmdSlo(s.rung, s.target), _falling(2.4, 0.3, 15), True),
}
