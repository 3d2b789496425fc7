"""The commands, with a real API server and the operator. No pod is ever scheduled here."""

import json

import pytest

from llmscaler.api import names
from tests.api_server import cli
from tests.api_server.rig import Api, RefusedError, wait_for
from tests.builders import SIZED
from tests.cli.rendering import render, rendered

pytestmark = pytest.mark.usefixtures("operator")


def manifest(name="llm", **spec):
    head = {"apiVersion": names.API_VERSION, "kind": names.KIND, "metadata": {"name": name}}
    return json.dumps(head | {"spec": {"model": "m", **spec}})


def the_pod(api):
    [name] = wait_for(api.pods)
    return name


def test_scale_waits_for_the_size_and_says_why_it_gave_up(api):
    api.deploy()
    assert "Ready (ScaledToZero)" in cli.run(api, "scale", "llm/llm", "0", "--wait")
    assert api.pods() == {}
    assert "not ready after 0 s" in cli.run(
        api, "scale", "llm", "2", "--wait", "--timeout=0", code=1
    )
    assert "less than or equal to 1024" in cli.run(api, "scale", "llm", "2000", code=1)
    assert "did you mean llm?" in cli.run(api, "scale", "lllm", "1", code=1)
    api.run("autoscale", "llm", "llm", "--max=4")
    assert "HorizontalPodAutoscaler llm also sets the size" in cli.run(api, "scale", "llm", "3")
    api.deploy(paused=True)
    assert "Stalled (Paused)" in cli.run(api, "scale", "llm", "4", "--wait", code=1)
    assert "is paused" in cli.run(api, "restart", "llm", code=1)


def test_restart_replaces_the_pod_and_keeps_the_template(api):
    api.deploy(podTemplate={"metadata": {"annotations": {"mine": "kept"}}})
    old = the_pod(api)
    cli.run(api, "restart", "llm")
    [new] = wait_for(lambda: [pod for name, pod in api.pods().items() if name != old])
    assert {"mine", names.RESTARTED_AT_ANNOTATION} <= set(new["metadata"]["annotations"])


def test_status_and_explain_follow_a_pod_from_pending_to_stuck(api):
    assert "There is no LLMDeployment" in cli.run(api, "status")
    api.deploy(model="[bold]m", podTemplate={"metadata": {"finalizers": ["example.com/hold"]}})
    pod = the_pod(api)
    wait_for(lambda: api.holding("Reconciling"))
    shown = cli.run(api, "status", "llm")
    assert ("[bold]m" in shown, "0 of 1 ranks serve" in shown, "\x1b" in shown) == (
        True,
        True,
        False,
    )
    assert next(line.split() for line in shown.splitlines() if "Pending" in line)[0] == pod
    assert "the scheduler" in cli.run(api, "explain", pod)
    assert "llmscaler status llm" in cli.run(api, "explain", "llm", code=1)

    api.run("delete", "llm/llm", f"pod/{pod}", "--wait=false")
    wait_for(lambda: api.pods()[pod]["metadata"]["finalizers"] == ["example.com/hold"])
    [left] = json.loads(cli.run(api, "status", "-o", "json"))["items"]
    # The operator may hear of the pod's deletion first, and make a replacement.
    assert (left["model"], pod in [each["name"] for each in left["pods"]]) == (None, True)
    assert "example.com/hold" in json.loads(cli.run(api, "explain", pod, "-ojson"))["blockedBy"]


def test_a_piped_watch_prints_each_change_as_it_comes(api):
    api.deploy(replicas=0)
    process = cli.start(api, "status", "--watch", "--output=json")
    try:
        looks = (json.loads(line)["items"][0] for line in process.stdout)
        assert next(looks)["pods"] == []
        api.run("scale", "llm", "llm", "--replicas=2")
        wait_for(lambda: len(api.pods()) == 2)
        assert any(len(look["pods"]) == 2 for look in looks)
    finally:
        process.kill()


def test_doctor_finds_a_node_with_no_evidence_and_a_dead_metrics_server(api, tmp_path):
    def examine(code, kubeconfig=None):
        output = cli.run(
            Api(api.kubeconfig, "llmscaler"), "doctor", code=code, kubeconfig=kubeconfig
        )
        return [" ".join(line.split()) for line in output.splitlines()]

    # It examines every resource, and earlier tests have left theirs.
    Api(api.kubeconfig, "").run("delete", "llmdeployments", "--all", "--all-namespaces")
    api.deploy(engine=SIZED)
    the_pod(api)
    node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "gpu"}}
    node["status"] = {"capacity": {"nvidia.com/gpu": "8"}}
    group = "custom.metrics.k8s.io"
    dead = {"apiVersion": "apiregistration.k8s.io/v1", "kind": "APIService"}
    dead["metadata"] = {"name": f"v1beta1.{group}"}
    dead["spec"] = {"group": group, "version": "v1beta1", "groupPriorityMinimum": 1}
    dead["spec"] |= {"versionPriority": 1, "service": {"namespace": "old", "name": "adapter"}}
    assert [line.split()[0] for line in examine(0)] == ["ok", "ok", "ok", "warn", "ok"]
    api.run("create", "-f", "-", stdin=json.dumps(node) + json.dumps(dead))
    try:
        found = "\n".join(examine(1))
    finally:
        api.run("delete", "node/gpu", f"apiservice/v1beta1.{group}")
    assert "warn node gpu 8 nvidia.com/gpu, but verdicts will be Unverified" in found
    assert f"fail metrics API v1beta1.{group} of old/adapter does not answer" in found
    blind = examine(0, cli.account(api, tmp_path, "list", "pods"))
    assert [line.split()[0] for line in blind] == ["ok", *["unknown"] * 7]


def test_doctor_finds_an_old_driver_and_an_engine_with_no_rdma(api):
    def node(name, labels):
        status = {"capacity": {"nvidia.com/gpu": "8"}}
        metadata = {"name": name, "labels": labels}
        return json.dumps(
            {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status}
        )

    nodes = [
        node("new", {"nvidia.com/cuda.driver-version.major": "580"}),
        node("old", {"nvidia.com/cuda.driver.major": "570"}),
        node("bare", {"nvidia.com/cuda.driver.major": "n.a"}),
    ]
    api.deploy(elastic={}, replicas=0)
    api.run("create", "-f", "-", stdin="".join(nodes))
    try:
        found = " ".join(cli.run(Api(api.kubeconfig, "llmscaler"), "doctor").split())
    finally:
        api.run("delete", "nodes", "new", "old", "bare")
        api.run("delete", "llmdeployments", "--all")
    assert "ok NVIDIA driver 580 on new" in found
    assert "warn NVIDIA driver 570 on old, but the default images need 580 or later" in found
    assert "unknown NVIDIA driver no label nvidia.com/cuda.driver-version.major on bare" in found
    assert f"warn llm {api.namespace}/llm an engine can span pods that ask for no RDMA" in found


def test_render_yields_what_the_operator_makes(api, operator):
    text = manifest(replicas=1, engine={"tensorParallel": 2}, networkPolicy={"enabled": True})
    api.run("create", "-f", "-", stdin=text)
    config = operator.folder / "settings.yaml"
    foreseen = {each["kind"]: each for each in rendered("-", "--config", config, stdin=text)}
    kinds = "pods,services,poddisruptionbudgets,networkpolicies"
    wait_for(lambda: len(api.get(kinds).get("items", [])) >= len(foreseen))
    made = {each["kind"]: each for each in api.get(kinds)["items"]}
    assert made.keys() == foreseen.keys()
    for group in ("initContainers", "containers"):
        [real], [told] = made["Pod"]["spec"][group], foreseen["Pod"]["spec"][group]
        assert (real["image"], real["command"]) == (told["image"], told["command"])
    assert made["PodDisruptionBudget"]["spec"] == foreseen["PodDisruptionBudget"]["spec"]


def test_render_refuses_what_the_api_server_refuses_and_no_more(api):
    router = {"type": "sglang", "service": "router"}
    specs = [
        {"model": "--help"},
        {"replicas": 1025},
        {"engine": {"args": ["--port=1"]}},
        {"engine": {"args": ["--portal", "--model=m"]}},
        {"engine": {"type": "sglang", "args": ["--model=m"]}},
        {"engine": {"type": "custom"}},
        {"engine": {"type": "custom", "image": "i", "args": ["--port=1"]}},
        {"engine": {"resources": {"limits": {"cpu": 0.5}}}},
        {"engine": {"resources": {"limits": {"cpu": 2, "memory": "1Gi"}}}},
        {"elastic": {"ranksPerPod": 9}},
        {"elastic": {"ranksPerPod": 2, "minRanksPerEngine": 3}},
        {"elastic": {"ranksPerPod": 4}},
        {"elastic": {}, "gpu": {"perRank": 0}},
        {"rollout": {"maxSurge": 0}},
        {"rollout": {"maxSurge": 0, "maxUnavailable": 0}},
        {"routers": [router]},
        {"routers": [router], "autoscaling": {"minReplicas": 0, "maxReplicas": 1}},
        {"routers": [router | {"type": "ascend"}]},
        {"routers": [router | {"service": "Router"}]},
    ]
    texts = {f"case{i}": manifest(f"case{i}", **spec) for i, spec in enumerate(specs)}
    texts |= {name: manifest(name) for name in ("qwen2.5", "a" * 50, "a" * 51)}
    with pytest.raises(RefusedError):
        api.run("create", "-f", "-", stdin="\n".join(texts.values()))
    admitted = {each["metadata"]["name"] for each in api.get("llm")["items"]}
    api.run("delete", "llm", "--all", "--wait=false")
    results = {name: render("-", stdin=text) for name, text in texts.items()}
    assert {name for name, each in results.items() if each.exit_code == 0} == admitted
    assert 5 < len(admitted) < 10


def test_a_plugins_token_is_renewed_when_it_is_refused(api, tmp_path):
    path = cli.account(api, tmp_path, "list", "pods,llmdeployments")
    config, version = json.loads(path.read_text()), "client.authentication.k8s.io/v1"
    for name, token in (("now", "expired"), ("next", config["users"][0]["user"]["token"])):
        answer = {"apiVersion": version, "kind": "ExecCredential", "status": {"token": token}}
        (tmp_path / name).write_text(json.dumps(answer))
    plugin = ["-c", 'cd "$0" && cat now && cp next now', str(tmp_path)]
    config["users"][0]["user"] = {"exec": {"apiVersion": version, "command": "sh", "args": plugin}}
    path.write_text(json.dumps(config))
    assert "There is no LLMDeployment" in cli.run(api, "status", kubeconfig=path)
