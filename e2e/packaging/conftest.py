import sys

import pytest

from e2e import dist
from e2e.cluster.api_server import api_server
from e2e.cluster.cache import CACHE, PROJECT, fingerprint, lock
from e2e.cluster.processes import run
from tests.api_server.rig import Api

# Argo CD's interpreter is of Lua 5.1.
PROGRAMS = ("actionlint", "lua 5.1.*")


@pytest.fixture(scope="session")
def artifacts(tmp_path_factory):
    made = dist.build(tmp_path_factory.mktemp("dist"), "registry.example.com/llmscaler")
    return {path.suffix: path for path in made}


@pytest.fixture
def bare_cluster(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("api-server")) as kubeconfig:
        yield Api(kubeconfig, "default")


@pytest.fixture(scope="session")
def programs():
    prefix = CACHE / f"checkers-{fingerprint(PROGRAMS)}"
    with lock("checkers"):
        if not (prefix / ".complete").exists():
            installer = (sys.executable, "-m", "e2e.cluster.conda")
            run(*installer, prefix, *PROGRAMS, env={"PYTHONPATH": str(PROJECT)})
            (prefix / ".complete").touch()
    return prefix / "bin"
