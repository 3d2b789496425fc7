"""Why a deployment will not reach its spec without help."""

from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta

from llmscaler.api.spec import Revision, Spec
from llmscaler.plan.gpu import rank_release
from llmscaler.plan.groups import gangs, health
from llmscaler.plan.groups.repair import finds_no_room
from llmscaler.plan.groups.replica_plan import ReplicaPlan
from llmscaler.plan.pods import adapters
from llmscaler.plan.status import starting
from llmscaler.protocol.resize import ResizePhase
from llmscaler.state.group import Group
from llmscaler.state.world import Pod, Problem, World

# A removed rank takes a moment to give its memory back.
EXIT_GRACE = timedelta(seconds=5)

_ALLOW_DOWNTIME = "; to stop an old engine first, set rollout.maxUnavailable to 1"


def stalls(world: World, spec: Spec, plan: ReplicaPlan, now: datetime) -> Iterator[Problem]:
    """The most telling first."""
    yield from _not_created(world, spec, plan)
    count = sum(engine.unresponsive for engine in plan.kept)
    if count and health.is_shared_fault(plan.kept, now):
        message = (
            f"{count} engines show no progress at once; after health.unresponsiveSeconds they are "
            "replaced one at a time"
        )
        yield Problem("EnginesUnresponsive", message)
    yield from _pod_problems(world, spec, plan, now)
    staying = (pod for engine in plan.staying for pod in engine.pods)
    yield from filter(None, (starting.obstacle(pod, now) for pod in (*staying, *world.proxies)))
    yield from map(gangs.problem, plan.failed_placements)
    new = plan.staying_of(spec.revision)
    # A gang is replaced where a single pod is restarted, so no pod shows its crash loop.
    if spec.revision.nodes > 1 and (new or plan.missing) and not any(each.works for each in new):
        yield from filter(None, [health.repeated(plan.failures, spec.revision)])
    yield from _unreachable_sidecars(world, now)
    for engine, target in plan.staying.items():
        yield from _unreachable_size(engine, target, plan)
        yield from _engine_stalls(engine, now)
        if target > engine.size:
            yield from _dirty_gpus(engine, now)
    yield from adapters.problems(world)
    for router in spec.routers or []:
        if problem := world.routers[router].problem:
            yield Problem("RouterUnavailable", f"router {router.service}: {problem}")
    if spec.paused:
        if not plan.kept and any(pod.state and pod.state.load.queued for pod in world.proxies):
            yield Problem("Paused", "requests wait for the model to wake, but spec.paused is set")
    elif plan.kept_for_capacity and not (plan.staying or plan.leaving or plan.to_start):
        yield Problem("RolloutBlocked", f"rollout.maxSurge is 0{_ALLOW_DOWNTIME}")


def _not_created(world: World, spec: Spec, plan: ReplicaPlan) -> Iterator[Problem]:
    if world.service_rejection and spec.service.enabled and world.service_port != spec.service.port:
        yield world.service_rejection.problem
    if world.policy_rejection and spec.network_policy.enabled and world.network_policy != "Current":
        yield world.policy_rejection.problem
    for batch in plan.new_pods:
        if (problem := batch.problem) and plan.lacks_pods(batch):
            hint = _advice(spec, plan, batch.revision) if problem.is_lack_of_room else ""
            yield Problem(problem.reason, problem.message + hint)
    if world.budget_rejection and world.min_available is None:
        yield world.budget_rejection.problem


def _pod_problems(world: World, spec: Spec, plan: ReplicaPlan, now: datetime) -> Iterator[Problem]:
    gpus_are_coming_back = any(pod.leaving and pod.node for pod in world.pods)
    for pod in (pod for engine in plan.staying for pod in _by_relevance(engine)):
        if pod.problem is None or pod.leaving:
            continue
        message = f"{pod.name}: {pod.problem.message}"
        if not pod.unschedulable:
            yield Problem(pod.problem.reason, message)
        elif finds_no_room(pod, now) and not gpus_are_coming_back:
            yield Problem(pod.problem.reason, message + _advice(spec, plan, pod.revision))


def _advice(spec: Spec, plan: ReplicaPlan, revision: Revision) -> str:
    """For a pod of this revision that finds no room."""
    old = [engine for engine in plan.kept if engine.revision != spec.revision and engine.works]
    if not (old and plan.rollout and revision == spec.revision):
        return ""
    unavailable = spec.rollout.max_unavailable
    is_the_last = len(plan.routable) == 1 and plan.capacity >= spec.replicas
    if unavailable == 0 or (unavailable is None and is_the_last):
        return _ALLOW_DOWNTIME
    if unavailable is None and spec.rollout.max_surge and not plan.rollout.timed_out:
        seconds = spec.rollout.scheduling_timeout_seconds
        return f"; an old engine makes way after rollout.schedulingTimeoutSeconds ({seconds})"
    return "; no more old engines make way than rollout.maxUnavailable allows"


def _unreachable_sidecars(world: World, now: datetime) -> Iterator[Problem]:
    for pod in (*world.pods, *world.proxies):
        has_started = now - (pod.sidecar_started or now) >= health.SIDECAR_START
        if pod.unreachable and has_started and pod.owned and not pod.leaving:
            yield Problem("SidecarUnreachable", f"{pod.name}: {pod.unreachable}")


def _by_relevance(engine: Group) -> Iterable[Pod]:
    """An engine with too few GPUs to start cannot show that its crashes are over."""
    if engine.has_room:
        return engine.pods
    return sorted(engine.pods, key=lambda pod: not pod.unschedulable)


def _unreachable_size(engine: Group, target: int, plan: ReplicaPlan) -> Iterator[Problem]:
    size = engine.resize.target if engine.resize and engine.resize_failed else target
    failure = plan.unreachable_sizes(engine).get(size)
    if failure and engine.placement and (engine.resize_failed or engine.size != target):
        message = (
            f"{engine.name} stays at {engine.size} ranks, as resizing to {size} has failed twice: "
            f"{failure.message}. To try again, change the engine or run `kubectl llm restart`"
        )
        yield Problem("ResizeFailed", message)


def _engine_stalls(engine: Group, now: datetime) -> Iterator[Problem]:
    state = engine.state
    if engine.resize and engine.resize_phase is ResizePhase.REFUSED:
        yield Problem("ResizeRefused", f"{engine.name}: {engine.resize.message}")
    if state and state.probe_problem and state.serving:
        message = f"{engine.name} keeps its {state.probe} probe: {state.probe_problem}"
        yield Problem("ProbeFailed", message)
    if state and state.placement_problem:
        yield Problem("RanksUnknown", f"{engine.name}: {state.placement_problem}")
    if engine.unresponsive:
        # Its gate is closed for that, and not because it is still starting.
        return
    timeout = engine.pods[0].settings.health.startup_timeout_seconds
    problem = state.problem if state else "its sidecar is silent"
    for pod in engine.pods:
        waited = now - (pod.gate_changed or pod.created)
        if not pod.gate and not pod.leaving and waited > timedelta(seconds=timeout):
            cause = problem or ("its port is not open" if pod.leads else "it has no rank")
            if pod.stage and pod.stage.name != "Running":
                cause = f"it is still {starting.doing(pod, pod.stage)}"
            yield Problem("StartupTimeout", f"{pod.name} is not serving after {timeout} s: {cause}")
    if state and state.probe_problem:
        message = f"{engine.name} has started, but fails its probe: {state.probe_problem}"
        yield Problem("ProbeFailed", message)


def _dirty_gpus(engine: Group, now: datetime) -> Iterator[Problem]:
    check = rank_release.blocking_check(engine, now)
    if check and check.outcome == "Leaked":
        pod = check.pod
        if now - (pod.progress.vacated_at or pod.created) >= EXIT_GRACE:
            yield Problem("GPUInUse", f"{engine.name} cannot grow onto {pod.name}: {check.message}")
