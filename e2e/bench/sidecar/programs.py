"""Debian's nginx and HAProxy, unpacked rather than installed, so that no service starts."""

import re
import shutil
import tempfile
from pathlib import Path

from e2e.cluster.cache import CACHE, lock
from e2e.cluster.processes import run

PACKAGES = ("nginx", "haproxy")
_ROOT = CACHE / "proxies"
_COMPLETE = _ROOT / ".complete"


def programs() -> Path:
    """The root of their files, and of the libraries that this machine lacks."""
    with lock("proxies"):
        if not _COMPLETE.exists():
            _fetch()
    return _ROOT


def _fetch() -> None:
    shutil.rmtree(_ROOT, ignore_errors=True)
    plan = run("apt-get", "install", "--simulate", "--no-install-recommends", *PACKAGES)
    wanted = {*PACKAGES, *re.findall(r"^Inst (\S+)", plan, re.MULTILINE)}
    with tempfile.TemporaryDirectory() as folder:
        run("env", f"--chdir={folder}", "apt-get", "download", *wanted)
        for archive in Path(folder).glob("*.deb"):
            run("dpkg-deb", "--extract", archive, _ROOT)
    _COMPLETE.touch()
