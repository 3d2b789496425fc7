import json
import shutil

import pytest
import yaml

from e2e.cluster.tools import helm_3
from llmscaler.config import Settings
from llmscaler.engines import ENGINES
from llmscaler.gpu.settings import Exporter
from tests.api_server.rig import CHART, ROOT, RefusedError, helm, rendered, settings_of, wait_for

EVERYTHING = "--set=nodeAgent.enabled=true,metricsApi.enabled=true,prometheus.url=http://p,prometheus.credentialsSecret=s,dashboard.enabled=true"
MONITORING = "--set=podMonitor.enabled=true,alerts.enabled=true"


def try_upgrade(kubeconfig):
    scope = ("--namespace=llmscaler", f"--kubeconfig={kubeconfig}")
    return helm("upgrade", "llmscaler", CHART, EVERYTHING, "--dry-run=server", *scope)


def pod_templates(objects):
    return {
        name: b["spec"]["template"]
        for (_, name), b in objects.items()
        if "template" in b.get("spec", {})
    }


def test_helm_3_and_4_find_no_fault_and_render_the_same_each_time():
    renderings = []
    for program in (helm_3(), None):
        helm("lint", "--strict", CHART, EVERYTHING, MONITORING, program=program)
        first, second = (
            helm("template", CHART, EVERYTHING, MONITORING, program=program) for _ in range(2)
        )
        assert first == second
        renderings.append(list(filter(None, yaml.safe_load_all(first))))
    assert renderings[0] == renderings[1]


def test_the_metrics_api_is_off_by_default():
    kinds = {kind for kind, _ in rendered()}
    assert "Deployment" in kinds
    assert not kinds & {"APIService", "DaemonSet", "PodMonitor", "PrometheusRule"}


def test_the_log_format_reaches_the_settings_for_pods():
    assert Settings.model_validate(settings_of(rendered())).pods.log_format == "json"


def test_the_pod_monitor_names_the_sidecars_port():
    monitor = rendered(MONITORING)["PodMonitor", "llmscaler-sidecars"]
    assert monitor["spec"]["podMetricsEndpoints"] == [
        {"port": "control", "path": "/metrics", "interval": "15s"}
    ]


def test_the_crd_is_the_generated_one_and_is_kept():
    crd = rendered()["CustomResourceDefinition", "llmdeployments.llmscaler.dev"]
    assert crd["metadata"].pop("annotations")["helm.sh/resource-policy"] == "keep"
    assert crd == yaml.safe_load((ROOT / "crds/llmdeployments.yaml").read_text())


@pytest.mark.parametrize(
    ("value", "named"),
    [
        ("nodeagent.enabled=true", "nodeagent"),
        ("nodeAgent.enabled=yes", "/nodeAgent/enabled"),
        ("engines.vlm.image=x", "vlm"),
        ("image.pullSecrets={a}", "/image/pullSecrets/0"),
        ("imageRegistry=https://example.com", "/imageRegistry"),
        ("podDefaults.nodeSelector.a=b", "nodeSelector"),
        ("gpuEvidence.exporters.dcgm.idleMiB=1", "idleMiB"),
    ],
)
def test_a_wrong_value_is_named(value, named):
    with pytest.raises(RefusedError, match=f"(?s)schema.*{named}"):
        rendered(f"--set={value}")


def test_the_schema_knows_the_engines_and_exporter_fields_that_the_operator_does():
    schema = json.loads((CHART / "values.schema.json").read_text())
    with_images = {kind for kind, engine in ENGINES.items() if engine.default_image}
    assert set(schema["properties"]["engines"]["properties"]) == with_images
    fields = Exporter.model_json_schema()["properties"]
    assert set(schema["definitions"]["exporter"]["properties"]) == set(fields)


def test_it_renders_the_same_when_reused_values_lack_the_optional_ones(tmp_path):
    chart, values = (
        shutil.copytree(CHART, tmp_path / "chart"),
        yaml.safe_load((CHART / "values.yaml").read_text()),
    )
    optional = "imageRegistry podDefaults allowHostAccess watchNamespace skipCrd alerts dashboard"
    reused = {key: value for key, value in values.items() if key not in optional.split()}
    (chart / "values.yaml").write_text(json.dumps(reused))
    old, new = (helm("template", each, "--set=logFormat=text") for each in (chart, CHART))
    assert old == new


@pytest.mark.parametrize("repository", ["team/llmscaler", "example.org:5000/team/llmscaler"])
def test_a_mirror_and_its_pull_secret_reach_every_pod(repository):
    objects = rendered(
        EVERYTHING,
        f"--set=imageRegistry=example.com/m/,image.repository={repository},image.tag=1",
        "--set=image.pullSecrets[0].name=pull,engines.sglang.image=example.org/own:1",
    )
    ours, secrets = "example.com/m/team/llmscaler:1", [{"name": "pull"}]
    specs = [each["spec"] for each in pod_templates(objects).values()]
    assert [(s["containers"][0]["image"], s["imagePullSecrets"]) for s in specs] == [
        (ours, secrets)
    ] * 3
    pods = Settings.model_validate(settings_of(objects)).pods
    assert (pods.sidecar_image, pods.image_pull_secrets) == (ours, secrets)
    assert pods.engine_images == {
        "vllm": f"example.com/m/{ENGINES['vllm'].default_image}",
        "dynamo": f"example.com/m/{ENGINES['dynamo'].default_image.partition('/')[2]}",
        "sglang": "example.org/own:1",
    }


def test_pod_defaults_and_host_access_reach_the_operator():
    assert settings_of(rendered())["pods"]["allowHostAccess"] is False
    pods = settings_of(rendered("--set=allowHostAccess=true,podDefaults.spec.priority=1"))["pods"]
    assert (pods["allowHostAccess"], pods["template"]) == (True, {"spec": {"priority": 1}})


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], True),
        (["--set=skipFsGroup=true"], False),
        (["--api-versions=security.openshift.io/v1"], False),
    ],
)
def test_an_fs_group_is_set_but_not_on_openshift(flags, expected):
    assert Settings.model_validate(settings_of(rendered(*flags))).pods.set_fs_group is expected


def test_a_restricted_namespace_admits_all_but_the_node_agent(api):
    api.run("label", "namespace", api.namespace, "pod-security.kubernetes.io/enforce=restricted")
    templates = pod_templates(rendered(EVERYTHING))

    def refusal(name):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}}
        body = json.dumps({**pod, "spec": templates[name]["spec"]})
        return api.refusal("create", "--dry-run=server", "-f", "-", stdin=body)

    # Admission learns of the label from a watch.
    assert "violates PodSecurity" in wait_for(lambda: refusal("llmscaler-node-agent"))
    assert (refusal("llmscaler"), refusal("llmscaler-cleanup")) == (None, None)


def test_the_node_agent_has_no_token_no_private_key_and_nothing_to_write_to():
    spec = pod_templates(rendered(EVERYTHING))["llmscaler-node-agent"]["spec"]
    [container] = spec["containers"]
    assert spec["automountServiceAccountToken"] is False
    assert [item["key"] for item in spec["volumes"][0]["secret"]["items"]] == ["public.pem"]
    assert {mount.get("readOnly") for mount in container["volumeMounts"]} == {True}
    assert container["securityContext"]["readOnlyRootFilesystem"]
    assert container["securityContext"]["capabilities"] == {"drop": ["ALL"]}


@pytest.mark.parametrize("version", ["v1beta1", "v1beta2"])
def test_it_refuses_to_serve_a_metrics_group_that_another_adapter_owns(api, kubeconfig, version):
    try_upgrade(kubeconfig)
    name, group = f"{version}.custom.metrics.k8s.io", "custom.metrics.k8s.io"
    spec = {"group": group, "version": version, "groupPriorityMinimum": 100, "versionPriority": 100}
    spec["service"] = {"namespace": "monitoring", "name": "adapter"}
    head = {"apiVersion": "apiregistration.k8s.io/v1", "kind": "APIService"}
    api.run(
        "create", "-f", "-", stdin=json.dumps({**head, "metadata": {"name": name}, "spec": spec})
    )
    try:
        with pytest.raises(RefusedError, match=f"{name} is already served by monitoring/adapter"):
            try_upgrade(kubeconfig)
    finally:
        api.run("delete", "apiservice", name)
