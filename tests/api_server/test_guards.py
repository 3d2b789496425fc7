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


def test_a_flag_that_fights_the_operator_is_refused_in_the_template_too(api):
    def template(*args):
        return {"spec": {"containers": [{"name": "engine", "args": list(args)}]}}

    api.deploy(podTemplate=template("--max-model-len=9"))
    before = set(wait_for(api.pods))
    api.deploy(podTemplate=template("--host", "0.0.0.0"))
    assert stalled(api, "InvalidSpec").startswith(
        "podTemplate: in the engine's args, llmscaler sets the host and the port"
    )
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


@pytest.mark.parametrize("lost", ["cache", "networkPolicy"])
def test_a_crd_older_than_the_operator_is_reported_and_deletes_nothing(api, lost):
    """As in ray-project/kuberay#2084. Without the field, the spec would ask for other objects."""

    def lasting():
        pods = [name for name, p in api.pods().items() if "deletionTimestamp" not in p["metadata"]]
        return pods, api.get("networkpolicy", "llm")

    # Only where it is lost: the operator's watch may still hide it just after that case.
    cache = {"cache": {"claimName": "weights"}} if lost == "cache" else {}
    body = api.deploy(replicas=2, networkPolicy={"enabled": True}, **cache)
    before = wait_for(lambda: len((found := lasting())[0]) == 2 and found[1] and found)
    schema = api.get(*CRD)["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    field = {"path": f"{SPEC_FIELDS}/{lost}"}
    api.run("patch", *CRD, "--type=json", f"--patch={json.dumps([{'op': 'remove', **field}])}")
    try:
        wait_for(lambda: lost not in api.get("llm", "llm")["spec"])
        api.run("annotate", "llm", "llm", "seen=again")
        assert f"lacks spec.{lost}" in stalled(api, "CRDOutdated")
        assert lasting() == before
    finally:
        value = schema["properties"]["spec"]["properties"][lost]
        restore = [{"op": "add", "value": value, **field}]
        api.run("patch", *CRD, "--type=json", f"--patch={json.dumps(restore)}")
        # The API server takes a moment to serve the field again, and the next test needs it.
        again = json.dumps({**body, "metadata": {"name": "again"}})
        wait_for(lambda: not api.refusal("create", "--dry-run=server", "-f", "-", stdin=again))
