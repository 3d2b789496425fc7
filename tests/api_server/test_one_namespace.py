"""`watchNamespace`, with the rights that the chart then grants and no others."""

import httpx
import pytest

from tests.api_server.rig import CHART, Api, Operator, RefusedError, helm, rendered, wait_for
from tests.prometheus import free_address

READS = {"get", "list", "watch"}


def test_it_serves_its_namespace_alone_and_still_follows_its_node_agents(api, tmp_path, capfd):
    own = Api(api.kubeconfig, f"{api.namespace}-operator")
    values = (f"watchNamespace={api.namespace}", "skipCrd=true", "nodeAgent.enabled=true")
    scope = (f"--namespace={own.namespace}", f"--kubeconfig={api.kubeconfig}")
    helm("install", "llmscaler", CHART, *scope, "--create-namespace", f"--set={','.join(values)}")
    own.deploy()
    operator, address = Operator(api.kubeconfig, tmp_path, own.namespace), free_address()
    operator.start(*values, port=int(address.split(":")[1]))
    try:
        api.deploy(replicas=2)
        wait_for(lambda: len(api.pods()) == 2 and api.get("service", "llm"))
        # These two come well before the next list, so the watches are what tells of them.
        api.run("scale", "llm", "llm", "--replicas=1")
        labels = "app.kubernetes.io/part-of=llmscaler,app.kubernetes.io/component=node-agent"
        own.run("run", "agent", "--image=agent", f"--labels={labels}")
        wait_for(lambda: len(api.pods()) == 1, seconds=20)
        wait_for(lambda: own.pods()["agent"]["metadata"].get("annotations"), seconds=20)
        page = httpx.get(f"http://{address}/metrics", trust_env=False).text
    finally:
        assert operator.stop() == 0
    assert "llmscaler_leader 1.0" in page
    assert "llmscaler_reconcile_seconds_count 0.0" not in page
    assert list(own.pods()) == ["agent"]
    assert "forbidden" not in capfd.readouterr().err.lower()
    account = f"--as=system:serviceaccount:{own.namespace}:llmscaler"
    with pytest.raises(RefusedError, match=r"^no"):
        Api(api.kubeconfig, "default").run("auth", "can-i", "list", "pods", account)


def test_nothing_that_it_installs_may_write_cluster_wide():
    objects = rendered("--set=watchNamespace=team,nodeAgent.enabled=true")
    roles = {name: body for (kind, name), body in objects.items() if kind == "ClusterRole"}
    # These are for tenants, whom an administrator binds.
    del roles["llmscaler-llmscaler-view"], roles["llmscaler-llmscaler-edit"]
    bound = {
        b["roleRef"]["name"] for (kind, _), b in objects.items() if kind == "ClusterRoleBinding"
    }
    assert bound == set(roles)
    assert {v for role in roles.values() for rule in role["rules"] for v in rule["verbs"]} == READS


@pytest.mark.parametrize("feature", ["leakTaint", "metricsApi"])
def test_a_value_that_needs_such_a_write_is_refused(feature):
    with pytest.raises(RefusedError, match=f"{feature}.enabled needs the right to patch"):
        rendered(f"--set=watchNamespace=team,{feature}.enabled=true")
