"""What lies between the operator and the cluster, and all that can go wrong there."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from http import HTTPStatus
from random import Random

import aiohttp

from llmscaler.api.sidecar import Intent
from llmscaler.kube.client import STRATEGIC, KubeError
from tests.simulation.api_server import DEPLOYMENTS, NODES, PODS
from tests.simulation.clock import NEVER

MISHAPS = ("crash before", "crash after", "conflict", "lost", "unanswered")
WATCHED = (PODS, DEPLOYMENTS, NODES)
# After this long without a heartbeat, the operator takes a sidecar to be silent.
HEARTBEAT_PATIENCE = 6


class Crash(BaseException):
    """Nothing in the operator catches it."""


@dataclass
class Weather:
    """The faults that are in force. They outlast a crash."""

    random: Random
    # The chance that any one write, watch or report of a sidecar goes wrong.
    roughness: float
    mishap: str | None = None
    # It befalls these writes, by their number in the history.
    writes: range = range(0)
    written: int = 0
    mishap_at: float = -NEVER
    # By plural.
    watches_stall_until: dict = field(default_factory=lambda: dict.fromkeys(WATCHED, -NEVER))
    watches_drop_until: dict = field(default_factory=lambda: dict.fromkeys(WATCHED, -NEVER))
    down_until: float = -NEVER

    def next_mishap(self):
        self.written += 1
        if self.mishap and self.written in self.writes:
            return self.mishap
        return self.random.choice(MISHAPS) if self.strikes() else None

    def strikes(self):
        return self.random.random() < self.roughness

    def step(self, now):
        if self.strikes():
            until = self.random.choice((self.watches_stall_until, self.watches_drop_until))
            plural = self.random.choice(WATCHED)
            until[plural] = max(until[plural], now + self.random.uniform(0, 5))


class Wire:
    def __init__(self, cluster, weather):
        self.cluster, self.weather = cluster, weather
        self.crashed = False

    def write(self, carry_out, error):
        if self.crashed:
            raise Crash
        mishap = self.weather.next_mishap()
        self.cluster.counts["writes"] += 1
        if mishap:
            self.weather.mishap_at = self.cluster.clock.seconds
            self.cluster.counts[f"writes: {mishap}"] += 1
            self.cluster.note(f"the next write: {mishap}")
        self.crashed = mishap in ("crash before", "crash after")
        try:
            result = carry_out() if mishap in (None, "crash after", "unanswered") else None
        finally:
            if self.crashed:
                raise Crash
        if mishap:
            raise error(mishap)
        return result


class Kube:
    """Has the methods of llmscaler.kube.client.Kube that a reconcile calls."""

    def __init__(self, wire):
        self._wire, self._cluster, self._api = wire, wire.cluster, wire.cluster.api

    async def get(self, kind, namespace, name):
        return self._api.get(kind.plural, name)

    async def list(self, kind, namespace=None, selector=None, **_):
        labels = ",".join(filter(None, (kind.selector, selector)))
        return self._api.list(kind.plural, labels), self._api.version

    async def create(self, kind, body):
        def carry_out():
            if kind.plural == "events":
                self._cluster.counts[f"events: {body['reason']}"] += 1
                self._cluster.note(f"event {body['reason']}: {body['message']}")
                return body
            try:
                if kind.plural == PODS:
                    return self._cluster.admit(body)
                return self._api.create(kind.plural, body)
            except KubeError:
                # Each try at an elastic engine begins with its Secret, which exists.
                self._cluster.counts["writes: over a quota"] += self._cluster.refused is not None
                raise

        return self._wire.write(carry_out, lambda _: KubeError("no answer"))

    async def replace(self, kind, body, subresource=""):
        part = "status" if subresource else "spec"
        return self._change(
            kind, body, lambda old: self._api.update(kind.plural, old | {part: body[part]})
        )

    async def patch(self, kind, seen, patch, subresource="", style=None):
        name = seen["metadata"]["name"]
        if style == STRATEGIC:
            change = name, patch["status"]["conditions"], patch.get("metadata")
            return self._change(kind, seen, lambda _: self._api.set_conditions(*change))
        return self._change(kind, seen, lambda _: self._api.patch(kind.plural, name, patch))

    async def delete(self, kind, seen, grace_seconds=None):
        name = seen["metadata"]["name"]
        return self._change(
            kind, seen, lambda _: self._api.delete(kind.plural, name, grace_seconds)
        )

    def _change(self, kind, seen, change):
        def carry_out():
            old = self._api.unchanged(kind.plural, seen)
            new = change(old)
            self._cluster.checks.written(kind.plural, old, new)
            return new

        def error(mishap):
            return KubeError(mishap, HTTPStatus.CONFLICT if mishap == "conflict" else None)

        return self._wire.write(carry_out, error)


class PlainSigner:
    """Signatures have tests of their own."""

    def headers(self, pod_uid, claims=None):
        return {"uid": pod_uid, **(claims or {})}


@dataclass(eq=False)
class Stream:
    sidecar: object
    heard_at: float
    lines: asyncio.Queue = field(default_factory=asyncio.Queue)
    sent: object = None

    @property
    async def content(self):
        while line := await self.lines.get():
            yield line


class Session:
    """Has the methods of aiohttp's that the operator calls on sidecars."""

    def __init__(self, wire):
        self._wire, self._cluster = wire, wire.cluster
        self._streams = []

    @asynccontextmanager
    async def put(self, url, headers, **_):
        def carry_out():
            pod, intent = self._reach(headers["uid"]), Intent.model_validate(headers["intent"])
            if intent.serial < pod.sidecar.intent.serial:
                raise aiohttp.ClientError("a later intent has already arrived")
            self._cluster.note(f"{pod.name} is told {intent.to_json()}")
            pod.sidecar.obey(intent)

        yield self._wire.write(carry_out, aiohttp.ClientError)

    @asynccontextmanager
    async def get(self, url, headers, **_):
        sidecar = self._reach(headers["uid"]).sidecar
        stream = Stream(sidecar, self._cluster.clock.seconds)
        self._streams.append(stream)
        try:
            with sidecar.operator.watching():
                yield stream
        finally:
            self._streams.remove(stream)

    def step(self, now):
        for stream in self._streams:
            pod, silence = stream.sidecar.pod, now - stream.heard_at
            cut_off = now < pod.cut_off_until
            if pod.sidecar is not stream.sidecar or (cut_off and silence >= HEARTBEAT_PATIENCE):
                self._cluster.note((pod.name, None))
                stream.lines.put_nowait(None)
            elif not cut_off and not (silence <= 1 and self._wire.weather.strikes()):
                self._send(stream, pod.sidecar.state())
                stream.heard_at = now

    def _send(self, stream, state):
        if state != stream.sent:
            if state.differs_beyond_load(stream.sent):
                self._cluster.note((stream.sidecar.pod.name, state))
            stream.sent = state
            stream.lines.put_nowait(state.to_json())

    def _reach(self, uid):
        for pod in self._cluster.pods.values():
            if pod.uid == uid and pod.sidecar and self._cluster.clock.seconds >= pod.cut_off_until:
                return pod
        raise aiohttp.ClientError("no answer")
