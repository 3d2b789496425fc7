"""Each way of installing, against an API server that has never seen llmscaler."""

import json
import os
import subprocess
import sys
import zipfile

import pytest
import yaml

from e2e.cluster.cache import PROJECT
from e2e.cluster.processes import run
from e2e.cluster.tools import tools
from tests.api_server import cli
from tests.api_server.rig import wait_for

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(params=["wheel", "git"])
def installed(request, tmp_path):
    """A fresh environment's bin, with the dependencies that a user would get today."""
    if request.param == "wheel":
        source = request.getfixturevalue("artifacts")[".whl"]
    else:
        source = f"git+{PROJECT.as_uri()}"
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    run(tmp_path / "venv/bin/pip", "install", "--no-compile", source)
    return tmp_path / "venv/bin"


def test_the_installed_operator_scales_a_deployment(installed, bare_cluster, tmp_path):
    api = bare_cluster
    path = os.pathsep.join([str(installed), str(tools()), os.defpath])
    outside = {"cwd": tmp_path, "text": True, "env": cli.environment(PATH=path, PYTHONPATH="")}
    access = f"--kubeconfig={api.kubeconfig}"

    def output(*command):
        return subprocess.check_output(command, **outside)

    where = output("python", "-c", "import llmscaler; print(llmscaler.__file__)")
    assert where.startswith(str(tmp_path))
    early = subprocess.run(["llmscaler", "operator", access], capture_output=True, **outside)
    assert (early.returncode, "llmscaler crd | kubectl apply" in early.stderr) == (1, True)

    api.run("apply", "-f", "-", stdin=output("llmscaler", "crd"))
    api.run("wait", "crd", "--all", "--for=condition=Established")
    api.run("create", "namespace", "llmscaler")
    api.run("apply", "-f", PROJECT / "examples/minimal.yaml")
    operator = subprocess.Popen(["llmscaler", "operator", access, "--image=mine:1"], **outside)
    try:
        for size in (3, 1):
            output("kubectl", "llm", "scale", "qwen", str(size), access)
            wait_for(lambda size=size: len(api.pods()) == size)
        [pod] = api.pods().values()
        assert pod["spec"]["initContainers"][0]["image"] == "mine:1"
        [shown] = json.loads(output("kubectl", "llm", "status", "-ojson", access))["items"]
        assert [each["name"] for each in shown["pods"]] == [pod["metadata"]["name"]]
        operator.terminate()
        assert operator.wait(30) == 0
    finally:
        operator.kill()


def test_the_wheel_has_the_licence_and_only_the_package(artifacts):
    names = zipfile.ZipFile(artifacts[".whl"]).namelist()
    assert any(name.endswith("licenses/LICENSE") for name in names)
    assert "llmscaler/py.typed" in names
    assert [name for name in names if not name.startswith(("llmscaler/", "llmscaler-"))] == []


def test_the_versions_agree(artifacts):
    chart = yaml.safe_load(run(tools() / "helm", "show", "chart", artifacts[".tgz"]))
    assert chart["version"] == chart["appVersion"] == artifacts[".whl"].name.split("-")[1]


def test_the_manifest_applies_twice_and_runs_no_hook(artifacts, bare_cluster):
    kubectl = (tools() / "kubectl", "--kubeconfig", bare_cluster.kubeconfig)
    for _ in range(2):
        run(*kubectl, "apply", "--filename", artifacts[".yaml"])
    bare_cluster.run("wait", "crd", "--all", "--for=condition=Established")
    bare_cluster.deploy()
    bare_cluster.namespace = "llmscaler"
    [container] = bare_cluster.get("deployment/llmscaler")["spec"]["template"]["spec"]["containers"]
    assert container["image"].startswith("registry.example.com/llmscaler:")
    assert bare_cluster.get("jobs").get("items", []) == []


def test_the_chart_archive_installs(artifacts, bare_cluster):
    scope = ("--kubeconfig", bare_cluster.kubeconfig, "--namespace=llmscaler")
    run(tools() / "helm", "install", "llmscaler", artifacts[".tgz"], "--create-namespace", *scope)
    bare_cluster.run("wait", "crd", "--all", "--for=condition=Established")
    assert bare_cluster.deploy()["spec"]["replicas"] == 1
