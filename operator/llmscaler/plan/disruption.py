"""What evictions and node autoscalers may disrupt: one pod at a time. No node is held for good."""

from datetime import datetime, timedelta

from llmscaler.api.progress import Progress
from llmscaler.api.spec import Drain
from llmscaler.plan.actions import Record, record
from llmscaler.plan.groups.replica_plan import ReplicaPlan
from llmscaler.state.group import Group
from llmscaler.state.world import Pod, World

# Karpenter leaves a new pod alone for longer than this, and a quick start is spared the writes.
WORTH_PROTECTING_AFTER = timedelta(seconds=5)


def min_available(world: World, drain: Drain, plan: ReplicaPlan, now: datetime) -> int:
    """An integer, in pods: Kubernetes would read maxUnavailable against /scale, which is ranks.

    At rest it leaves room for one eviction, since node autoscalers pass over a node whose budget
    allows none.
    """
    pods = [pod for engine in plan.kept for pod in engine.pods if not pod.leaving]
    serving = sum(pod.ready for pod in pods)
    coming = sum(not pod.ready and not _has_timed_out(pod, now) for pod in pods)
    # Load balancers drop an evicted pod at once, however long it would serve on. On a spot node
    # there is no time to wait.
    last_is_moving = [engine.displaced for engine in plan.routable] == [True]
    if last_is_moving and coming and drain.notice_seconds is None:
        return serving
    expected = plan.pods_wanted
    if not _has_just_lost_a_pod(world, drain, now):
        expected = min(expected, serving + coming)
    return all_but_one(max(serving, expected))


def all_but_one(pods: int) -> int:
    return max(pods - 1, 0)


def _has_timed_out(pod: Pod, now: datetime) -> bool:
    """A pod in trouble gets as long as a drain does, which is time for a node to be added."""
    drain, health = pod.settings.drain, pod.settings.health
    timeout = drain.timeout_seconds if pod.problem else health.startup_timeout_seconds
    return now - (pod.gate_changed or pod.created) > timedelta(seconds=timeout)


def _has_just_lost_a_pod(world: World, drain: Drain, now: datetime) -> bool:
    """Its replacement may be refused until the quota is back, and gets as long as a drain."""
    assert world.deployment
    status = world.deployment.status
    moments = [verdict.time for verdict in status.gpu_verdicts]
    moments += [each.last_transition_time for each in status.conditions if each.type == "Ready"]
    return any(pod.leaving and pod.gate is not None for pod in world.pods) or any(
        now - moment <= timedelta(seconds=drain.timeout_seconds) for moment in moments
    )


def protection(engine: Group, pod: Pod, now: datetime) -> Record | None:
    """The budget lets a pod that is not ready go, and Karpenter would throw its load away."""
    timeout = timedelta(seconds=pod.settings.health.startup_timeout_seconds)
    is_loading = pod.gate is None and WORTH_PROTECTING_AFTER <= now - pod.created < timeout
    is_sound = pod.node is not None and not (engine.has_problem or engine.displaced)
    wanted = is_sound and pod.revision.gpus_per_pod > 0 and (is_loading or engine.resizing)
    is_the_users = pod.do_not_disrupt and not pod.progress.do_not_disrupt
    if wanted == pod.progress.do_not_disrupt or is_the_users:
        return None
    return record(pod, Progress(do_not_disrupt=wanted))
