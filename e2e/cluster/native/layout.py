"""The built images, as an OCI layout with uncompressed layers, and their way into containerd."""

import json
import tarfile
import tempfile
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

from e2e.cluster.cache import CACHE, STATE, lock
from e2e.cluster.errors import ClusterError
from e2e.cluster.native.packages import CONTAINERD_TOOLS
from e2e.cluster.processes import run

FOLDER = CACHE / "images"
_NAME = "org.opencontainers.image.ref.name"


def writing() -> AbstractContextManager[None]:
    return lock("images")


def has(image: str) -> bool:
    return _find(image) is not None


def load(image: str, socket: Path) -> None:
    """Import an image, sending only the layers that this containerd lacks."""
    ctr = partial(run, CONTAINERD_TOOLS / "ctr", "--address", socket, "--namespace=k8s.io")
    if image in ctr("images", "list", "--quiet").split():
        return
    if (descriptor := _find(image)) is None:
        raise ClusterError(f"{image} has not been built")
    manifest = json.loads((FOLDER / _blob(descriptor["digest"])).read_text())
    needed = {part["digest"] for part in (descriptor, manifest["config"], *manifest["layers"])}
    present = set(ctr("content", "list", "--quiet").split())
    index = {
        "schemaVersion": 2,
        "manifests": [{**descriptor, "annotations": {"io.containerd.image.name": image}}],
    }
    with tempfile.TemporaryDirectory(dir=STATE) as name:
        folder = Path(name)
        (folder / "index.json").write_text(json.dumps(index))
        with tarfile.open(folder / "image.tar", "w") as archive:
            archive.add(folder / "index.json", "index.json")
            for path in ("oci-layout", *map(_blob, needed - present)):
                archive.add(FOLDER / path, path)
        ctr("images", "import", folder / "image.tar")


def _find(image: str) -> dict[str, Any] | None:
    index = FOLDER / "index.json"
    with writing():
        descriptors = json.loads(index.read_text())["manifests"] if index.exists() else []
    named = (each for each in descriptors if each.get("annotations", {}).get(_NAME) == image)
    return next(named, None)


def _blob(digest: str) -> str:
    return "blobs/" + digest.replace(":", "/")
