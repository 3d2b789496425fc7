"""Build images with no daemon and no registry, into one OCI layout in the cache."""

import logging
import os
import shutil
import ssl
import tempfile
from collections.abc import Mapping
from pathlib import Path

from e2e.cluster.cache import CACHE, fingerprint, lock
from e2e.cluster.native import layout
from e2e.cluster.native.packages import install_packages
from e2e.cluster.processes import Argument, flags, run

log = logging.getLogger(__name__)

_HERE = Path(__file__).parent
_STORE = CACHE / "buildah/root"
_STORE_STATE = CACHE / "buildah/run"
_BUILD_FLAGS = ("--layers", "--isolation=chroot", "--pull-never")
_BASE_SYSTEM = (
    "--variant=apt",
    "--include=python3,python3-pip,python3-venv,python-is-python3",
    "--dpkgopt=force-unsafe-io",
    "--dpkgopt=path-exclude=/usr/share/doc/*",
    "--dpkgopt=path-exclude=/usr/share/locale/*",
    "bookworm",
)


def build(image: str, context: Path, arguments: Mapping[str, str]) -> None:
    if layout.has(image):
        return
    install_packages()
    log.info("Building %s", image)
    options = [f"--build-arg={name}={value}" for name, value in arguments.items()]
    storage = flags({"root": _STORE, "runroot": _STORE_STATE})
    _run_contained("buildah", *storage, "bud", *_BUILD_FLAGS, "--tag", image, *options, context)
    # `buildah push` would compress every layer again each time; skopeo skips those it has copied.
    with layout.writing():
        _run_contained(
            *("skopeo", "copy", "--dest-oci-accept-uncompressed-layers"),
            f"containers-storage:[{_STORE}+{_STORE_STATE}]{image}",
            f"oci:{layout.FOLDER}:{image}",
        )


def base_image() -> str:
    """Debian with Python, pip and venv."""
    dockerfile = _HERE / "base.Dockerfile"
    bundle = _host_ca_bundle().read_bytes()
    image = f"localhost/llmscaler-base:{fingerprint(_BASE_SYSTEM, dockerfile.read_text(), bundle)}"
    with lock("base"), tempfile.TemporaryDirectory(dir=CACHE) as folder:
        if not layout.has(image):
            install_packages()
            log.info("Making a Debian base system")
            _run_contained("mmdebstrap", *_BASE_SYSTEM, Path(folder, "rootfs.tar"))
            Path(folder, "ca-bundle.crt").write_bytes(bundle)
            shutil.copy(dockerfile, Path(folder, "Dockerfile"))
            build(image, Path(folder), {})
    return image


def pause_image() -> str:
    dockerfile = _HERE / "pause.Dockerfile"
    image = f"localhost/pause:{fingerprint(dockerfile.read_text())}"
    install_packages()
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        shutil.copy("/usr/bin/catatonit", folder)
        shutil.copy(dockerfile, Path(folder, "Dockerfile"))
        build(image, Path(folder), {})
    return image


def _host_ca_bundle() -> Path:
    default = ssl.get_default_verify_paths().cafile or "/etc/ssl/certs/ca-certificates.crt"
    return Path(os.environ.get("PIP_CERT") or default)


def _run_contained(*command: Argument) -> None:
    """Run a command so that killing it leaves no process, mount or temporary file."""
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        namespaces = ("unshare", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child")
        run(*namespaces, *command, env={"TMPDIR": scratch})
