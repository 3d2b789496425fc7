"""Kubernetes, etcd, Helm, kind and Prometheus from conda-forge, with no conda and no root."""

import shutil
import sys
from pathlib import Path

from e2e.cluster.cache import CACHE, PROJECT, fingerprint, lock
from e2e.cluster.processes import run

KUBERNETES_VERSION = "1.34.3"
PACKAGES = (
    f"kubernetes-server =={KUBERNETES_VERSION}",
    f"kubernetes-node =={KUBERNETES_VERSION}",
    f"kubernetes-client =={KUBERNETES_VERSION}",
    "kubernetes-helm ==4.2.0",
    "kubernetes-kind ==0.31.0",
    "etcd ==3.4.16",
    "prometheus ==2.34.0",
)
_PREFIX = CACHE / f"tools-{fingerprint(PACKAGES)}"
_COMPLETE = _PREFIX / ".complete"


def tools() -> Path:
    """The folder that holds kubectl, helm, prometheus and the rest; fetched on first use."""
    if not _COMPLETE.exists():
        with lock("tools"):
            if not _COMPLETE.exists():
                _fetch()
    return _PREFIX / "bin"


def _fetch() -> None:
    shutil.rmtree(_PREFIX, ignore_errors=True)
    # In a process of its own it can be killed, and callers may have an event loop.
    installer = (sys.executable, "-m", "e2e.cluster.conda")
    run(*installer, _PREFIX, *PACKAGES, env={"PYTHONPATH": str(PROJECT)})
    _COMPLETE.touch()
