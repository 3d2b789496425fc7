"""A real etcd and kube-apiserver, with the chart's CRD and RBAC, and no kubelet."""

import json
import os
import secrets
import subprocess

import pytest
import yaml

from e2e.cluster.api_server import api_server
from e2e.cluster.tools import tools
from tests.api_server.rig import CHART, Api, Operator


@pytest.fixture(scope="session")
def kubeconfig(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("api-server")) as path:
        admin = Api(path, "llmscaler")
        admin.run("create", "namespace", "llmscaler")
        helm = [tools() / "helm", "install", "llmscaler", CHART, "--namespace=llmscaler"]
        subprocess.run(helm, env=os.environ | {"KUBECONFIG": str(path)}, check=True)
        yield path


@pytest.fixture
def api(kubeconfig):
    namespace = Api(kubeconfig, f"test-{secrets.token_hex(3)}")
    namespace.run("create", "namespace", namespace.namespace)
    return namespace


@pytest.fixture(scope="module")
def operator(kubeconfig, tmp_path_factory):
    """The real command, with the chart's settings and no more than its service account's rights."""
    admin, folder = Api(kubeconfig, "llmscaler"), tmp_path_factory.mktemp("operator")
    config = yaml.safe_load(kubeconfig.read_text())
    config["users"][0]["user"] = {"token": admin.run("create", "token", "llmscaler").strip()}
    (folder / "kubeconfig").write_text(json.dumps(config))
    process = Operator(folder)
    process.start()
    yield process
    process.stop()
