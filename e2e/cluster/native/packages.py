"""The Debian packages that run and build containers."""

import logging
import shutil
import tempfile
from pathlib import Path

from e2e.cluster.cache import CACHE, lock
from e2e.cluster.processes import run

log = logging.getLogger(__name__)

CNI_PLUGINS = Path("/usr/lib/cni")
# Unpacked and not installed: its package would start a service, and conflicts with Docker's.
_CONTAINERD_FILES = CACHE / "containerd"
CONTAINERD_TOOLS = _CONTAINERD_FILES / "usr/bin"
# Each package, and a program that shows it is there. None has a service.
_PROGRAMS = {
    "buildah": "buildah",
    "catatonit": "catatonit",
    "conntrack": "conntrack",
    "containernetworking-plugins": str(CNI_PLUGINS / "ptp"),
    "iproute2": "ip",
    "iptables": "iptables",
    "mmdebstrap": "mmdebstrap",
    "runc": "runc",
    "skopeo": "skopeo",
}


def install_packages() -> None:
    with lock("apt"):
        absent = [package for package, program in _PROGRAMS.items() if not shutil.which(program)]
        if not absent and _CONTAINERD_FILES.exists():
            return
        log.info("Fetching Debian packages: %s", " ".join([*absent, "containerd"]))
        run("apt-get", "update")
        if absent:
            run(
                *("apt-get", "install", "--yes", "--no-install-recommends"),
                *("--option=DPkg::Lock::Timeout=300", *absent, "debian-archive-keyring"),
                env={"DEBIAN_FRONTEND": "noninteractive"},
                cancellable=False,  # a killed dpkg leaves the host in need of repair
            )
        if not _CONTAINERD_FILES.exists():
            _unpack("containerd", _CONTAINERD_FILES)


def _unpack(package: str, target: Path) -> None:
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        run("env", f"--chdir={folder}", "apt-get", "download", package)
        (archive,) = Path(folder).glob("*.deb")
        run("dpkg-deb", "--extract", archive, Path(folder, "files"))
        Path(folder, "files").rename(target)
