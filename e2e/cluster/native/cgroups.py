"""A cgroup for each node's pods. Cgroups are the one thing that our namespaces do not contain."""

import errno
from contextlib import suppress
from pathlib import Path

from e2e.cluster.cache import STATE, fingerprint
from e2e.cluster.steps import wait_until

MOUNT = Path("/sys/fs/cgroup")
_PREFIX = f"llmscaler-{fingerprint(STATE)}-"


def hierarchies() -> list[Path]:
    """The one hierarchy of cgroup v2, or the many of v1."""
    if (MOUNT / "cgroup.controllers").exists():
        return [MOUNT]
    return sorted({path.parent.resolve() for path in MOUNT.glob("*/cgroup.procs")})


def create(node: str) -> str:
    """Return the new cgroup's path, as the kubelet wants it."""
    name = _PREFIX + node
    for hierarchy in hierarchies():
        (hierarchy / name).mkdir(exist_ok=True)
        if hierarchy == MOUNT:
            # In v2 a cgroup has only the controllers that its parent hands down.
            controllers = (MOUNT / "cgroup.controllers").read_text().split()
            (MOUNT / "cgroup.subtree_control").write_text(" ".join(f"+{c}" for c in controllers))
        elif (hierarchy / "cpuset.cpus").exists():
            # In v1 a new cpuset is empty, and no process can join it.
            for setting in ("cpuset.cpus", "cpuset.mems"):
                (hierarchy / name / setting).write_text((hierarchy / setting).read_text())
    return f"/{name}"


def empty_the_root() -> None:
    """In a container it is not the true root, which alone may have both processes and children."""
    if (MOUNT / "cgroup.type").exists():
        (leaf := MOUNT / "init").mkdir(exist_ok=True)
        for pid in (MOUNT / "cgroup.procs").read_text().split():
            with suppress(ProcessLookupError):
                (leaf / "cgroup.procs").write_text(pid)


def remove_all() -> None:
    wait_until(_try_to_remove_all, f"the cgroups {_PREFIX}* to empty", seconds=30)


def _try_to_remove_all() -> bool:
    roots = [root for hierarchy in hierarchies() for root in hierarchy.glob(f"{_PREFIX}*")]
    try:
        for root in roots:
            for cgroup in sorted(root.glob("**/"), reverse=True):
                cgroup.rmdir()
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        return False
    return True
