"""Someone else edits what the operator keeps on its pods, or refuses its Events."""

import asyncio
import json
from contextlib import asynccontextmanager, nullcontext

import pytest

from e2e.harness import operator
from e2e.harness.endpoints import Endpoints
from e2e.harness.kubectl import KubectlError, kubectl
from e2e.harness.load import complete_once, load
from e2e.harness.namespace import identity
from e2e.harness.objects import ELASTIC
from e2e.scenarios.steps import (
    address_of,
    gone,
    identities,
    leader_of,
    pod_url,
    progress_of,
    serving,
)

DEPLOYMENT_LABEL = "llmscaler.dev/deployment"
PART_OF_LABEL = "app.kubernetes.io/part-of"


def owners(body):
    return [each["uid"] for each in body["metadata"].get("ownerReferences", [])]


async def test_orphans_serve_on_can_be_deleted_and_are_adopted_by_a_new_apply(space):
    url = await serving(space, 3)
    deleted, *kept = space.pods("llm")
    before = identities(space)
    async with load(url) as tally:
        await space.kubectl("delete", "llm", "llm", "--cascade=orphan", "--timeout=60s")
        await space.until(lambda: not any(map(owners, space.all_pods.values())))
        await space.kubectl("delete", "pod", deleted, "--timeout=60s")
        await space.deploy("llm", replicas=2)
        await space.settled("llm", 2, seconds=40)
    assert (tally.faults, space.pods_seen) == ([], set(before))
    assert identities(space) == {pod: before[pod] for pod in kept}
    assert len(space.events("PodAdopted")) == 2
    kinds = "pods,services,poddisruptionbudgets,controllerrevisions"
    objects = json.loads(await space.kubectl("get", kinds, "--output=json"))["items"]
    owner = space.deployments["llm"]["metadata"]["uid"]
    assert [each["kind"] for each in objects if owners(each) != [owner]] == []
    await space.kubectl("delete", "llm", "llm")
    await gone(space, *kept)


@pytest.mark.parametrize("edit", ["-", "=debug"], ids=["removed", "changed"])
async def test_a_pod_without_its_deployment_label_is_released_and_replaced(space, edit):
    url = await serving(space, 2)
    pod = min(space.pods("llm"))
    before, address = identity(space.all_pods[pod]), address_of(space, pod)
    async with Endpoints.follow(space, "llm") as endpoints, load(url) as tally:
        await space.kubectl("label", "pod", pod, "--overwrite", DEPLOYMENT_LABEL + edit)
        await space.until(lambda: address not in endpoints.listed, "it to leave the slice", 20)
        await space.until(lambda: len(space.pods_seen) == 3, "a replacement")
        await space.settled("llm", 2)
    released = space.all_pods[pod]
    assert (owners(released), released["metadata"].get("finalizers")) == ([], None)
    assert (identity(released), tally.faults) == (before, [])
    assert (await complete_once(pod_url(space, pod), tokens=2)).fault is None
    assert len(space.events("PodReleased")) == 1
    await space.kubectl("delete", "pod", pod, "--timeout=60s")


@pytest.mark.parametrize(
    "meanwhile",
    [nullcontext, pytest.param(operator.down, marks=pytest.mark.alone)],
    ids=["operator up", "operator down"],
)
async def test_the_label_by_which_the_operator_finds_its_pods_is_put_back(space, meanwhile):
    await serving(space, 2)
    edited, deleted = space.pods("llm")
    before = identity(space.all_pods[edited])

    def is_labelled():
        return PART_OF_LABEL in space.all_pods[edited]["metadata"]["labels"]

    seen = []
    space.on_pod_change = lambda: seen.append(edited in space.all_pods and is_labelled())
    async with meanwhile():
        await space.kubectl("label", "pods", edited, deleted, f"{PART_OF_LABEL}-")
        await space.kubectl("delete", "pod", deleted, "--wait=false")
    await space.until(lambda: False in seen and is_labelled(), "the label to return", 60)
    await gone(space, deleted)
    await space.settled("llm", 2)
    assert (identity(space.all_pods[edited]), len(space.pods_seen)) == (before, 3)
    await space.kubectl("delete", "llm", "llm")
    await space.until(lambda: not space.all_pods, "every pod to go")


async def test_an_elastic_engine_shrinks_after_its_progress_annotations_were_removed(space):
    url = await serving(space, 3, elastic=ELASTIC)
    for size in (4, 3, 4):
        await space.scale("llm", size)
        await space.settled("llm", size)
    leader = leader_of(space)
    before = identity(space.all_pods[leader])
    # Far enough ahead that a shrink which counted from 1 again would not catch up by itself.
    assert progress_of(space.all_pods[leader])["intent"]["serial"] >= 4
    async with load(url) as tally:
        await space.kubectl("annotate", "pods", "--all", "llmscaler.dev/progress-")
        await space.scale("llm", 2)
        await space.settled("llm", 2, seconds=60)
    assert (tally.faults, identity(space.all_pods[leader])) == ([], before)
    assert len(space.events("GPUReleased")) == 3


@asynccontextmanager
async def events_refused(space):
    """With 422, by a policy that binds this namespace alone."""
    head = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": space.name}}
    events = {
        "apiGroups": ["", "events.k8s.io"],
        "apiVersions": ["*"],
        "operations": ["CREATE"],
        "resources": ["events"],
    }
    here = {"matchLabels": {"kubernetes.io/metadata.name": space.name}}
    policy = {
        "matchConstraints": {"namespaceSelector": here, "resourceRules": [events]},
        "validations": [{"expression": "false", "message": "no Events here"}],
    }
    binding = {"policyName": space.name, "validationActions": ["Deny"]}
    probe = {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": "probe"},
        "involvedObject": {"namespace": space.name},
    }
    try:
        await space.apply(
            head | {"kind": "ValidatingAdmissionPolicy", "spec": policy},
            head | {"kind": "ValidatingAdmissionPolicyBinding", "spec": binding},
        )
        # A policy takes a moment to come into force.
        with pytest.raises(KubectlError, match="no Events here"):
            for _ in range(60):
                await space.kubectl("create", "--dry-run=server", "-f-", stdin=json.dumps(probe))
                await asyncio.sleep(0.5)
        yield
    finally:
        kinds = "validatingadmissionpolicybinding,validatingadmissionpolicy"
        await kubectl("delete", kinds, space.name, "--ignore-not-found")


async def test_refused_events_hold_no_pod(space):
    await serving(space)
    async with events_refused(space):
        await space.scale("llm", 0)
        await space.settled("llm", 0, seconds=40)
    assert (space.all_pods, space.events("GPUReleased")) == ({}, [])
