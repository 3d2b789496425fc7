"""kubectl and Helm, aimed at the test cluster and never at the user's own."""

from e2e.cluster.backend import Backend
from e2e.cluster.cache import KUBECONFIG
from e2e.cluster.processes import Argument, run
from e2e.cluster.tools import tools


def kubectl(backend: Backend, *arguments: Argument) -> str:
    return _run(backend, "kubectl", *arguments)


def helm(backend: Backend, *arguments: Argument) -> str:
    return _run(backend, "helm", *arguments)


def _run(backend: Backend, tool: str, *arguments: Argument) -> str:
    return run(*backend.command_prefix(), tools() / tool, "--kubeconfig", KUBECONFIG, *arguments)
