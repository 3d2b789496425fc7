"""What only a balancer can tell. Its replies are named apart, or they would count twice."""

from prometheus_client import Counter, Histogram
from prometheus_client.core import GaugeMetricFamily, Metric

from llmscaler.sidecar.balancer.members import Member
from llmscaler.sidecar.metrics import LABEL

WAIT_BUCKETS = (0.01, 0.1, 0.5, 1, 2, 5, 10, 30, 60, 120, 300, 600)


class BalancerMetrics:
    def __init__(self, deployment: str) -> None:
        self._deployment = deployment
        self._replies = Counter(
            "llmscaler_balancer_replies", "Replies by status.", [LABEL, "code"], registry=None
        )
        self._retries = Counter(
            "llmscaler_balancer_retries", "Requests sent again.", [LABEL, "cause"], registry=None
        )
        self._moves = Counter(
            "llmscaler_balancer_moves",
            "Open requests that had to leave an engine.",
            [LABEL, "cause", "outcome"],
            registry=None,
        )
        self._waits = Histogram(
            "llmscaler_balancer_queue_seconds",
            "The wait for an engine with room.",
            [LABEL],
            registry=None,
            buckets=WAIT_BUCKETS,
        )

    def note_reply(self, status: int) -> None:
        self._replies.labels(self._deployment, int(status)).inc()

    def note_retry(self, cause: str) -> None:
        self._retries.labels(self._deployment, cause).inc()

    def note_move(self, cause: str, outcome: str) -> None:
        self._moves.labels(self._deployment, cause, outcome).inc()

    def note_wait(self, seconds: float) -> None:
        self._waits.labels(self._deployment).observe(seconds)

    def collect(self, members: list[Member]) -> list[Metric]:
        engines = GaugeMetricFamily(
            "llmscaler_balancer_engines",
            "Engines, as this balancer sees them.",
            labels=[LABEL, "state"],
        )
        states = [("open" if m.has_room else "full") if m.serves else "down" for m in members]
        for state in ("open", "full", "down"):
            engines.add_metric([self._deployment, state], states.count(state))
        counted = (self._replies, self._retries, self._moves, self._waits)
        return [engines, *(metric for each in counted for metric in each.collect())]
