"""What the status says of a start, and what a manifest's edit may not undo."""

from dataclasses import replace

import pytest

from llmscaler.api.sidecar import Intent, SidecarState
from llmscaler.api.status import ApiKey, Status
from llmscaler.engines import ENGINES
from llmscaler.plan.actions import Scale
from llmscaler.state.stage import stage_of
from llmscaler.state.world import PodEvent, Problem, Stage
from tests.builders import NOW, Planned, ago, pending, pod, spec, starting, world

SLEEPY = {"minReplicas": 0, "maxReplicas": 4}
PULLING = PodEvent("Pulling", 'Pulling image "vllm"', is_warning=False)
NO_VOLUME = PodEvent("FailedAttachVolume", "Multi-Attach error", is_warning=True)


def standing(planned):
    return next(c for c in planned.status.conditions if c.status == "True" and c.type != "Ready")


@pytest.mark.parametrize(
    ("stage", "event", "reason", "words"),
    [
        (Stage("Setup", ago(400)), PULLING, "Starting", 'pulling image "vllm" for 6 min'),
        (Stage("Init", ago(900), "fetch"), None, "Starting", "init container fetch for 15 min"),
        (Stage("Running", ago(200)), None, "Starting", "loading its model for 3 min"),
        (Stage("Setup", ago(20)), NO_VOLUME, "Starting", "getting its volumes"),
        (Stage("Setup", ago(40)), NO_VOLUME, "VolumeMount", "Multi-Attach error. To mend it"),
        (Stage("Admission", ago(40), "node-7"), None, "PodNotStarted", "node-7 has not taken"),
        (Stage("Scheduling", ago(40), "mine"), None, "NotScheduled", "mine has not looked"),
    ],
)
def test_a_slow_start_is_described_and_a_blocked_one_is_stalled(stage, event, reason, words):
    found = standing(Planned(world(spec(), [starting("a", stage=stage, event=event)])))
    assert (found.type == "Stalled", found.reason) == (reason != "Starting", reason)
    assert words in found.message


def test_the_init_container_that_is_waited_for_is_not_a_sidecar_before_it():
    def running(name):
        return {"name": name, "started": True, "state": {"running": {"startedAt": NOW.isoformat()}}}

    status = {"initContainerStatuses": [running("sidecar"), running("fetch")]}
    body = {"metadata": {"creationTimestamp": ago(9).isoformat()}, "spec": {"nodeName": "n"}}
    assert stage_of(body | {"status": status}) == Stage("Init", NOW, "fetch")


def asleep_after(pods, **fields):
    awake = Planned(world(spec(autoscaling=SLEEPY), pods))
    of = spec(replicas=0, autoscaling=SLEEPY, **fields)
    activator = replace(pod("act", finalizer=False), revision=of.activator_revision)
    return Planned(world(of, status=awake.status, activators=(activator,)))


@pytest.mark.parametrize(
    ("last", "reason"),
    [
        (pod("a"), "Sleeping"),
        (starting("a"), "StartUnfinished"),
        (pending("a", problem=Problem("CrashLoop", "no such model")), "CrashLoop"),
    ],
)
def test_sleep_keeps_the_cause_of_a_start_that_did_not_serve(last, reason):
    planned = asleep_after([last])
    ready, available = planned.condition("Ready"), planned.condition("Available")
    assert (ready.reason, ready.status, available.status) == (reason, *[str(bool(last.gate))] * 2)


def test_another_spec_has_not_failed_yet():
    assert asleep_after([starting("a")], model="other").condition("Ready").reason == "Sleeping"


@pytest.mark.parametrize(
    ("fields", "from_manifest", "victims"),
    [
        ({"autoscaling": {"maxReplicas": 4}}, True, 0),
        ({"autoscaling": {"maxReplicas": 4}}, False, 2),
        ({}, True, 2),
    ],
)
def test_only_a_size_that_the_manifest_has_reset_is_restored(fields, from_manifest, victims):
    seen = world(spec(**fields), [*map(pod, "abc")], Status(desired_replicas=3))
    deployment = replace(seen.deployment, size_is_from_manifest=from_manifest)
    planned = Planned(replace(seen, deployment=deployment))
    sizes = [each.decision.to_replicas for each in planned.all(Scale)]
    assert (len(planned.victims), sizes) == (victims, [] if victims else [3])


def test_a_key_is_retired_once_no_pod_has_it_and_dropped_after_the_overlap():
    def keys(stored, *held):
        states = (SidecarState(intent=Intent(hold=True), serving=True, api_key=k) for k in held)
        pods = [pod(str(n), state=state) for n, state in enumerate(states)]
        status = Planned(world(spec(replicas=2), pods, Status(api_keys=stored))).status
        return {each.digest: each.retired_at for each in status.api_keys}

    old = [ApiKey(digest="old")]
    assert keys(old) == {"old": None}
    assert keys(old, "old", "new") == {"old": None, "new": None}
    assert keys(old, "new", "new") == {"old": NOW, "new": None}
    assert keys([ApiKey(digest="old", retired_at=ago(3601))], "new") == {"new": None}


@pytest.mark.parametrize(
    ("command", "args", "given"),
    [
        (["python3", "-m", "vllm.entrypoints.openai.api_server"], [], "--model=m"),
        (["python", "/src/vllm/entrypoints/openai/api_server.py"], ["--seed=1"], "--model=m"),
        (["python3", "-m", "vllm.entrypoints.openai.api_server"], ["--model=/path"], "m"),
        (["vllm", "serve"], [], "m"),
    ],
)
def test_as_a_module_vllm_gets_its_model_by_the_flag(command, args, given):
    words = ENGINES["vllm"].command(spec(engine={"command": command, "args": args}).revision)
    assert words[len(command)] == given


def test_adapters_shape_no_pod():
    adapters = [{"name": "a", "source": "s"}]
    assert spec(lora={"adapters": adapters}).revision == spec(lora={}).revision != spec().revision


def test_no_flag_in_the_command_swallows_the_model():
    of = spec(engine={"command": ["/bin/vllm", "serve", "--api-key", "k"]})
    assert ENGINES["vllm"].command(of.revision)[:5] == ["/bin/vllm", "serve", "m", "--api-key", "k"]
