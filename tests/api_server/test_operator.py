"""The operator against a real API server. No pod is ever scheduled here."""

import json
import time

import pytest

from tests.api_server.rig import Api, RefusedError, wait_for
from tests.builders import check_status
from tests.prometheus import prometheus_server

pytestmark = pytest.mark.usefixtures("operator")


def pods_when(api, count):
    return wait_for(lambda: len(pods := api.pods()) == count and (pods or True))


def test_it_makes_pods_and_a_service_and_then_writes_nothing(api):
    api.deploy(replicas=2)
    pods = pods_when(api, 2)
    wait_for(lambda: api.get("llm", "llm")["status"].get("replicas") == 2)
    check_status(api.get("llm", "llm")["status"])
    selector = api.get("llm", "llm", "--subresource=scale")["status"]["selector"]
    assert len(api.get("pods", "--selector", selector)["items"]) == len(pods)
    assert api.get("service", "llm")["spec"]["ports"][0]["port"] == 8000
    before = api.get("llm,pods,services")
    time.sleep(2)
    assert api.get("llm,pods,services") == before


def test_it_repairs_a_deleted_pod_and_a_deleted_or_edited_service(api):
    api.deploy()
    [first] = pods_when(api, 1)
    selector = wait_for(lambda: api.get("service", "llm"))["spec"]["selector"]
    api.run("delete", f"pod/{first}", "service/llm", "--timeout=30s")
    assert list(pods_when(api, 1)) != [first]
    wait_for(lambda: api.get("service", "llm"))
    api.run("patch", "service", "llm", "--patch", '{"spec": {"selector": {"a": "b"}}}')
    wait_for(lambda: api.get("service", "llm")["spec"]["selector"] == selector)


def test_finalizers_go_also_when_the_deployment_is_gone(api):
    api.deploy()
    [pod] = pods_when(api, 1)
    api.run("delete", "llm", "llm")
    api.run("delete", "pod", pod, "--timeout=30s")
    # The operator may hear of the pod's deletion first, and make a replacement.
    assert pod not in api.pods()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Service", ["clusterip", "--tcp=80"]),
        ("PodDisruptionBudget", ["--selector=a=b", "--min-available=1"]),
    ],
)
def test_a_namesake_that_is_not_ours_is_reported_and_left_alone(api, kind, options):
    api.run("create", kind.lower(), *options, "llm")
    theirs = api.get(kind, "llm")
    api.deploy()
    assert wait_for(lambda: api.holding("Stalled"))["reason"] == f"{kind}Conflict"
    assert api.get(kind, "llm") == theirs


def test_a_misspelt_pod_template_is_reported_and_mending_it_recovers(api):
    api.deploy(podTemplate={"spec": {"nodeSelecter": {"a": "b"}}})
    stalled = wait_for(lambda: api.holding("Stalled"))
    assert (stalled["reason"], "nodeSelecter" in stalled["message"]) == ("PodRejected", True)
    api.deploy(podTemplate={"spec": {"nodeSelector": {"a": "b"}}})
    [pod] = pods_when(api, 1).values()
    assert pod["spec"]["nodeSelector"] == {"a": "b"}


@pytest.mark.parametrize("depth", [300, 1200])
def test_a_deeply_nested_template_stalls_no_other_resource(api, operator, depth):
    head = {"apiVersion": "llmscaler.dev/v1alpha1", "kind": "LLMDeployment"}
    body = {**head, "metadata": {"name": "deep"}, "spec": {"model": "m", "podTemplate": "NEST"}}
    text = json.dumps(body).replace('"NEST"', '{"a":' * depth + "1" + "}" * depth)
    path = f"/apis/llmscaler.dev/v1alpha1/namespaces/{api.namespace}/llmdeployments"
    api.run("create", "--raw", path, "-f", "-", stdin=text)
    try:
        api.deploy()
        pods_when(api, 1)
        assert operator.stop() == 0
        operator.start()
        api.deploy(replicas=2)
        pods_when(api, 2)
        message = '--output=jsonpath={.status.conditions[?(@.type=="Stalled")].message}'
        wait_for(lambda: "podTemplate: is nested" in api.run("get", "llm", "deep", message))
    finally:
        api.run("delete", "--raw", f"{path}/deep")


def test_a_query_with_no_prometheus_is_reported_and_bounds_still_hold(api):
    api.deploy(
        autoscaling={"minReplicas": 2, "maxReplicas": 4, "queries": [{"query": "up", "target": 1}]}
    )
    pods_when(api, 2)
    status = api.get("llm", "llm")["status"]
    assert "prometheus.url is not set" in status["conditions"][-1]["message"]
    assert [each["toReplicas"] for each in status["autoscaling"]["decisions"]] == [2]


async def test_a_query_to_the_charts_prometheus_sets_the_size_until_that_dies(
    api, operator, tmp_path
):
    def autoscaling():
        return api.get("llm", "llm")["status"]["conditions"][-1]

    operator.stop()
    async with prometheus_server(tmp_path) as url:
        operator.start(f"prometheus.url={url}")
        queries = [{"query": "vector(35)", "target": 10}]
        api.deploy(autoscaling={"maxReplicas": 8, "stabilizationSeconds": 0, "queries": queries})
        pods_when(api, 4)
        assert autoscaling()["reason"] == "Active"
    wait_for(lambda: "Prometheus did not answer" in autoscaling()["message"])
    assert api.get("llm", "llm")["spec"]["replicas"] == 4


def test_it_stops_cleanly_and_catches_up_on_what_it_missed(api, operator):
    api.deploy(replicas=3)
    before = pods_when(api, 3)
    assert operator.stop() == 0
    assert (
        "holderIdentity" not in Api(api.kubeconfig, "llmscaler").get("lease", "llmscaler")["spec"]
    )
    api.run("scale", "llm", "llm", "--replicas=1")
    operator.start()
    assert set(pods_when(api, 1)) < set(before)


@pytest.mark.parametrize(
    "right", ["get secrets", "list secrets", "create pods/exec", "delete secrets", "update llm"]
)
def test_the_operator_may_not(api, right):
    verb, resource = right.split()
    resource, _, subresource = resource.partition("/")
    account = "--as=system:serviceaccount:llmscaler:llmscaler"
    assert api.run("auth", "can-i", "create", "pods", account) == "yes\n"
    with pytest.raises(RefusedError, match=r"^no"):
        api.run("auth", "can-i", verb, resource, f"--subresource={subresource}", account)
