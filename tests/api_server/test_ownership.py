"""Adoption and release. This API server has no garbage collector, so owners are removed by hand."""

import json

import pytest

from llmscaler.kube.kinds import REVISIONS
from llmscaler.kube.objects import proxy_label
from llmscaler.manifests.params import Owner
from llmscaler.manifests.revision import controller_revision
from llmscaler.state.parse import revision_of
from tests.api_server.rig import wait_for
from tests.builders import spec

pytestmark = pytest.mark.usefixtures("operator")

NO_OWNER = ("--type=merge", "--patch", '{"metadata": {"ownerReferences": null}}')


def owners(body):
    return [each["uid"] for each in body["metadata"].get("ownerReferences", [])]


def only_pod(api):
    api.deploy()
    [name] = wait_for(api.pods)
    return name


def test_a_new_resource_adopts_what_the_last_one_left(api):
    pod = only_pod(api)
    left = (f"pod/{pod}", "service/llm", "pdb/llm")
    wait_for(lambda: all(api.get(each) for each in left))
    api.run("delete", "llm", "llm")
    api.run("patch", *left, *NO_OWNER)
    uid = api.deploy()["metadata"]["uid"]
    wait_for(lambda: all(owners(api.get(each)) == [uid] for each in left))
    wait_for(lambda: api.get("llm", "llm")["status"].get("replicas") == 1)
    assert list(api.pods()) == [pod]


@pytest.mark.parametrize(
    "edit",
    [
        ["llmscaler.dev/deployment-"],
        ["llmscaler.dev/deployment=debug", "--overwrite"],
        ["llmscaler.dev/deployment-", "app.kubernetes.io/part-of-"],
    ],
)
def test_a_pod_that_no_longer_matches_is_released_and_replaced(api, edit):
    pod = only_pod(api)
    api.run("label", "pod", pod, *edit)
    wait_for(lambda: len(api.pods()) == 2)
    metadata = api.pods()[pod]["metadata"]
    assert not {"ownerReferences", "finalizers"} & set(metadata)
    assert "llmscaler.dev/service" not in metadata["labels"]


@pytest.mark.parametrize(
    "label", ["app.kubernetes.io/part-of", "llmscaler.dev/engine", "llmscaler.dev/service"]
)
def test_any_other_label_is_put_back(api, label):
    pod = only_pod(api)
    labels = api.pods()[pod]["metadata"]["labels"]
    api.run("label", "pod", pod, f"{label}=mine", "--overwrite")
    wait_for(lambda: api.pods()[pod]["metadata"]["labels"] == labels)
    assert list(api.pods()) == [pod]


def test_an_orphan_that_loses_every_label_loses_the_finalizer_too(api):
    pod = only_pod(api)
    api.run("delete", "llm", "llm")
    api.run("patch", "pod", pod, *NO_OWNER)
    api.run("patch", "pod", pod, "--type=merge", "--patch", '{"metadata": {"labels": null}}')
    wait_for(lambda: "finalizers" not in api.pods()[pod]["metadata"])


@pytest.mark.parametrize("style", ["merge", "strategic"])
def test_a_stored_revision_can_be_orphaned_and_is_adopted_and_repaired_from(api, style):
    pod = only_pod(api)
    owner = Owner(api.namespace, "llm", api.get("llm", "llm")["metadata"]["uid"])
    body = controller_revision(owner, "old", spec(model="<old>").revision, 1)
    api.run("create", "--raw", REVISIONS.path(api.namespace), "-f", "-", stdin=json.dumps(body))
    api.run("patch", "controllerrevision/old", f"--type={style}", *NO_OWNER[1:])
    wait_for(lambda: owners(api.get("controllerrevision/old")) == [owner.uid])
    gate = {"spec": {"schedulingGates": [{"name": "never"}]}}
    api.deploy(podTemplate=gate)
    models = wait_for(lambda: pod not in (pods := api.pods()) and len(pods) == 2 and pods).values()
    assert {revision_of(each).model for each in models} == {"m", "<old>"}


def test_an_activator_is_known_behind_an_injected_container():
    assert proxy_label({"spec": {"containers": [{"name": "proxy"}, {"name": "activator"}]}})
    assert not proxy_label({"spec": {"containers": [{"name": "engine"}, {"name": "activator"}]}})
