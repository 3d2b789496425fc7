"""Kubernetes, etcd, Helm, kind and Prometheus from conda-forge, with no conda and no root."""

import asyncio
import os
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
                # In a process of its own it can be killed, and callers may have an event loop.
                run(sys.executable, "-m", __name__, env={"PYTHONPATH": str(PROJECT)})
    return _PREFIX / "bin"


async def _install() -> None:
    from rattler import Gateway, VirtualPackage, install, solve

    downloads = CACHE / "conda"
    records = await solve(
        ["conda-forge"],
        PACKAGES,
        gateway=Gateway(cache_dir=downloads / "index"),
        virtual_packages=VirtualPackage.detect(),
    )
    shutil.rmtree(_PREFIX, ignore_errors=True)
    await install(records, _PREFIX, cache_dir=downloads / "packages", show_progress=False)
    _COMPLETE.touch()


if __name__ == "__main__":
    asyncio.run(_install())
    # With rattler's native threads still alive, an ordinary exit sometimes segfaults.
    os._exit(0)
