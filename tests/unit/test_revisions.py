"""Which changes of a spec replace pods."""

import pytest

from llmscaler.manifests.revision import makes_the_same_pod
from tests.builders import ELASTIC, spec


def template(**fields):
    return {"podTemplate": {"spec": fields}}


def is_same(before, after, pod_defaults=None):
    return makes_the_same_pod(
        spec(**after).revision, spec(**before).revision, "running:1", pod_defaults or {}
    )


@pytest.mark.parametrize("shape", [{}, {"elastic": ELASTIC}])
@pytest.mark.parametrize(
    "change",
    [
        {"engine": {"args": [], "env": [], "resources": {"requests": {}}}},
        {"engine": {"image": "running:1", "command": ["vllm", "serve"]}},
        {"gpu": {"perRank": 1, "release": {"timeoutSeconds": 5, "onLeak": "Taint"}}},
        {"podTemplate": {}},
        {"podTemplate": {"metadata": {"labels": {}}, "spec": {"containers": [{"name": "engine"}]}}},
        template(nodeSelector={}, tolerations=[], restartPolicy="Always", enableServiceLinks=False),
        {"drain": {"timeoutSeconds": 9, "stopSeconds": 9, "deregistrationSeconds": 9}},
        {"health": {"probe": "http", "startupTimeoutSeconds": 9, "unresponsiveSeconds": 9}},
    ],
)
def test_defaults_times_and_probes_replace_nothing(shape, change):
    assert is_same(shape, shape | change)


@pytest.mark.parametrize(
    "change",
    [
        {"model": "other"},
        {"engine": {"image": "running:2"}},
        {"engine": {"args": ["--enforce-eager"]}},
        {"engine": {"env": [{"name": "A"}]}},
        {"engine": {"extraPaths": ["/mine"]}},
        {"engine": {"type": "sglang"}},
        {"gpu": {"perRank": 2}},
        {"cache": {"claimName": "weights"}},
        {"elastic": ELASTIC},
        {"podTemplate": {"metadata": {"annotations": {"llmscaler.dev/restarted-at": "now"}}}},
        template(enableServiceLinks=True),
    ],
)
def test_what_changes_the_pod_replaces_it(change):
    assert not is_same({}, change)


def test_an_empty_label_selector_is_not_a_missing_one():
    rule = {"maxSkew": 1, "topologyKey": "zone"}
    assert not is_same(
        template(topologySpreadConstraints=[rule]),
        template(topologySpreadConstraints=[rule | {"labelSelector": {}}]),
    )


@pytest.mark.parametrize("value", [None, "nvidia"])
def test_a_change_to_what_the_chart_sets_replaces_pods_which_may_be_older_than_that(value):
    assert not is_same(
        {}, template(runtimeClassName=value), {"spec": {"runtimeClassName": "nvidia"}}
    )
