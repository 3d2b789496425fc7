"""What the operator refuses to act on, and the objects that it makes only on request."""

import json

import pytest

from tests.api_server.rig import wait_for

pytestmark = pytest.mark.usefixtures("operator")

CRD = ("crd", "llmdeployments.llmscaler.dev")
SPEC_FIELDS = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties"


def stalled(api, reason):
    return wait_for(lambda: (c := api.holding("Stalled")) and c["reason"] == reason and c)[
        "message"
    ]


def test_host_access_is_refused_by_field_and_removes_nothing(api):
    api.deploy()
    before = set(wait_for(api.pods))
    engine = {"name": "engine", "securityContext": {"privileged": True}}
    volumes = [{"name": "root", "hostPath": {"path": "/"}}]
    api.deploy(podTemplate={"spec": {"hostPID": True, "containers": [engine], "volumes": volumes}})
    message = stalled(api, "HostAccessRefused")
    for words in ("hostPID", "volumes[0].hostPath", "privileged", "allowHostAccess"):
        assert words in message
    assert set(api.pods()) == before


def test_the_service_and_the_policy_come_and_go_and_the_policy_is_not_rewritten(api):
    clients = [{"namespaceSelector": {"matchLabels": {}}, "podSelector": {"matchExpressions": []}}]
    api.deploy(networkPolicy={"enabled": True, "clients": clients})
    wait_for(lambda: api.get("service", "llm") and api.get("networkpolicy", "llm"))
    api.run("patch", "networkpolicy", "llm", "--type=merge", '--patch={"spec":{"ingress":[{}]}}')
    wait_for(lambda: len(api.get("networkpolicy", "llm")["spec"]["ingress"]) == 3)
    api.run("scale", "llm", "llm", "--replicas=0")
    # Ready needs the stored policy to equal the wanted one.
    wait_for(lambda: api.holding("Ready"))
    misspelt = [{"podSelector": {"matchLabel": {"app": "x"}}}]
    api.deploy(replicas=0, networkPolicy={"enabled": True, "clients": misspelt})
    assert "matchLabel" in stalled(api, "NetworkPolicyRejected")
    api.deploy(replicas=0, service={"enabled": False})
    wait_for(lambda: not (api.get("service", "llm") or api.get("networkpolicy", "llm")))
    wait_for(lambda: "url" not in api.get("llm", "llm")["status"] and api.holding("Ready"))


def test_a_crd_older_than_the_operator_is_reported_and_deletes_nothing(api):
    """As in ray-project/kuberay#2084. Without the field, the spec would ask for other pods."""
    api.deploy(replicas=2, cache={"claimName": "weights"})
    before = set(wait_for(lambda: len(pods := api.pods()) == 2 and pods))
    schema = api.get(*CRD)["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    field = {"path": f"{SPEC_FIELDS}/cache"}
    api.run("patch", *CRD, "--type=json", f"--patch={json.dumps([{'op': 'remove', **field}])}")
    try:
        wait_for(lambda: "cache" not in api.get("llm", "llm")["spec"])
        api.run("annotate", "llm", "llm", "seen=again")
        assert "lacks spec.cache" in stalled(api, "CRDOutdated")
        pods = api.pods()
        assert set(pods) == before
        assert not any("deletionTimestamp" in pod["metadata"] for pod in pods.values())
    finally:
        value = schema["properties"]["spec"]["properties"]["cache"]
        restore = [{"op": "add", "value": value, **field}]
        api.run("patch", *CRD, "--type=json", f"--patch={json.dumps(restore)}")
