"""The real sidecar's draining, counting and hooks, around a modelled watchdog and resize."""

import types
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import httpx

from llmscaler.api import names
from llmscaler.api.sidecar import (
    CONFIG_ENV,
    HOOK_HEADER,
    PROTOCOL,
    STATE_PATH,
    Intent,
    Resize,
    SidecarConfig,
)
from llmscaler.common import tasks
from llmscaler.protocol.resize import is_hung, may_begin
from llmscaler.sidecar import pod as sidecar_pod
from llmscaler.sidecar.health.watchdog import SUSPECT_AFTER, UNRESPONSIVE_AFTER
from llmscaler.sidecar.proxy import tracker
from llmscaler.sidecar.resize.placement import LOOK_SECONDS
from llmscaler.sidecar.roles import follower, serving
from tests.simulation.clock import EPOCH, NEVER


@contextmanager
def confined_to(cluster):
    """The sidecars' time and network are the cluster's."""
    clock = cluster.clock
    time = SimpleNamespace(monotonic=clock.time, time=lambda: clock.now().timestamp())
    stand_ins = {"time": time, "datetime": clock, "asyncio": SimpleNamespace(sleep=_sleep)}
    with ExitStack() as stack:
        for module in (serving, follower, sidecar_pod, tracker, tasks):
            for name in stand_ins.keys() & vars(module).keys():
                stack.enter_context(patch.object(module, name, stand_ins[name]))
        stack.enter_context(patch.object(follower, "leader_ip", partial(_leader_ip, cluster)))
        stack.enter_context(patch.object(httpx, "AsyncClient", partial(_client, cluster)))
        yield


def _leader_ip(cluster, config):
    pods = (pod for pod in cluster.pods.values() if pod.follows and pod.sidecar)
    return next(pod.leader_ip for pod in pods if pod.sidecar.duty._config is config)


@types.coroutine
def _sleep(seconds):
    yield seconds


class Hook:
    """Runs a preStop hook in the cluster's steps. A poll looks once in each."""

    def __init__(self, coroutine, now):
        self.done = False
        self._coroutine, self._due = coroutine, now

    def step(self, now):
        while not self.done and self._due <= now:
            try:
                seconds = self._coroutine.send(None)
            except StopIteration:
                self.done = True
                return
            if seconds <= tasks.POLL_SECONDS:
                self._due = now
                return
            self._due += seconds


def _client(cluster, base_url, **_):
    """What a follower's hook reaches at its leader's address, which may be another pod's by now."""

    async def get(path, headers=None, **options):
        pods = (pod for pod in cluster.pods.values() if pod.sidecar)
        pod = next((p for p in pods if base_url.endswith(f"/{p.ip}:{names.CONTROL_PORT}")), None)
        if pod is None:
            raise httpx.ConnectError("refused")
        sidecar, until = pod.sidecar, cluster.clock.seconds + options.get("timeout", NEVER)
        if path == STATE_PATH:
            return SimpleNamespace(content=sidecar.state().to_json())
        if headers[HOOK_HEADER] == sidecar.config.hook_token:
            while not sidecar.pre_stop():
                await _sleep(0)
                if pod.sidecar is not sidecar or cluster.clock.seconds >= until:
                    raise httpx.ReadError("no answer")
        return None

    return nullcontext(SimpleNamespace(get=get))


def _config_of(body):
    containers = [*body["spec"].get("initContainers", []), *body["spec"]["containers"]]
    variables = (each for container in containers for each in container.get("env", []))
    return SidecarConfig.model_validate_json(
        next(each["value"] for each in variables if each["name"] == CONFIG_ENV)
    )


class Sidecar:
    """`duty` is the real one."""

    serving = False

    def __init__(self, pod):
        self.pod = pod
        self.cluster = pod.cluster
        self.config = pod.sidecar.config if pod.sidecar else _config_of(pod.manifest)
        self.operator = sidecar_pod.OperatorConnection()
        self.intent = Intent()
        self.requests = []
        self.engine_stopped = False
        self._hook = None

    @property
    def now(self):
        return self.cluster.clock.seconds

    @property
    def terminating(self):
        return self._hook is not None

    @property
    def let_go(self):
        return self.terminating and self._hook.done

    def obey(self, intent):
        self.intent, self.config = intent, self.config.updated(intent.settings)
        self.duty.apply(intent)

    def pre_stop(self):
        """Called at each step, until it returns True."""
        self._hook = self._hook or Hook(self.duty.pre_stop(), self.now)
        self._hook.step(self.now)
        return self._hook.done

    def step(self):
        if self.terminating:
            self.pre_stop()

    def successor(self):
        return type(self)(self.pod)

    def state(self, **more):
        ours = {"protocol": PROTOCOL, "engine_stopped": self.engine_stopped}
        return self.duty.state().model_copy(update=ours | more)


class Follower(Sidecar):
    def __init__(self, pod):
        super().__init__(pod)
        self.duty = follower.FollowerRole(self.config, pod.ip)

    def pre_stop(self):
        leader = self.pod.leader and self.pod.leader.sidecar
        was_spared = leader and not leader.terminating
        done = super().pre_stop()
        if was_spared and leader.terminating:
            self.cluster.checks.drained_for(self.pod)
        return done


class Front(Sidecar):
    """As it is, an activator."""

    serving = True
    hopeless = dead = False

    def __init__(self, pod):
        super().__init__(pod)
        self.duty = serving.ServingRole(self.config, self.operator)
        self.duty._serves = lambda: self.serving
        self.duty._is_dead = lambda: self.dead or self.intent.lost_member is not None
        self.duty._is_stuck = lambda: self.hopeless
        self.traffic = self.duty.tracker
        self.traffic.close_connections = partial(self.cluster.clients.cut, self)

    @property
    def holds_requests(self):
        return not self.intent.upstreams


class Leader(Front):
    def __init__(self, pod):
        super().__init__(pod)
        self.engine = pod.engine
        self.serving = False
        self.placement = None
        self.resize = None
        self.ray_silent_until = -NEVER
        self.stalled_since = self.recovered_at = None
        self.unresponsive = self.dead = False
        self.lost_worker = None
        self._phase_ends = NEVER

    wedged = property(is_hung)

    @property
    def hopeless(self):
        return self.dead or (self.wedged and not self.intent.upstreams)

    @property
    def resizing(self):
        return self.resize is not None and self.resize.running and not self.let_go

    @property
    def holds_requests(self):
        return self.wedged or (self.resizing and self.resize.target < len(self.engine.ranks))

    def successor(self):
        """Its journal keeps a call that has been made, and a failure."""
        successor = super().successor()
        if self.resize and self.resize.phase not in ("Emptying", "Refused"):
            successor.resize, successor._phase_ends = self.resize, self._phase_ends
        return successor

    def step(self):
        # Once its hook has returned, it no longer looks at the engine.
        if self.let_go:
            return
        self.serving = self.engine.serving
        self._watch_progress()
        self._watch_workers()
        if self.resizing:
            self._go_on_resizing()
        elif self.pod.revision.elastic:
            self._look_at_ray()
            self._begin_resize()
        super().step()

    def state(self):
        return super().state(
            placement=self.placement,
            resize=self.resize,
            stalled_since=self.stalled_since,
            recovered_at=self.recovered_at,
            unresponsive=self.unresponsive,
            dead=self.dead,
            lost_worker=self.lost_worker,
        )

    def _watch_progress(self):
        frozen_at = self.engine.frozen_at
        excused = frozen_at is None or self.wedged or self.resizing
        silence = 0 if excused else self.now - frozen_at
        if silence >= SUSPECT_AFTER:
            self.stalled_since = EPOCH + timedelta(seconds=frozen_at)
        elif self.stalled_since:
            self.stalled_since, self.recovered_at = None, self.cluster.clock.now()
        self.unresponsive = silence >= UNRESPONSIVE_AFTER
        self.dead = silence >= self.config.health.unresponsive_seconds

    def _watch_workers(self):
        died_at = self.engine.worker_died_at
        if self.pod.in_gang:
            self.lost_worker = self.intent.lost_member
        elif died_at is None:
            self.lost_worker = None
        elif self.now >= max(died_at, self.ray_silent_until) + 2 * LOOK_SECONDS:
            self.lost_worker = "a worker has died"
            self.cluster.clients.cut(self, spare_held=True)

    def _look_at_ray(self):
        answers = self.pod.runs(self.now) and self.now >= self.ray_silent_until
        self.placement = self.engine.placement(self.now) if answers else None

    def _begin_resize(self):
        target, placement = self.intent.ranks, self.placement
        if self.resize and self.resize.phase == "Refused" and self.resize.target != target:
            self.resize = None
        if may_begin(self, target, self.config.gpus_per_elastic_rank):
            self._enter("Emptying", self.config.drain.timeout_seconds, target)
            if target > placement.size:
                self._call()

    def _go_on_resizing(self):
        phase, target = self.resize.phase, self.resize.target
        if phase == "Emptying":
            in_flight = any(each.ends is not None for each in self.requests)
            if self.intent.ranks != target or not self.serving or self.lost_worker:
                self.resize = None
            elif not in_flight or self.now >= self._phase_ends:
                self._call()
        elif not self.serving or self.lost_worker:
            self._enter("Failed")
        elif self.now >= self._phase_ends:
            self._finish() if phase == "Calling" else setattr(self, "resize", None)

    def _call(self):
        self.cluster.checks.resizing(self.pod)
        if self.cluster.take_resize_fault("refused"):
            return self._enter("Refused")
        if self.resize.target > len(self.engine.ranks):
            self.engine.prepare(self.resize.target, self.now)
        return self._enter("Calling", self.cluster.delay(1, 15))

    def _finish(self):
        on_dirty_gpu = any(rank.gpu.leftovers for rank in self.engine.arriving)
        if self.engine.frozen_at is not None or self.cluster.take_resize_fault("wedged"):
            self._enter("Failed")
        elif on_dirty_gpu or self.cluster.take_resize_fault("failed") or self._never_works():
            self._enter("Failed", still_serves=True)
        else:
            self.engine.commit(self.resize.target)
            self.placement = self.engine.placement(self.now)
            self._enter("Verifying", self.cluster.delay(0, 2))

    def _never_works(self):
        return self.resize.target in self.cluster.impossible_sizes

    def _enter(self, phase, seconds=0, target=None, **more):
        if phase == "Failed":
            self.cluster.failed_resizes[self.resize.target] += 1
            self.cluster.failures += 1
        self.resize = Resize(target=target or self.resize.target, phase=phase, **more)
        self._phase_ends = self.now + seconds
        self.cluster.counts[f"resizes: {phase}"] += 1
