import json

import pytest

from llmscaler.api import extra_paths
from llmscaler.api.sidecar import CONFIG_ENV
from llmscaler.api.spec import Revision
from llmscaler.cli.render.admission import holds
from llmscaler.controller.create import new_leader
from llmscaler.manifests import balancer
from llmscaler.manifests.params import Owner
from tests.builders import spec
from tests.unit.test_manifests import SETTINGS, build, env

ADMIN_ROUTES = [
    *("/scale_elastic_ep", "/sleep", "/pause", "/collective_rpc", "/update_weights"),
    *("/v1/unload_lora_adapter", "/reset_prefix_cache", "/checkpoint/restore", "/start_profile"),
    *("/flush_cache", "/update_weights_from_disk", "/release_memory_occupation", "/Server_Info"),
    *("/hicache/storage-backend/clear", "/v1/set_lora", "/engine/control/sleep", "/v1/loras/a"),
    "/adapters",
]


@pytest.mark.parametrize("path", ADMIN_ROUTES)
def test_an_admin_route_is_refused_and_never_matches(path):
    assert not holds(extra_paths.RULE[0], {"extraPaths": [path]})
    assert not extra_paths.is_among(path, [path])


def test_the_sidecar_and_the_activator_are_told():
    wanted = spec(engine={"extraPaths": ["/a"]}, autoscaling={"minReplicas": 0, "maxReplicas": 1})
    member = new_leader(Owner("ns", "llm", "0123456789"), wanted.activator_revision, SETTINGS, "k")
    for container in (
        build(wanted)[2],
        balancer.activator_pod(member, SETTINGS)["spec"]["containers"][0],
    ):
        assert json.loads(env(container)[CONFIG_ENV])["extraPaths"] == ["/a"]


def test_a_revision_from_before_the_field_is_unchanged():
    stored = Revision.model_validate_json('{"model": "m", "engine": {"type": "vllm"}}')
    assert stored == Revision(model="m")
    assert "extraPaths" not in stored.to_json()
