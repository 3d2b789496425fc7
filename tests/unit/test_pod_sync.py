"""What a pod is told while it lives, and what is reported of it."""

from dataclasses import replace
from datetime import timedelta

import pytest

from llmscaler.api.sidecar import PROTOCOL, Intent, SidecarState
from llmscaler.api.status import Status
from llmscaler.manifests.pod import grace_seconds
from llmscaler.plan.actions import (
    ApplyBudget,
    CreateLeader,
    DeletePod,
    KeepRevision,
    Record,
    SendIntent,
    SetGate,
)
from llmscaler.state.world import Node, Problem
from tests.builders import NOW, Planned, ago, pending, pod, refused, spec, starting, world

RAISED = spec(drain={"timeoutSeconds": 900}, health={"probe": "http"})
DEPARTING = Node("node", departing=True, has_evidence=True)


def saying(one, **state):
    return replace(one, state=one.state.model_copy(update={"protocol": PROTOCOL, **state}))


def test_new_times_reach_a_pod_and_an_outdated_one_keeps_its_probe():
    current = saying(pod("a", RAISED, initial_settings=spec().settings))
    planned = Planned(world(RAISED, [current, saying(pod("old", spec(model="old")))]))
    assert planned.progress("a").intent.settings == RAISED.settings
    assert planned.progress("old").intent.settings == spec(drain=RAISED.drain).settings


def test_an_older_sidecar_is_sent_no_settings_and_the_status_says_so():
    planned = Planned(world(RAISED, [pod("a", RAISED, initial_settings=spec().settings)]))
    assert (planned.all(Record), planned.all(CreateLeader)) == ([], [])
    assert planned.status.engines[0].stale_settings == ["drain.timeoutSeconds", "health.probe"]
    assert "drain.timeoutSeconds" in planned.condition("Ready").message


def test_a_sidecar_that_is_ahead_of_its_annotation_is_believed_and_then_commanded():
    ahead = Intent(serial=9, hold=True)
    planned = Planned(world(spec(), [saying(pod("a"), intent=ahead)]))
    assert (planned.progress("a").intent, planned.all(SendIntent)) == (ahead, [])


def deleted(of, grace, since):
    times = {"deadline": ago(since - grace), "grace": timedelta(seconds=grace)}
    return pod("last", of, progress={"leaving_since": ago(since)}, **times)


@pytest.mark.parametrize(
    ("drain", "grace", "serves_for"),
    [({}, 450, 225), ({}, 30, 13), ({"noticeSeconds": 120}, 450, 60)],
)
def test_the_last_pod_stops_taking_requests_in_time_for_its_real_deadline(drain, grace, serves_for):
    of = spec(drain=drain)

    def closes(since):
        return Planned(world(of, [deleted(of, grace, since), starting("next", of)])).names(SetGate)

    assert (closes(serves_for - 1), closes(serves_for + 1)) == ([], ["last"])


def test_a_sidecar_hears_of_a_grace_period_only_if_that_cuts_its_drain_short():
    def deadline(grace):
        pods = [saying(deleted(spec(), grace, 0)), starting("next")]
        progress = Planned(world(spec(), pods)).progress("last")
        return progress and progress.intent.deadline

    assert (deadline(450), deadline(30)) == (None, ago(-27))


def test_a_pod_that_the_kubelet_ends_leaves_at_once_though_it_is_the_last():
    ending = saying(pod("a", progress={"leaving_since": NOW}), terminating=True)
    assert Planned(world(spec(), [ending, starting("next")])).names(SetGate) == ["a"]


def test_a_drain_that_began_late_has_its_whole_time():
    def deletions(since):
        intent = Intent(hold=True, draining=True)
        times = {"leaving_since": ago(since + 200), "draining_since": ago(since)}
        leaving = pod("a", gate=False, ready=False, progress={"intent": intent, **times}, load=1)
        return Planned(world(spec(replicas=0), [leaving])).names(DeletePod)

    assert (deletions(299), deletions(311)) == ([], ["a"])


def test_cuts_get_their_true_cause_and_are_counted_anew_after_a_restart():
    [told] = Planned(world(spec(), [saying(pod("a"), cut=2)])).all(Record)
    assert (
        told.event.message == "a: a resize had waited for drain.timeoutSeconds; 2 requests were cut"
    )
    assert Planned(world(spec(), [pod("a", progress={"cut": 2})])).progress("a").cut == 0


def test_a_sidecar_that_runs_and_cannot_be_reached_is_named():
    def standing(started):
        silent = starting("a", state=None, unreachable="no route", sidecar_started=started)
        return Planned(world(spec(), [silent])).condition("Stalled").reason

    assert (standing(None), standing(ago(31))) == ("Starting", "SidecarUnreachable")


def test_an_engine_that_does_not_come_back_is_replaced():
    def victims(seconds):
        state = SidecarState(intent=Intent(hold=True), problem="the probe timed out")
        frozen = starting("a", gate=False, gate_changed=ago(seconds), state=state)
        return Planned(world(spec(), [frozen])).victims

    assert (victims(1799), victims(1801)) == ([], ["a"])


def budget(of, pods, **fields):
    [action] = Planned(world(of, pods, min_available=None, **fields)).all(ApplyBudget)
    return action.min_available


def test_the_budget_holds_while_a_replacement_waits_for_quota_but_not_for_good():
    of = spec(replicas=2)
    quota = {"pod_rejections": refused(of, "exceeded quota")}
    assert budget(of, [pod("a"), deleted(of, 450, 1)], **quota) == 1
    assert budget(of, [pod("a")], **quota) == 0


def test_a_new_pod_that_crashes_does_not_weaken_the_budget():
    old, crashing = spec(model="old"), Problem("CrashLoop", "")
    pods = [pod("a", old), pod("b", old), starting("c", created=ago(900), problem=crashing)]
    assert budget(spec(replicas=2), pods) == 1


def test_the_only_engine_cannot_be_evicted_while_its_replacement_is_on_its_way():
    def waiting(of, seconds):
        unplaced = pending("b", of, created=ago(seconds), problem=Problem("Unschedulable", ""))
        return budget(of, [pod("a", of, node=DEPARTING), unplaced])

    on_spot = spec(drain={"noticeSeconds": 120})
    assert (waiting(spec(), 299), waiting(spec(), 301), waiting(on_spot, 1)) == (1, 0, 0)


@pytest.mark.parametrize(
    ("one", "protected"),
    [
        (starting("a"), True),
        (starting("a", node=DEPARTING), False),
        (starting("a", do_not_disrupt=True), None),
        (starting("a", created=ago(1801), progress={"do_not_disrupt": True}), False),
        (pod("a", do_not_disrupt=True, progress={"do_not_disrupt": True}), False),
        (pod("a", do_not_disrupt=True), None),
    ],
)
def test_karpenter_is_kept_from_a_pod_while_it_loads_and_a_users_own_word_stands(one, protected):
    progress = Planned(world(spec(), [one])).progress("a")
    assert (progress and progress.do_not_disrupt) == protected


def test_a_new_probe_is_neither_stored_nor_given_to_new_pods_until_it_has_passed():
    wanted = spec(replicas=2, health={"probe": "embed"})

    def probes(in_use):
        pods = [saying(pod("a", wanted), probe=in_use)]
        planned = Planned(world(wanted, pods, revisions=(spec().revision,)))
        made = [*planned.all(CreateLeader), *planned.all(KeepRevision)]
        return [each.revision.health.probe for each in made]

    assert (probes("generate"), probes("embed")) == (["generate"], ["embed", "embed"])


def test_a_full_grace_period_never_cuts_a_long_drain_short():
    of = spec(drain={"timeoutSeconds": 3600})
    pods = [saying(deleted(of, grace_seconds(of.settings), 0)), starting("next", of)]
    assert Planned(world(of, pods)).progress("last") is None


def test_while_paused_a_crashing_engine_makes_way_for_a_repair():
    old, paused = spec(model="old"), spec(replicas=2, paused=True)
    pods = [
        pod("a", old),
        pending("b", old, problem=Problem("Unschedulable", "")),
        starting("new", problem=Problem("CrashLoop", "it exited")),
    ]
    assert Planned(world(paused, pods, Status(desired_replicas=2))).victims == ["new"]


def test_the_last_pod_serves_on_until_its_repair_is_in_the_service():
    old, status = spec(model="old"), Status(desired_replicas=1)
    pods = [deleted(old, 450, 5), pod("repair", old, ready=False)]
    for wanted in (spec(), spec(paused=True)):
        seen = world(wanted, pods, status, revisions=(old.revision,), served=old.revision)
        assert Planned(seen).names(SetGate) == []
