"""The sidecars, after llmscaler/sidecar: front.py, drain.py, resize.py and follower.py."""

from datetime import timedelta

from llmscaler.api.sidecar import LINGER_SHARE, Intent, Load, Resize, SidecarState
from llmscaler.sidecar.drain import QUIET_SECONDS
from llmscaler.sidecar.follower import PLACEMENT_ATTEMPTS
from llmscaler.sidecar.presence import TAKEOVER_SECONDS
from llmscaler.sidecar.watchdog import SUSPECT_AFTER, UNRESPONSIVE_AFTER
from llmscaler.sidecar.workers import LOOK_SECONDS
from tests.simulation.clock import EPOCH, NEVER


class Sidecar:
    def __init__(self, pod):
        self.pod = pod
        self.cluster = pod.cluster
        self.intent = Intent()
        self.requests = []
        self.terminating = False
        self.engine_stopped = False
        self.watchers = 0
        self.unwatched_at = -NEVER

    @property
    def now(self):
        return self.cluster.clock.seconds

    @property
    def operator_is_around(self):
        return self.watchers > 0 or self.now - self.unwatched_at < TAKEOVER_SECONDS

    def obey(self, intent):
        self.intent = intent

    def step(self):
        pass

    def successor(self):
        return type(self)(self.pod)

    def ready(self):
        return True

    def state(self, **more):
        return SidecarState(
            intent=self.intent,
            terminating=self.terminating,
            engine_stopped=self.engine_stopped,
            **more,
        )


class Follower(Sidecar):
    _drains_engine = None
    _gives_up_at = None

    def pre_stop(self):
        """Called at each step, until it returns True."""
        leader = self.pod.leader.sidecar if self.pod.leader else None
        if not self.terminating:
            self.terminating, self._gives_up_at = True, self.now + PLACEMENT_ATTEMPTS
        if self._drains_engine is None:
            ray_is_silent = leader and leader.serving and leader.placement is None
            if ray_is_silent and self.now < self._gives_up_at:
                return False
            self._drains_engine = leader is not None and self._may_hold_a_rank(leader)
            if self._drains_engine and not ray_is_silent:
                self.cluster.checks.draining_for(self.pod)
        return not (self._drains_engine and leader) or leader.pre_stop()

    def _may_hold_a_rank(self, leader):
        placement, ip = leader.placement, self.pod.ip
        if not leader.serving:
            return False
        if placement is None or ip in placement.rank_ips:
            return True
        resize, asked = leader.resize, leader.intent.ranks or 0
        refused = resize is not None and (resize.phase, resize.target) == ("Refused", asked)
        return asked > placement.size and not refused and ip in placement.node_ips


class Front(Sidecar):
    """As it is, an activator."""

    serving = True
    hopeless = False

    def __init__(self, pod):
        super().__init__(pod)
        self.last_active = self.now
        self.let_go = False
        self.cut = 0
        self._draining_since = None
        self._unrouted_at = 0

    @property
    def holds_requests(self):
        return not self.intent.upstreams

    def obey(self, intent):
        if intent.draining and not self.intent.draining:
            self._unrouted_at = self.now
        self.intent = intent
        self._set_draining()

    def ready(self):
        return self.serving and (not self.terminating or self._lingering())

    def pre_stop(self):
        self.terminating = True
        self._set_draining()
        if not self.let_go and self._drained():
            self.let_go, self.cut = True, self.cut + len(self.requests)
            self.cluster.clients.cut(self)
        return self.let_go

    def state(self, **more):
        drained, queued = self._drained(), sum(each.ends is None for each in self.requests)
        load = Load(
            in_flight=len(self.requests) - queued,
            queued=queued,
            last_active=EPOCH + timedelta(seconds=self.last_active),
        )
        cut = self.cut + (len(self.requests) if drained else 0)
        return super().state(serving=self.serving, load=load, drained=drained, cut=cut, **more)

    def _set_draining(self):
        if not (self.intent.draining or self.terminating):
            self._draining_since = None
        elif self._draining_since is None:
            self._draining_since = self.now

    def _share_used(self):
        return (self.now - self._draining_since) / self.pod.revision.drain.timeout_seconds

    def _drained(self):
        if self._draining_since is None or self._lingering():
            return False
        if self._share_used() >= 1 or self.hopeless:
            return True
        quiet_for = self.now - max(self._draining_since, self._unrouted_at, self.last_active)
        return not self.requests and (not self.serving or quiet_for >= QUIET_SECONDS)

    def _lingering(self):
        return (
            self.terminating
            and not self.intent.draining
            and self.serving
            and self.operator_is_around
            and self._share_used() < LINGER_SHARE
        )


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

    @property
    def wedged(self):
        resize = self.resize
        failed = resize is not None and resize.phase == "Failed" and not resize.still_serves
        return failed or self.lost_worker is not None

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
        self.dead = silence >= self.pod.revision.health.unresponsive_seconds

    def _watch_workers(self):
        died_at = self.engine.worker_died_at
        if died_at is None:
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
        if self.resize or self.lost_worker or not (target and self.serving and placement):
            return
        if placement.size == target:
            return
        if target < placement.size or (placement.gpus >= target and not placement.lingering_ips):
            self._enter("Emptying", self.pod.revision.drain.timeout_seconds, target)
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
        self.resize = Resize(target=target or self.resize.target, phase=phase, **more)
        self._phase_ends = self.now + seconds
        self.cluster.counts[f"resizes: {phase}"] += 1
