"""The chart and the pods, against the rules of platforms that cannot run here."""

import base64
import json

import pytest
import yaml

from llmscaler.cli.render.objects import objects
from llmscaler.manifests.params import PodSettings
from tests.api_server import cli
from tests.api_server.rig import CHART, Api, rendered, wait_for
from tests.builders import spec

PRESETS = yaml.safe_load((CHART / "files/agent-presets.yaml").read_text())


def agent(*values):
    made = rendered(*(f"--set={each}" for each in values))
    return made["DaemonSet", "llmscaler-node-agent"]


def pods(**fields):
    """An engine with its activator, and another with balancers."""
    specs = spec(autoscaling={"minReplicas": 0, "maxReplicas": 1}, **fields), spec(balancer={})
    made = (o for each in specs for o in objects("ns", "llm", each, PodSettings(sidecar_image="s")))
    return [each for each in made if each["kind"] == "Pod"]


@pytest.mark.parametrize("mig", ["true", "false"])
@pytest.mark.parametrize("preset", PRESETS)
def test_each_preset_alone_gives_an_agent_that_the_api_server_takes(api, preset, mig):
    body = agent(f"nodeAgent.preset={preset}", f"nodeAgent.mig={mig}")
    body["metadata"]["namespace"] = api.namespace
    assert api.run("create", "--dry-run=server", "-f", "-", stdin=json.dumps(body))
    pod = body["spec"]["template"]["spec"]
    [container] = pod["containers"]
    context = container["securityContext"]
    may_read_mig = context.get("privileged") or "SYS_ADMIN" in context["capabilities"].get(
        "add", []
    )
    assert bool(may_read_mig) == (mig == "true" or preset in ("gke", "eks", "openshift"))
    assert ("runtimeClassName" in pod) == (preset in ("gpu-operator", "k3s", "openshift"))
    assert pod["nodeSelector"] == {"kubernetes.io/os": "linux"}


def test_a_value_overrides_its_preset():
    body = agent("nodeAgent.preset=k3s", "nodeAgent.runtimeClassName=mine")
    assert body["spec"]["template"]["spec"]["runtimeClassName"] == "mine"


def test_on_openshift_only_the_agent_is_privileged_and_no_pod_of_ours_names_a_user():
    made = rendered("--set=nodeAgent.preset=openshift")
    [binding] = (each for each in made.values() if "scc" in each.get("roleRef", {}).get("name", ""))
    assert [each["name"] for each in binding["subjects"]] == ["llmscaler-node-agent"]
    ours = [made["Deployment", "llmscaler"], made["Job", "llmscaler-cleanup"], *pods()]
    assert "runAsUser" not in json.dumps(ours)


def test_beside_an_engine_that_is_root_the_sidecar_is_not():
    _, engine, *_ = pods(podTemplate={"spec": {"securityContext": {"runAsUser": 0}}})
    assert engine["spec"]["initContainers"][0]["securityContext"]["runAsUser"] == 65532


def test_every_pod_can_be_evicted_by_cluster_autoscaler_and_reached_past_a_mesh():
    excluded = "traffic.sidecar.istio.io/excludeInboundPorts"
    made = pods(podTemplate={"metadata": {"annotations": {excluded: "9090"}}})
    for annotations in (each["metadata"]["annotations"] for each in made):
        assert annotations["cluster-autoscaler.kubernetes.io/safe-to-evict"] == "true"
        assert annotations["sidecar.istio.io/nativeSidecar"] == "true"
    assert {each["metadata"]["annotations"][excluded] for each in made} == {"8100", "9090,8100"}


def test_an_activator_takes_a_template_of_its_own():
    template = {"spec": {"nodeSelector": {"pool": "system"}}}
    policy = {"minReplicas": 0, "maxReplicas": 1, "activatorPodTemplate": template}
    made = objects("ns", "llm", spec(autoscaling=policy), PodSettings(sidecar_image="s"))
    selectors = [each["spec"].get("nodeSelector") for each in made if each["kind"] == "Pod"]
    assert selectors == [{"pool": "system"}, None]


def test_a_credential_plugin_and_a_server_name_serve_the_commands_and_the_watches(api, tmp_path):
    """The certificate is for `kubernetes`, and not for this address."""
    api.run("create", "namespace", own := f"{api.namespace}-operator")
    config = yaml.safe_load(api.kubeconfig.read_text())
    cluster, [user] = config["clusters"][0]["cluster"], config["users"]
    cluster["server"] = cluster["server"].replace("127.0.0.1", "localhost")
    cluster["tls-server-name"] = "kubernetes"
    status = {
        f"client{part}Data": base64.b64decode(user["user"][f"client-{part.lower()}-data"]).decode()
        for part in ("Certificate", "Key")
    }
    (tmp_path / "credential").write_text(json.dumps({"status": status}))
    plugin = {"apiVersion": "client.authentication.k8s.io/v1", "command": "cat"}
    user["user"] = {"exec": plugin | {"args": [str(tmp_path / "credential")]}}
    (path := tmp_path / "kubeconfig").write_text(json.dumps(config))
    watch = f"--watch-namespace={api.namespace}"
    process = cli.start(Api(path, own), "operator", watch)
    try:
        api.deploy()
        wait_for(api.pods)
        api.run("scale", "llm", "llm", "--replicas=2")
        # Well before the next list.
        wait_for(lambda: len(api.pods()) == 2, seconds=15)
    finally:
        process.terminate()
        cli.finish(process)
