"""A real etcd and kube-apiserver, with the chart's CRD and RBAC, and no kubelet."""

import secrets

import pytest

from e2e.cluster.api_server import api_server
from llmscaler.kube.client import Kube
from llmscaler.kube.kubeconfig import Access
from tests.api_server.rig import CHART, Api, Operator, helm, wait_for


@pytest.fixture(scope="session")
def kubeconfig(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("api-server")) as path:
        admin = Api(path, "llmscaler")
        admin.run("create", "namespace", "llmscaler")
        helm("install", "llmscaler", CHART, "--namespace=llmscaler", f"--kubeconfig={path}")
        # `kubectl wait` fails on a CRD with no conditions yet, and discovery lags behind them.
        wait_for(lambda: admin.refusal("get", "llm") is None)
        yield path


@pytest.fixture
def api(kubeconfig):
    namespace = Api(kubeconfig, f"test-{secrets.token_hex(3)}")
    namespace.run("create", "namespace", namespace.namespace)
    return namespace


@pytest.fixture(scope="module")
def operator(kubeconfig, tmp_path_factory):
    process = Operator(kubeconfig, tmp_path_factory.mktemp("operator"))
    process.start()
    yield process
    process.stop()


@pytest.fixture
async def kube(kubeconfig):
    async with Kube.connect(Access(str(kubeconfig))) as client:
        yield client
