import json
import subprocess

import pytest
import yaml

from e2e.cluster.tools import tools
from tests.api_server.rig import CHART

EVERYTHING = "--set=nodeAgent.enabled=true,metricsApi.enabled=true,prometheus.url=http://p,prometheus.credentialsSecret=s"


def helm(*arguments):
    return subprocess.run([tools() / "helm", *arguments], capture_output=True, text=True)


def try_upgrade(kubeconfig):
    scope = ("--namespace=llmscaler", f"--kubeconfig={kubeconfig}")
    return helm("upgrade", "llmscaler", CHART, EVERYTHING, "--dry-run=server", *scope)


def test_the_metrics_api_is_off_by_default():
    kinds = {each["kind"] for each in yaml.safe_load_all(helm("template", CHART).stdout) if each}
    assert "Deployment" in kinds
    assert not kinds & {"APIService", "DaemonSet", "PodMonitor"}


def test_the_pod_monitor_names_the_sidecars_port():
    options = ("--set=podMonitor.enabled=true", "--show-only=templates/pod-monitor.yaml")
    monitor = next(yaml.safe_load_all(helm("template", CHART, *options).stdout))
    assert monitor["spec"]["podMetricsEndpoints"] == [
        {"port": "control", "path": "/metrics", "interval": "15s"}
    ]


@pytest.mark.parametrize("version", ["v1beta1", "v1beta2"])
def test_it_refuses_to_serve_a_metrics_group_that_another_adapter_owns(api, kubeconfig, version):
    assert try_upgrade(kubeconfig).stderr == ""
    name, group = f"{version}.custom.metrics.k8s.io", "custom.metrics.k8s.io"
    spec = {"group": group, "version": version, "groupPriorityMinimum": 100, "versionPriority": 100}
    spec["service"] = {"namespace": "monitoring", "name": "adapter"}
    head = {"apiVersion": "apiregistration.k8s.io/v1", "kind": "APIService"}
    api.run(
        "create", "-f", "-", stdin=json.dumps({**head, "metadata": {"name": name}, "spec": spec})
    )
    try:
        assert f"{name} is already served by monitoring/adapter" in try_upgrade(kubeconfig).stderr
    finally:
        api.run("delete", "apiservice", name)
