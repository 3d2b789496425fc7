"""The balancer beside a Service, HAProxy, the SGLang router and nginx, on loopback addresses."""

import json
import sys
from pathlib import Path

from e2e.bench.results import Figures
from e2e.bench.sidecar.programs import programs
from e2e.cluster.cache import CACHE, PROJECT, lock
from e2e.cluster.processes import run

_ROUTER = CACHE / "sglang-router"
_ROUTER_PINS = PROJECT / "e2e/real/sglang_router_image/requirements.txt"


def measure(*parts: str) -> Figures:
    """One repeat of the parts in `rounds`, or of all, in a network that has only loopback."""
    output = run(
        *("unshare", "--net", "--map-root-user"),
        *(sys.executable, "-m", "e2e.bench.balancer.rounds"),
        *(programs(), _sglang_router()),
        *parts,
        env={"PYTHONPATH": f"{PROJECT}:{PROJECT / 'operator'}"},
    )
    figures: Figures = json.loads(output)
    return figures


def _sglang_router() -> Path:
    with lock("sglang-router"):
        if not _ROUTER.exists():
            draft = _ROUTER.with_suffix(".draft")
            install = (sys.executable, "-m", "pip", "install", "--no-deps", "--upgrade")
            run(*install, f"--target={draft}", f"--requirement={_ROUTER_PINS}")
            draft.rename(_ROUTER)
    return _ROUTER
