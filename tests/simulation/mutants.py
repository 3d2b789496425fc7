"""Plausible bugs in the planner or the sidecar, each with a history in which it does its harm."""

from dataclasses import dataclass, replace
from unittest.mock import patch

from llmscaler.plan import decide
from llmscaler.plan.actions import DeletePod, Event
from llmscaler.plan.gpu import rank_release, release
from llmscaler.plan.groups import gangs, health, repair, replica_plan, resize, rollout
from llmscaler.plan.pods import desired, termination
from llmscaler.plan.status import conditions
from llmscaler.sidecar.roles import serving
from tests.simulation.history import History
from tests.simulation.regressions import REGRESSIONS


@dataclass(frozen=True)
class Mutant:
    caught_by: str
    history: History
    module: object
    name: str
    replacement: object

    def applied(self):
        return patch.object(self.module, self.name, self.replacement)


def _delete_at_once(pod_plan, now):
    delete = DeletePod(pod_plan.pod, Event("Drained", pod_plan.pod.name))
    return None if pod_plan.pod.deleted else termination.Wait("draining", None, "", delete)


def _each_for_itself(whole, now, activator=None):
    for engine, target in whole.staying.items():
        yield from desired.plan_pods(
            replica_plan.ReplicaPlan(staying={engine: target}), now, activator
        )


def _rollout_with_no_floor(*arguments, limits=rollout._limits, **options):
    return replace(limits(*arguments, **options), floor=0)


def _rollout_that_forgets(*arguments, most_placed=rollout._most_placed):
    """Its floor is counted from what runs now."""
    *others, status = arguments
    if status.rollout:
        forgetful = status.rollout.model_copy(update={"placed_ranks": 0})
        status = status.model_copy(update={"rollout": forgetful})
    return most_placed(*others, status)


def _as_the_eighth_attempt(*arguments, failure=health._failure):
    return failure(*arguments).model_copy(update={"attempt": 8})


def _stall_beside_ready(which, reason, message, main_conditions=conditions.main_conditions):
    claims = main_conditions(which, reason, message)
    return [*claims[:2], conditions.ConditionUpdate("Stalled", "True", reason, message)]


def _restamp(claims, deployment, now, with_timestamps=conditions.with_timestamps):
    fresh = {"last_transition_time": now}
    return [each.model_copy(update=fresh) for each in with_timestamps(claims, deployment, now)]


MUTANTS = {
    "a drain is not waited for": Mutant(
        "no early deletion",
        History(((0, "load", 9, 30), (60, "scale", 1))),
        *(termination, "_await_drain", _delete_at_once),
    ),
    "a follower is taken to be empty": Mutant(
        "no early deletion",
        History(((0, "load", 9, 30), (None, "scale", 2)), replicas=4, shape=(2, 4, 1)),
        *(resize, "is_empty", lambda engine, follower: True),
    ),
    "a rollout has no floor": Mutant(
        "capacity",
        History(((None, "set_image", "b"),)),
        *(rollout, "_limits", _rollout_with_no_floor),
    ),
    "a rollout's floor sinks": Mutant(
        "capacity",
        REGRESSIONS["a revision fits nowhere"],
        *(rollout, "_most_placed", _rollout_that_forgets),
    ),
    "a cordoned pool is replaced at once": Mutant(
        "surge",
        History(((None, "cordon_all"),), replicas=4),
        *(rollout, "_room", lambda plan, *_: len(plan.missing)),
    ),
    "the last pod does not wait for its replacement": Mutant(
        "no lost request",
        History(((None, "evict", 0),), replicas=1),
        *(desired, "may_linger", lambda *_: False),
    ),
    "a router is not waited for": Mutant(
        "no lost request",
        History(((None, "upset_router", 10), (0, "scale", 1)), routed=True, clients=0),
        *(termination, "_await_routers", lambda *_: None),
    ),
    "a load balancer is not waited for": Mutant(
        "no lost request",
        History(((None, "scale", 1),), deregistration_seconds=10, clients=0),
        *(serving.Drain, "is_quiet", True),
    ),
    "a hook does not wait for requests": Mutant(
        "no lost request",
        History(((0, "load", 9, 30), (60, "evict", 0))),
        *(serving.ServingRole, "_drained", lambda self: not self._lingering()),
    ),
    "nothing is repaired from the last revision": Mutant(
        "repair",
        REGRESSIONS["the old pod is deleted while a crashing revision is stalled"],
        *(repair, "_restore", lambda plan, *_: plan),
    ),
    "a shutdown earns the longest back-off": Mutant(
        "repair",
        REGRESSIONS["a node's shutdown ends eight pods"],
        *(health, "_failure", _as_the_eighth_attempt),
    ),
    "a pod serves on through its node's shutdown": Mutant(
        "repair",
        History(((None, "shut_down_node", 0, 25), (20, "scale", 1)), replicas=1),
        *(desired, "_is_ended_by_the_kubelet", lambda engine, now: False),
    ),
    "a leak is waited out": Mutant(
        "true release",
        History(((None, "scale", 1),), memory_lingers=40),
        *(release, "_leak", lambda *_: release.Finding("Released", "the time is up")),
    ),
    "a vacated GPU is not looked at": Mutant(
        "clean growth",
        History(
            ((None, "scale", 3), (None, "scale", 4)),
            replicas=4,
            shape=(2, 4, 2),
            memory_lingers=40,
            seed=1,
        ),
        *(rank_release, "blocking_check", lambda engine, now: None),
    ),
    "engines do not take turns": Mutant(
        "one resize",
        History(((None, "scale", 7), (2, "scale", 4)), replicas=8, shape=(2, 4, 1)),
        *(decide, "plan_pods", _each_for_itself),
    ),
    "a part of a gang keeps its GPUs": Mutant(
        "whole gangs",
        History(replicas=2, shape=3, gpus_per_node=2),
        *(gangs, "given_up", lambda *_: {}),
    ),
    "Stalled is never cleared": Mutant(
        "conditions", History(), *(conditions, "main_conditions", _stall_beside_ready)
    ),
    "the finalizer is forgotten": Mutant(
        "convergence",
        History(((None, "scale", 1),)),
        *(termination, "_remove_finalizer", lambda *_: termination.Wait("ending", None, "")),
    ),
    "conditions are stamped anew": Mutant(
        "writes cease", History(replicas=0), *(conditions, "with_timestamps", _restamp)
    ),
}
