"""Times each request as its client sees it, at the first of our pods that it reaches."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

from prometheus_client import Counter, Histogram
from prometheus_client.core import Metric

from llmscaler.api.traffic import WAIT_BOUNDS, Target
from llmscaler.protocol.latency import idle_prefill_seconds, is_on_time
from llmscaler.protocol.metering import ArrivalMeter
from llmscaler.sidecar.http.messages import HttpError
from llmscaler.sidecar.metrics import LABEL
from llmscaler.sidecar.proxy.bodies import Body

PER_TOKEN_BOUNDS = (0.005, 0.01, 0.02, 0.03, 0.04, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1)


class Timing:
    def __init__(self, deployment: str) -> None:
        self.target: Target | None = None
        self.meter = ArrivalMeter()
        self._deployment = deployment
        self._first_token, self._per_token, self._queued = (
            Histogram(f"llmscaler_{name}_seconds", meaning, [LABEL], registry=None, buckets=bounds)
            for name, meaning, bounds in (
                ("first_token", "From a request to its stream's first event.", WAIT_BOUNDS),
                ("per_token", "The mean time between a stream's events.", PER_TOKEN_BOUNDS),
                ("queue_wait", "A request's time in our queues and the engine's.", WAIT_BOUNDS),
            )
        )
        self._judged = Counter(
            "llmscaler_judged_requests", "By autoscaling.latency.", [LABEL, "result"], registry=None
        )

    @contextmanager
    def timing(self, body: Body) -> Iterator[None]:
        """Once the body has arrived, as a slow upload is its client's own delay."""
        arrived = time.monotonic()
        self.meter.note_arrival(body.size)
        try:
            yield
        except HttpError as error:
            # So that its status is known here.
            body.client.report(error)
        finally:
            self.note_end(body, arrived, time.monotonic())

    def collect(self) -> list[Metric]:
        kinds = (self._first_token, self._per_token, self._queued, self._judged)
        return [metric for each in kinds for metric in each.collect()]

    def note_end(self, body: Body, arrived: float, now: float) -> None:
        client, target = body.client, self.target
        if client.status in range(HTTPStatus.BAD_REQUEST, HTTPStatus.TOO_MANY_REQUESTS):
            return
        # One that was refused, or whose client gave up, has waited to its end.
        queued = now - arrived if body.placed_at is None else body.placed_at - arrived
        wait = extra = queued = queued + body.waited_in_engine
        rest, tokens = 0.0, client.events or 0
        self._queued.labels(self._deployment).observe(queued)
        if client.first_sent_at is not None:
            wait, rest = client.first_sent_at - arrived, now - client.first_sent_at
            extra = wait - (idle_prefill_seconds(target, body.size) if target else 0)
            self._first_token.labels(self._deployment).observe(wait)
            # Less the first, and the end mark.
            if tokens > 2:
                self._per_token.labels(self._deployment).observe(rest / (tokens - 2))
        if target:
            is_refused = body.placed_at is None and client.status is not None
            passes = not is_refused and is_on_time(target, extra, rest, tokens)
            self.meter.note_end(wait, is_on_time=passes)
            self._judged.labels(self._deployment, "on_time" if passes else "late").inc()
