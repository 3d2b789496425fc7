"""One life of the operator: the real parts, wired as `reconcile_forever` wires them."""

import asyncio
from contextlib import ExitStack, contextmanager, suppress
from random import Random
from types import SimpleNamespace
from unittest.mock import patch

from llmscaler.api.signing import Signer
from llmscaler.controller import create
from llmscaler.controller.cluster.cache import RELIST_SECONDS, Cache
from llmscaler.controller.dependencies import Dependencies
from llmscaler.controller.gpu import readers, taints
from llmscaler.controller.gpu.nodes import Nodes
from llmscaler.controller.reconcile import reconcile
from llmscaler.controller.sources import routers
from llmscaler.controller.sources.pod_events import PodEvents
from llmscaler.controller.sources.promql_poller import PromQLPoller
from llmscaler.controller.sources.sidecars import Sidecars
from llmscaler.gpu.settings import EvidenceSettings
from llmscaler.manifests.params import PodSettings
from llmscaler.routers import sync as router_process
from tests.simulation.api_server import selects
from tests.simulation.clock import NEVER
from tests.simulation.cluster import KEY
from tests.simulation.wires import Crash, Kube, PlainSigner, Session, Wire

SIGNER = Signer()
PODS = PodSettings(sidecar_image="llmscaler")
EVIDENCE = EvidenceSettings()


@contextmanager
def confined_to(cluster):
    """The operator's time, chance and routers are the cluster's."""
    names = Random(0)
    secrets = SimpleNamespace(
        choice=names.choice, token_urlsafe=lambda: "token", token_hex=lambda: "token"
    )
    with ExitStack() as stack:
        for module, name, stand_in in (
            (readers, "datetime", cluster.clock),
            (taints, "datetime", cluster.clock),
            (router_process, "time", cluster.clock),
            (create, "secrets", secrets),
            (routers, "ROUTERS", {cluster.history.router: cluster.router}),
        ):
            stack.enter_context(patch.object(module, name, stand_in))
        yield


class CurrentCrd:
    problem = None

    async def problem_with(self, key, body):
        return None


class Operator:
    def __init__(self, cluster, weather):
        self._cluster, self._weather = cluster, weather
        self._wire = Wire(cluster, weather)
        self._kube = kube = Kube(self._wire)
        self._tasks, self._events = set(), []
        self._late = self._missed = False
        self._woken, self._due, self._listed_at = True, NEVER, -NEVER

        self.cache = cache = Cache("llmscaler")
        cache.on_change = self._wake
        # A set's order differs from one process to the next, and a history must not.
        group = cache.pods.group
        cache.pods.group = lambda key: sorted(group(key), key=lambda pod: pod["metadata"]["name"])
        self._stores = {kind.plural: store for kind, store in cache.stores.items()}
        self._selectors = {kind.plural: kind.selector for kind in cache.stores}
        self._session = Session(self._wire)
        self.sidecars = sidecars = Sidecars(self._session, self, PlainSigner(), self._wake)
        readings = readers.GpuReaders(EVIDENCE, cache, None, None, SIGNER, self)
        readings.source = self._source
        nodes = Nodes(cache, readings, 1)
        self._deps = Dependencies(
            *(kube, cache, CurrentCrd(), sidecars, PromQLPoller(None, self, self._wake)),
            routers.Routers(kube, None, self, self._wake),
            *(readings, nodes, taints.LeakTaints(kube, cache, readings, nodes), SIGNER, PODS),
            PodEvents(kube, self, self._wake),
        )
        self.create_task(self._deps.taints.keep_lifting())

    @property
    def crashed(self):
        return self._wire.crashed

    @property
    def is_behind(self):
        """A watch event is late, or was dropped since the last list."""
        return bool(self._late or self._missed)

    def create_task(self, coroutine):
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        return task

    def on_event(self, plural, body, gone):
        dropped = self._cluster.clock.seconds < self._weather.watches_drop_until.get(plural, 0)
        if dropped:
            self._missed = True
            self._cluster.counts["watch events: dropped"] += 1
        elif plural in self._stores:
            # To a watch, an object that loses its label is gone.
            self._events.append((plural, body, gone or not selects(self._selectors[plural], body)))

    async def step(self):
        clock = self._cluster.clock
        await self._feed_cache(clock.seconds)
        self._session.step(clock.seconds)
        await clock.settle()
        written = self._weather.written
        await self._reconcile()
        # Woken by a reading, which would be old after a long step. A write makes the step short.
        if self._weather.written == written:
            await self._reconcile()
        self._reap()

    async def _reconcile(self):
        clock = self._cluster.clock
        if self.crashed or not (self._woken or clock.seconds >= self._due):
            return
        self._woken = False
        self._cluster.counts["reconciles"] += 1
        self._cluster.checks.planning(self)
        with suppress(Crash):
            delay = await reconcile(KEY, self._deps, clock.now())
            self._due = clock.seconds + (NEVER if delay is None else delay)
            await clock.settle()

    async def stop(self):
        self._wire.crashed = True
        for task in self._tasks:
            task.cancel()
        await self._cluster.clock.settle()
        self._reap()

    async def _feed_cache(self, now):
        events, self._events = self._events, []
        for plural, body, gone in events:
            if now < self._weather.watches_stall_until.get(plural, 0):
                self._events.append((plural, body, gone))
            elif gone:
                self._stores[plural].remove(body)
            else:
                self._stores[plural].put(body)
        self._late = bool(self._events)
        if self._late:
            self._cluster.counts["steps with a stale cache"] += 1
        if now - self._listed_at >= RELIST_SECONDS:
            self._listed_at, self._missed = now, False
            for kind, store in self.cache.stores.items():
                store.correct(*await self._kube.list(kind))
            self._woken |= KEY in self.cache.known()

    def _reap(self):
        for task in [each for each in self._tasks if each.done()]:
            self._tasks.remove(task)
            if not task.cancelled() and not isinstance(task.exception(), Crash):
                task.result()

    def _wake(self, key):
        self._woken = True

    def _source(self, node, resource):
        machine = self._cluster.machines.get(node)
        return machine if machine and machine.source else None
