"""`llmscaler cleanup` against a real API server."""

import json

import pytest

from llmscaler.api import names
from tests.api_server import cli

OURS = {"key": names.LEAK_TAINT, "effect": "NoSchedule"}
THEIRS = {"key": "example.com/other", "effect": "NoSchedule"}


def create(api, kind, spec, **metadata):
    body = {"apiVersion": "v1", "kind": kind, "metadata": metadata, "spec": spec}
    api.run("create", "-f", "-", stdin=json.dumps(body))


def create_pod(api, name, finalizers=(), **labels):
    labels = {names.PART_OF_LABEL: names.PART_OF, **labels}
    spec = {"containers": [{"name": "c", "image": "i"}]}
    create(api, "Pod", spec, name=name, labels=labels, finalizers=finalizers)


def leak(namespace):
    gpu = {"device": namespace, "resource": "r", "usedMib": 1, "holder": "h", "podUid": "u"}
    return {"leak": gpu, "namespace": namespace, "deployment": "d", "since": "2030-01-01T00:00:00Z"}


@pytest.fixture
def node(api):
    leaks = {names.LEAKS_ANNOTATION: json.dumps([leak(api.namespace), leak("elsewhere")])}
    create(api, "Node", {"taints": [OURS, THEIRS]}, name=api.namespace, annotations=leaks)
    yield lambda: api.get("node", api.namespace)
    api.run("delete", "node", api.namespace)


def test_it_removes_what_is_ours_and_nothing_else(api, node):
    create_pod(api, "shared", [names.FINALIZER, "example.com/other"])
    create_pod(api, "stranded", [names.FINALIZER])
    api.run("delete", "pod", "stranded", "--wait=false")

    cli.run(api, "cleanup")
    left = {name: pod["metadata"]["finalizers"] for name, pod in api.pods().items()}
    assert left == {"shared": ["example.com/other"]}
    leaks = json.loads(node()["metadata"]["annotations"][names.LEAKS_ANNOTATION])
    assert [each["namespace"] for each in leaks] == ["elsewhere"]
    assert OURS in node()["spec"]["taints"]

    cli.run(api, "cleanup", "-A")
    assert OURS not in node()["spec"]["taints"]
    assert THEIRS in node()["spec"]["taints"]
    assert names.LEAKS_ANNOTATION not in node()["metadata"].get("annotations", {})


def test_it_does_the_pods_without_rights_on_nodes_and_reports_a_running_operator(api, tmp_path):
    create_pod(api, "held", [names.FINALIZER])
    create_pod(api, "the-operator", **{names.COMPONENT_LABEL: "operator"})
    limited = cli.account(api, tmp_path, "list,patch", "pods")
    waiting = ("cleanup", f"--after-operator={api.namespace}")

    output = cli.run(api, *waiting, "--timeout=0", code=1, kubeconfig=limited)
    assert "the operator still runs after 0 s (the-operator)" in output
    assert "may not list them" in output
    assert "finalizers" not in api.pods()["held"]["metadata"]

    process = cli.start(api, *waiting, kubeconfig=limited)
    api.run("delete", "pod", "the-operator")
    assert "no pod has our finalizer" in cli.finish(process)
