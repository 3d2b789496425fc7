"""The programs that tests need, each fetched on first use, with no conda and no root."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from e2e.cluster.cache import CACHE, PROJECT, fingerprint, lock
from e2e.cluster.processes import run, succeeds

# 1.29.4 is the oldest that works.
KUBERNETES_VERSION = os.environ.get("KUBERNETES_VERSION") or "1.34.3"
KUBERNETES_MINOR = int(KUBERNETES_VERSION.split(".")[1])
PACKAGES = (
    f"kubernetes-server =={KUBERNETES_VERSION}",
    f"kubernetes-node =={KUBERNETES_VERSION}",
    f"kubernetes-client =={KUBERNETES_VERSION}",
    "kubernetes-helm ==4.2.0",
    "kubernetes-kind ==0.31.0",
    "coredns ==1.8.4",
    "etcd ==3.4.16",
    "prometheus ==2.34.0",
)


def tools() -> Path:
    """The folder that holds kubectl, helm, prometheus and the rest."""
    return _from_conda(*PACKAGES)


def helm_3() -> Path:
    return _from_conda("kubernetes-helm ==3.19.0") / "helm"


def traefik() -> Path:
    return _from_conda("traefik ==3.7.1") / "traefik"


def promtool() -> Path:
    """From Debian, unless it is installed: conda-forge's Prometheus comes without it."""
    if installed := shutil.which("promtool"):
        return Path(installed)
    program = CACHE / "promtool"
    with lock("apt"), tempfile.TemporaryDirectory(dir=CACHE) as folder:
        if not program.exists():
            download = ("env", f"--chdir={folder}", "apt-get", "download", "prometheus")
            # The package lists may be missing, or name a version that is gone.
            if not succeeds(*download):
                run("apt-get", "update")
                run(*download)
            run("dpkg-deb", "--extract", *Path(folder).glob("*.deb"), folder)
            Path(folder, "usr/bin/promtool").rename(program)
    return program


def _from_conda(*packages: str) -> Path:
    prefix = CACHE / f"tools-{fingerprint(packages)}"
    complete = prefix / ".complete"
    if not complete.exists():
        with lock("tools"):
            if not complete.exists():
                shutil.rmtree(prefix, ignore_errors=True)
                # In a process of its own it can be killed, and callers may have an event loop.
                installer = (sys.executable, "-m", "e2e.cluster.conda")
                run(*installer, prefix, *packages, env={"PYTHONPATH": str(PROJECT)})
                complete.touch()
    return prefix / "bin"
