"""Plausible bugs in the planner. Each comes with a history in which it does its harm."""

from dataclasses import dataclass, replace
from unittest.mock import patch

from llmscaler.plan import decide
from llmscaler.plan.actions import DeletePod, Event
from llmscaler.plan.gpu import rank_release, release
from llmscaler.plan.groups import replica_plan, resize, rollout
from llmscaler.plan.pods import desired, termination
from llmscaler.plan.status import conditions
from tests.simulation.history import History


@dataclass(frozen=True)
class Mutant:
    caught_by: str
    history: History
    module: object
    name: str
    replacement: object

    def applied(self):
        return patch.object(self.module, self.name, self.replacement)


def _delete_at_once(fate, now):
    delete = DeletePod(fate.pod, Event("Drained", fate.pod.name))
    return None if fate.pod.deleted else termination.Wait("draining", None, "", delete)


def _each_for_itself(whole, now, relief=None):
    for engine, target in whole.staying.items():
        yield from desired.fates(replica_plan.Fleet(staying={engine: target}), now, relief)


def _rollout_with_no_floor(*arguments, limits=rollout._limits):
    return replace(limits(*arguments), floor=0)


def _stall_beside_ready(which, reason, message, standing=conditions.standing):
    claims = standing(which, reason, message)
    return [*claims[:2], conditions.Claim("Stalled", "True", reason, message)]


def _restamp(claims, deployment, now, stamped=conditions.stamped):
    fresh = {"last_transition_time": now}
    return [each.model_copy(update=fresh) for each in stamped(claims, deployment, now)]


MUTANTS = {
    "a drain is not waited for": Mutant(
        "no early deletion",
        History(((0, "load", 9, 30), (None, "scale", 1))),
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
    "a leak is waited out": Mutant(
        "true release",
        History(((None, "scale", 1),), memory_lingers=40),
        *(release, "_leak", lambda *_: release.Finding("Released", "the time is up")),
    ),
    "a vacated GPU is not looked at": Mutant(
        "clean growth",
        History(
            ((None, "scale", 3), (None, "scale", 4)), replicas=4, shape=(2, 4, 2), memory_lingers=40
        ),
        *(rank_release, "obstacle", lambda engine, now: None),
    ),
    "engines do not take turns": Mutant(
        "one resize",
        History(((None, "scale", 7), (2, "scale", 4)), replicas=8, shape=(2, 4, 1)),
        *(decide, "fates", _each_for_itself),
    ),
    "Stalled is never cleared": Mutant(
        "conditions", History(), *(conditions, "standing", _stall_beside_ready)
    ),
    "the finalizer is forgotten": Mutant(
        "convergence",
        History(((None, "scale", 1),)),
        *(termination, "_remove_finalizer", lambda *_: termination.Wait("ending", None, "")),
    ),
    "conditions are stamped anew": Mutant(
        "writes cease", History(replicas=0), *(conditions, "stamped", _restamp)
    ),
}
