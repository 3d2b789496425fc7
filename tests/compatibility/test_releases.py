"""What a release has stored or sent opens whole, by the code that reads it in production."""

import json

import yaml

from llmscaler.api.gpus import GpuReport
from llmscaler.api.sidecar import Intent, SidecarConfig, SidecarState
from llmscaler.sidecar.main import role_of
from llmscaler.sidecar.resize.checkpoint import CheckpointFile
from llmscaler.state import leak_annotation, parse
from llmscaler.state.world import Node
from tests.compatibility.releases import documents, for_each, losses


def parsed(pod):
    [owner] = pod["metadata"]["ownerReferences"]
    return parse.pod(pod, owner["uid"], "", None, lambda name, *_: Node(name))


def test_a_dropped_or_changed_field_is_a_loss_and_a_new_one_is_not():
    old = {"a": [{"b": 1}], "c": False}
    assert losses(old, {"a": [{"b": 1, "new": 2}], "c": False}) == []
    assert len(losses(old, {"a": [{"b": 2}]})) == 2
    assert len(losses(old, {"a": [], "c": False})) == 1


@for_each("resources")
def test_a_resource(stored):
    deployment = parse.deployment(stored)
    assert losses(stored["spec"], deployment.spec.to_dict()) == []
    assert losses(stored["status"], deployment.status.to_dict()) == []


@for_each("pods")
def test_a_pods_annotations(stored):
    pod, annotations = parsed(stored), stored["metadata"]["annotations"]
    for name, opened in {
        "revision": pod.revision,
        "progress": pod.progress,
        "explanation": pod.explanation,
    }.items():
        if text := annotations.get(f"llmscaler.dev/{name}"):
            document = yaml.safe_load(text) if name == "explanation" else json.loads(text)
            assert losses(document, opened.to_dict()) == []
    assert pod.leader_ip == annotations.get("llmscaler.dev/leader-ip")
    assert pod.finalizer == ("finalizers" in stored["metadata"])
    assert pod.leads == (stored["metadata"]["labels"].get("llmscaler.dev/role") != "follower")


@for_each("pods")
def test_a_pod_is_still_of_its_resources_revision_so_an_upgrade_replaces_none(stored):
    [owner] = stored["metadata"]["ownerReferences"]
    resources = documents("resources").values()
    resource = next(each for each in resources if each["metadata"]["uid"] == owner["uid"])
    spec = parse.deployment(resource).spec
    is_activator = "llmscaler.dev/activator" in stored["metadata"]["labels"]
    assert parsed(stored).revision == (spec.activator_revision if is_activator else spec.revision)


@for_each("nodes")
def test_a_nodes_leaks(stored):
    written = leak_annotation.patch(stored, leak_annotation.read(stored))
    before, after = (
        json.loads(node["metadata"]["annotations"]["llmscaler.dev/gpu-leaks"])
        for node in (stored, written)
    )
    assert losses([before, stored["spec"]], [after, written["spec"]]) == []


@for_each("resize-journals")
def test_a_resize_journal(stored, tmp_path):
    (path := tmp_path / "resize.json").write_text(json.dumps(stored))
    assert losses(stored, CheckpointFile(path).read().to_dict()) == []


@for_each("sidecar-configs")
def test_a_sidecars_config(stored):
    assert losses(stored, SidecarConfig.model_validate(stored).to_dict()) == []


def test_a_config_that_states_no_role_still_gives_the_right_one():
    configs = (doc for name, doc in documents("sidecar-configs").items() if "70e1eef" in name)
    roles = [role_of(SidecarConfig.model_validate(each)) for each in configs]
    assert roles == ["ElasticLeader", "Activator", "Follower"]
    assert role_of(SidecarConfig.model_construct()) == "Engine"


@for_each("sidecar-states")
def test_a_sidecars_state(stored):
    assert losses(stored, SidecarState.model_validate(stored).to_dict()) == []


@for_each("sidecar-intents")
def test_an_intent_gains_no_field_which_an_older_sidecar_would_not_echo(stored):
    assert Intent.model_validate(stored).to_dict() == stored


@for_each("gpu-reports")
def test_a_node_agents_report(stored):
    assert losses(stored, GpuReport.model_validate(stored).to_dict()) == []
