"""The planner's part: balancer pods, who is in the Service, and what each pod is told."""

from dataclasses import replace

import pytest
from pydantic import ValidationError

from llmscaler.api import names
from llmscaler.api.sidecar import PROTOCOL, Intent, Load, SidecarState
from llmscaler.cli.render.objects import objects
from llmscaler.manifests.network_policy import network_policy
from llmscaler.manifests.params import Owner, PodSettings
from llmscaler.metrics_api import values
from llmscaler.plan import actions as do
from llmscaler.state.world import Problem
from tests.builders import Planned, ago, changed, pod, spec, starting, world

ON = spec(replicas=2, balancer={})
REVISION = ON.balancer_revision("ours")
SLEEPY = {"minReplicas": 0, "maxReplicas": 8, "targetConcurrency": 10}


def newer(one, **state):
    return replace(one, state=one.state.model_copy(update={"protocol": PROTOCOL, **state}))


def balancer(name, make=pod, revision=REVISION, **fields):
    return newer(make(name, revision=revision, finalizer=False, **fields))


def behind(name, **state):
    return newer(changed(pod(name, ON), behind_balancers=True), **state)


def settled(of, engines, balancers, **fields):
    """The plan once every intent has been recorded and heard."""
    revision = of.balancer_revision("ours")
    seen = world(of, engines, balancers=tuple(balancers), balancer_revision=revision, **fields)
    for _ in range(5):
        planned = Planned(seen)

        def told(one, planned=planned):
            progress = planned.progress(one.name)
            if progress is None or progress.intent == one.progress.intent:
                return one
            state = one.state and one.state.model_copy(update={"intent": progress.intent})
            return replace(one, progress=progress, state=state)

        seen = replace(
            seen, pods=tuple(map(told, seen.pods)), balancers=tuple(map(told, seen.balancers))
        )
    planned.intents = {each.name: each.progress.intent for each in seen.pods + seen.balancers}
    return planned


def test_engines_leave_the_service_only_once_a_balancer_is_in_it():
    engines = [pod("a", ON), pod("b", ON)]
    planned = settled(ON, engines, [balancer("x", starting)])
    assert (len(planned.all(do.CreateBalancer)), planned.progress("a")) == (1, None)
    planned = settled(ON, engines, [balancer("x"), balancer("y", starting)])
    assert planned.progress("a").behind_balancers
    assert planned.status.balancer.older_engines == 2


def test_engines_are_back_in_the_service_before_a_balancer_leaves_it():
    off = spec(replicas=2)
    planned = settled(off, [behind("a"), behind("b")], [balancer("x")])
    assert (planned.progress("a").behind_balancers, planned.names(do.SetGate)) == (None, [])
    assert not any(each.closes_gate for each in planned.all(do.Record))
    planned = settled(off, [pod("a"), pod("b")], [balancer("x")], balancers_min_available=1)
    assert [each.pod.name for each in planned.all(do.Record) if each.closes_gate] == ["x"]
    assert planned.all(do.SetBalancersBudget) == [do.SetBalancersBudget(None)]
    assert not planned.intents["x"].balancing.binds_late


def test_engines_take_over_when_no_balancer_serves():
    lost = balancer("x", ready=False)
    assert settled(ON, [behind("a")], [lost]).progress("a").behind_balancers is None


def test_old_balancers_stay_until_new_ones_serve_and_hold_no_node_for_them():
    old = [balancer(name, revision=ON.balancer_revision("older")) for name in "xy"]
    engines = [behind("a"), behind("b")]
    stuck = balancer("n", starting, problem=Problem("ImagePull", "no such image"))
    planned = settled(ON, engines, [*old, stuck])
    assert (planned.victims, planned.condition("Stalled").reason) == ([], "ImagePull")
    assert len(settled(ON, engines, [*old, balancer("n")]).victims) == 1
    alone = settled(ON, engines, [old[0], stuck])
    assert alone.all(do.SetBalancersBudget) == [do.SetBalancersBudget(0)]


def test_a_change_of_model_or_arguments_keeps_the_balancers():
    other = spec(model="other", engine={"args": ["--x"], "image": "new"}, balancer={"replicas": 3})
    assert other.balancer_revision("ours") == REVISION


def test_balancers_hear_of_open_engines_and_older_sidecars_of_nothing_new():
    engines = [behind("a"), changed(pod("old", ON), behind_balancers=True), starting("c", ON)]
    x, y = balancer("x"), balancer("y")
    intents = settled(spec(replicas=3, balancer={}), engines, [x, y]).intents
    assert intents["x"].balancing.members == {each.ip: each.uid for each in engines[:2]}
    assert intents["x"].balancing.peers == [y.ip]
    assert (intents["a"].behind_balancers, intents["old"]) == (True, Intent(hold=True))


@pytest.mark.parametrize("called_directly", [False, True])
def test_a_drain_begins_before_the_kubelet_follows_only_if_balancers_alone_call(called_directly):
    leaving = behind("b", called_directly=called_directly)
    leaving = replace(changed(leaving, leaving_since=ago(0)), gate=False, gate_changed=ago(0))
    intents = settled(spec(balancer={}), [behind("a"), leaving], [balancer("x")]).intents
    assert intents["b"].draining != called_directly


def test_behind_balancers_one_write_closes_the_gate_and_begins_the_drain():
    told = Intent(hold=True, behind_balancers=True)
    engines = [newer(changed(behind(name), intent=told), intent=told) for name in "ab"]
    seen = world(spec(balancer={}), engines, balancers=(balancer("x"),), balancer_revision=REVISION)
    [begun] = [each for each in Planned(seen).all(do.Record) if each.closes_gate]
    assert begun.progress.intent.draining


def test_a_queued_request_is_demand_once_and_one_that_was_passed_on_is_the_engines():
    of = spec(balancer={}, autoscaling=SLEEPY)
    busy = newer(balancer("x"), load=Load(in_flight=10, queued=30))
    planned = settled(of, [behind("a", load=Load(in_flight=10))], [busy])
    assert planned.all(do.Scale)[0].decision.to_replicas == 4
    assert not planned.all(do.CreateActivator)
    metric, leader = values.METRICS[names.IN_FLIGHT_METRIC], values.Leader("x", True, busy.state)
    engine = values.Leader("a", True, SidecarState(serving=True, load=Load(in_flight=10)))
    assert values.of_deployment(metric, [engine], values.queued(metric, [leader])) == 40
    with pytest.raises(values.MissingError, match="x did not answer"):
        values.queued(metric, [values.Leader("x", True, None)])


def test_what_an_engine_listed_is_kept_asleep_until_the_model_changes():
    cards = [{"id": "m", "max_model_len": 9}, {"id": "alias"}]
    status = settled(ON, [behind("a", models=cards)], [balancer("x")]).status

    def listed(**fields):
        of = spec(replicas=0, balancer={}, **fields)
        planned = settled(of, [], [balancer("x")], status=status, model_names=("n",))
        return planned.intents["x"].balancing.models

    assert (listed(), listed(model="n")) == (cards, [{"id": "n"}])


def test_a_template_cannot_make_a_balancer_pass_for_an_engine():
    with pytest.raises(ValidationError, match="the balancer's is named balancer"):
        spec(balancer={"podTemplate": {"spec": {"containers": [{"name": "engine"}]}}})
    labels = {names.DEPLOYMENT_LABEL: "llm", names.SERVICE_LABEL: "llm", "team": "a"}
    container = {"name": "balancer", "resources": {"limits": {"cpu": "2"}}, "command": ["x"]}
    template = {"metadata": {"labels": labels}, "spec": {"containers": [container]}}
    of = spec(replicas=0, balancer={"replicas": 1, "podTemplate": template})
    *_, budget, made = objects("ns", "llm", of, PodSettings(sidecar_image="ours"))
    assert made["metadata"]["labels"].keys() & labels.keys() == {"team"}
    assert budget["spec"]["selector"]["matchLabels"].items() <= made["metadata"]["labels"].items()
    policy = network_policy(Owner("ns", "llm", "uid"), of.network_policy)["spec"]
    assert policy["podSelector"]["matchLabels"].items() <= made["metadata"]["labels"].items()
    [container] = made["spec"]["containers"]
    assert container["command"] == ["llmscaler", "balancer"]
    assert container["resources"]["limits"] == {"cpu": "2"}


@pytest.mark.parametrize(
    ("drain", "seconds"), [({}, 30), ({"moveAfterSeconds": 0}, 0), ({"timeoutSeconds": 20}, 10)]
)
def test_balancers_are_told_when_replies_move_and_between_which_engines(drain, seconds):
    of, engine = spec(replicas=2, balancer={}, drain=drain), behind("a")
    planned = settled(of, [engine], [balancer("x")], model_keys={engine.uid: "key"})
    told = planned.intents["x"].balancing
    assert (told.move_after_seconds, told.model_keys) == (seconds, {engine.uid: "key"})
