"""Bring the cluster up, keep it up to date, and take it down."""

import logging
import shutil

from e2e.cluster.backend import Backend
from e2e.cluster.cache import STATE, lock
from e2e.cluster.choice import choose_backend
from e2e.cluster.errors import ClusterError
from e2e.cluster.install import build_images, install
from e2e.cluster.interrupts import uninterrupted
from e2e.cluster.record import BACKENDS, Record, find_cluster
from e2e.cluster.steps import concurrently

log = logging.getLogger(__name__)


def up(nodes: int = 1) -> bool:
    """Have a cluster of at least `nodes` nodes run this checkout. Says whether it is a new one."""
    with lock("cluster"):
        cluster = find_cluster()
        if cluster is None:
            _create(choose_backend(), nodes)
        elif cluster.nodes < nodes:
            raise ClusterError(
                f"the running cluster has {cluster.nodes} of the {nodes} nodes asked for; "
                "remove it first with `make down`"
            )
        else:
            _deploy(cluster.backend, cluster.nodes, build_images())
    log.info("The cluster is up")
    return cluster is None


def down() -> None:
    with lock("cluster"):
        _remove()


def _create(backend: Backend, nodes: int) -> None:
    _remove()  # what a killed cluster or a reboot left
    log.info("Starting a %s cluster with %d node(s)", backend.name, nodes)
    images: dict[str, str] = {}
    try:
        STATE.mkdir(mode=0o700)
        concurrently(lambda: backend.start(nodes), lambda: images.update(build_images()))
        _deploy(backend, nodes, images)
    except BaseException:
        with uninterrupted():
            _remove()
        raise


def _deploy(backend: Backend, nodes: int, images: dict[str, str]) -> None:
    install(backend, images)
    Record(backend.name, nodes, environment=images).save()


def _remove() -> None:
    if not STATE.exists():
        return
    log.info("Removing the cluster")
    for backend in BACKENDS.values():
        backend.stop()
    shutil.rmtree(STATE)
