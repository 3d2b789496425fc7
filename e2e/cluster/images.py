"""Build images, tagged by a hash of their inputs, and load them into the cluster."""

import hashlib
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from e2e.cluster.cache import fingerprint
from e2e.cluster.choice import choose_backend
from e2e.cluster.record import require_cluster


def build_image(
    name: str, files: Mapping[str, Path], arguments: Mapping[str, str] | None = None
) -> str:
    """Return `localhost/<name>:<hash>`, building it if its inputs are new.

    `files` maps paths in the build context, "Dockerfile" among them, to files or folders;
    `{".": folder}` takes a folder as it is. A build needs no cluster but does need the host's
    network, which a command run by `e2e/in` may not have.
    """
    backend = choose_backend()
    arguments = {**backend.build_arguments(), **(arguments or {})}
    # Working on a copy keeps the tag true if a file is edited during the build.
    with tempfile.TemporaryDirectory(prefix="llmscaler-context-") as folder:
        context = Path(folder)
        for path, source in files.items():
            _copy(source, context / path)
        image = f"localhost/{name}:{fingerprint(_describe(context), sorted(arguments.items()))}"
        backend.build(image, context, arguments)
    return image


def load_image(image: str) -> None:
    """Give a built image to every node of the running cluster."""
    require_cluster().backend.load(image)


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(source, target, ignore=ignore, dirs_exist_ok=True)
    else:
        shutil.copy(source, target)


def _describe(context: Path) -> list[tuple[str, int, str]]:
    entries = []
    for path in sorted(filter(Path.is_file, context.rglob("*"))):
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        entries.append((str(path.relative_to(context)), path.stat().st_mode, digest))
    return entries
