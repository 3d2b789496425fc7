"""Edits that people make, faults that they meet, and the commands that they then run."""

import asyncio
import json
import os
import time

import pytest

from e2e.cluster.tools import KUBERNETES_MINOR
from e2e.harness.kubectl import KubectlError
from e2e.harness.load import complete_once, load
from e2e.harness.objects import simulating
from e2e.scenarios.steps import CHANGED, identities, open_requests, serving, stalled
from e2e.scenarios.test_cli import PLUGIN, llm

UNREADY = {"exec": {"command": ["false"]}, "periodSeconds": 2}
UNMOUNTED = {
    "volumes": [{"name": "template", "configMap": {"name": "not-there"}}],
    "containers": [{"name": "engine", "volumeMounts": [{"name": "template", "mountPath": "/t"}]}],
}


def available(space, name="llm"):
    found = space.condition(name, "Available")
    return found.get("status"), found.get("reason")


@pytest.mark.parametrize("how", [(), ("--server-side",)], ids=["client", "server"])
async def test_trading_replicas_for_autoscaling_keeps_the_pods(space, how):
    async def apply(**spec):
        head = {"apiVersion": "llmscaler.dev/v1alpha1", "kind": "LLMDeployment"}
        body = {**head, "metadata": {"name": "llm"}, "spec": {"model": "sim", **spec}}
        await space.kubectl("apply", *how, "-f", "-", stdin=json.dumps(body))

    await apply(replicas=3)
    await space.settled("llm", 3)
    before = identities(space)
    await apply(autoscaling={"maxReplicas": 4, "stabilizationSeconds": 15})
    await asyncio.sleep(10)
    assert (identities(space), space.events("Draining"), space.size("llm")) == (before, [], 3)
    await space.settled("llm", 1)
    # Neither the autoscaler's own 1 nor an administrator's is taken for a reset.
    for size in (2, 1):
        await space.scale("llm", size)
        await space.until(lambda n=size: space.deployments["llm"]["status"]["replicas"] == n)
    await space.settled("llm", 1)
    assert len(space.events("ScaledUp")) == 1


async def test_whatever_keeps_a_pod_from_serving_is_named_within_a_minute(space, figure):
    faults = {
        "volume": ({"podTemplate": {"spec": UNMOUNTED}}, "VolumeMount", '"not-there" not found'),
        "scheduler": ({"podTemplate": {"spec": {"schedulerName": "x"}}}, "NotScheduled", "x has"),
        "probe": ({"engine": simulating(fail_completions=1)}, "ProbeFailed", "answered 500"),
        "key": ({"engine": {"args": ["--api-key=k"]}}, "ProbeFailed", "apiKeySecretRef"),
        "gate": (
            {"podTemplate": {"spec": {"readinessGates": [{"conditionType": "a.io/lb"}]}}},
            *("PodNotReady", "the readiness gate a.io/lb"),
        ),
        "unready": (
            {
                "podTemplate": {
                    "spec": {"containers": [{"name": "engine", "readinessProbe": UNREADY}]}
                }
            },
            *("PodNotReady", "container engine is not ready"),
        ),
    }
    began = time.monotonic()
    for name, (spec, *_) in faults.items():
        await space.deploy(name, **spec)
    for name, (_, reason, words) in faults.items():
        message = await stalled(space, reason, name)
        assert (words in message, "To mend it" in message) == (True, True), message
        assert reason in await space.kubectl("get", "llm", name)
        assert words in await llm(space, "status", name)
        assert available(space, name) == ("False", "NoEngineServes")
    figure("seconds until six faults are all named", time.monotonic() - began)
    await space.kubectl("create", "configmap", "not-there")
    await space.until(lambda: space.condition("volume", "Ready")["status"] == "True", seconds=180)


async def test_a_slow_start_says_what_it_does_and_a_long_drain_is_no_outage(space):
    fetch = {"name": "fetch", "image": os.environ["SIM_IMAGE"], "command": ["sleep", "35"]}
    template = {"spec": {"initContainers": [fetch]}}
    await serving(space, 2, engine=simulating(load_seconds=62), podTemplate=template)
    conditions = [each for status in space.statuses for each in status.get("conditions", [])]
    messages = " ".join(each["message"] for each in conditions)
    assert "running the init container fetch for under a minute" in messages
    assert "loading its model for 1 min" in messages
    assert not [
        each for each in conditions if (each["type"], each["status"]) == ("Stalled", "True")
    ]
    requests = [r for pod in space.pods("llm") for r in await open_requests(space, pod, 200, 1)]
    await space.scale("llm", 1)
    await space.until(lambda: space.events("Draining"))
    await space.until(lambda: space.condition("llm", "Ready")["status"] == "False")
    assert available(space) == ("True", "Serving")
    await asyncio.gather(*requests)


async def test_sleep_does_not_hide_a_start_that_failed(space):
    works = {
        "name": "SIM_CRASH_ON_START",
        "valueFrom": {"configMapKeyRef": {"name": "c", "key": "k"}},
    }
    await space.kubectl("create", "configmap", "c", "--from-literal=k=1")
    policy = {"minReplicas": 0, "maxReplicas": 1, "idleSeconds": 10}
    await space.deploy("llm", autoscaling=policy, engine={"env": [works]})
    await space.until(lambda: space.pods("llm"))
    await space.until(lambda: space.size("llm") == 0 and not space.pods("llm"))
    assert "it is asleep, and did not serve" in await stalled(space, "CrashLoop")
    assert available(space) == ("False", "NoEngineServes")
    await space.kubectl("patch", "configmap", "c", '--patch={"data": {"k": "0"}}')
    assert (await complete_once(await space.url("llm"), 2)).fault is None
    await space.settled("llm", 0)
    assert available(space) == ("True", "Sleeping")


async def test_history_undo_and_logs(space):
    url = await serving(space, 2)
    with pytest.raises(KubectlError, match="no other revision has served"):
        await llm(space, "undo", "llm")
    await space.change("llm", engine=CHANGED)
    await space.settled("llm", 2)
    command = (PLUGIN, "logs", "llm", "--follow", "--namespace", space.name)
    follower = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    try:
        async with load(url, tokens=(10, 100)) as tally:
            good = set(space.pods("llm"))
            await space.change("llm", engine={"args": ["--max-model-length=1"]})
            await stalled(space, "CrashLoop")
            [bad] = set(space.pods("llm")) - good
            lines = (await llm(space, "logs", "llm")).splitlines()
            assert {line.split()[0].strip("[]") for line in lines} == {*good, bad}
            assert "unrecognized arguments" in await llm(space, "logs", "llm", "--previous")
            assert "has not served yet" in await llm(space, "history", "llm")
            assert "revision 2" in await llm(space, "undo", "llm", "--wait")
            assert good <= set(space.pods("llm"))
            await llm(space, "undo", "llm", "--wait")
    finally:
        follower.terminate()
        followed = (await follower.communicate())[0].decode()
    assert (tally.faults, space.deployments["llm"]["spec"]["engine"].get("args")) == ([], None)
    assert all(f"[{pod}" in followed for pod in (*good, bad, *space.pods("llm")))
    rows = [line.split() for line in (await llm(space, "history", "llm")).splitlines()[1:]]
    assert [(row[0], row[-1]) for row in rows] == [("2", "-"), ("3", "engine.args")]


async def test_half_a_cpu_is_taken_and_a_gpu_limit_is_warned_of(space):
    resources = {"requests": {"cpu": 0.01, "memory": "9Mi"}, "limits": {"nvidia.com/gpu": 4}}
    await serving(space, engine={"resources": resources})
    [pod] = space.pods("llm").values()
    assert pod["spec"]["containers"][0]["resources"]["requests"]["cpu"] == "10m"
    [warning] = space.deployments["llm"]["status"]["warnings"]
    assert ("set engine.tensorParallel" in warning, space.events("SpecWarning")) == (
        True,
        [warning],
    )
    if KUBERNETES_MINOR >= 30:
        with pytest.raises(KubectlError, match="does not set the number of GPUs"):
            await space.kubectl("label", "llm", "llm", "a=b", "--warnings-as-errors")


@pytest.mark.parametrize(("role", "may_write"), [("view", False), ("edit", True), ("admin", True)])
async def test_tenants_have_the_rights_of_their_role(space, role, may_write):
    await space.kubectl("create", "rolebinding", "t", f"--clusterrole={role}", "--user=tenant")
    await space.deploy("llm", replicas=0)
    await space.kubectl("get", "llm", "--as=tenant")
    try:
        await space.kubectl("scale", "llm", "llm", "--replicas=0", "--as=tenant")
    except KubectlError:
        assert not may_write
    else:
        assert may_write


async def test_a_foreground_deletion_waits_for_the_drain(space):
    await serving(space)
    [pod] = space.pods("llm")
    [request] = await open_requests(space, pod, 160, 1)
    await space.kubectl("delete", "llm", "llm", "--cascade=foreground")
    assert (request.done(), await space.kubectl("get", "pods", "--output=name")) == (True, "")
    assert request.result().fault is None
