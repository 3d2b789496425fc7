"""What goes into the cluster: the project's two images, simulated GPUs and the chart."""

import json
import logging
from functools import partial

from e2e.cluster.backend import Backend
from e2e.cluster.cache import PROJECT, STATE
from e2e.cluster.clients import helm, kubectl
from e2e.cluster.errors import ClusterError
from e2e.cluster.images import build_image
from e2e.cluster.processes import flags, tail
from e2e.cluster.steps import concurrently, wait_until

log = logging.getLogger(__name__)

RELEASE = "llmscaler"
READY_SECONDS = 120
_PRODUCT_FILES = ("Dockerfile", "pyproject.toml", "constraints.txt", "operator/llmscaler")
_SIM = PROJECT / "e2e/sim"


def build_images() -> dict[str, str]:
    """Return the images by the names of the variables that commands find them in."""
    images = {}

    def build_product() -> None:
        files = {path: PROJECT / path for path in _PRODUCT_FILES}
        images["LLMSCALER_IMAGE"] = build_image("llmscaler", files)

    def build_simulator() -> None:
        images["SIM_IMAGE"] = build_image("llmscaler-sim", {".": _SIM})

    def build_haproxy() -> None:
        # Scenarios load it when they need it, but have no network to build it with.
        images["HAPROXY_IMAGE"] = build_image("haproxy", {".": PROJECT / "e2e/haproxy"})

    concurrently(build_product, build_simulator, build_haproxy)
    return images


def install(backend: Backend, images: dict[str, str]) -> None:
    product, simulator = images["LLMSCALER_IMAGE"], images["SIM_IMAGE"]
    # One after the other, so that the layers they share are loaded once.
    backend.load(simulator)
    concurrently(partial(_install_gpus, backend, simulator), partial(backend.load, product))
    _install_chart(backend, product, simulator)


def _install_gpus(backend: Backend, image: str) -> None:
    manifest = STATE / "device-plugin.yaml"
    manifest.write_text((_SIM / "device-plugin.yaml").read_text().replace("SIM_IMAGE", image))
    try:
        kubectl(backend, "apply", "-f", manifest)
        plugin = ("daemonset/sim-gpu-plugin", "--namespace=kube-system")
        kubectl(backend, "rollout", "status", *plugin, f"--timeout={READY_SECONDS}s")
        wait_until(partial(_every_node_has_gpus, backend), "GPUs on every node", READY_SECONDS)
    except ClusterError as error:
        raise ClusterError(f"{error}\n{_diagnose(backend, 'kube-system')}") from None


def _every_node_has_gpus(backend: Backend) -> bool:
    nodes = json.loads(kubectl(backend, "get", "nodes", "--output=json"))["items"]
    return all(int(node["status"]["allocatable"].get("nvidia.com/gpu", 0)) for node in nodes)


def _install_chart(backend: Backend, product: str, simulator: str) -> None:
    log.info("Installing the chart")
    repository, tag = product.split(":")
    options = {
        "namespace": RELEASE,
        "create-namespace": True,
        "values": PROJECT / "e2e/values.yaml",
        # As strings, since a hash may look like a number.
        "set-string": (
            f"image.repository={repository},image.tag={tag},engines.vllm.image={simulator}"
        ),
        "force-conflicts": True,  # undo what an experiment changed with kubectl
        "take-ownership": True,  # of a CRD that was applied by hand
        "timeout": f"{READY_SECONDS}s",
    }
    _forget_interrupted_release(backend)
    chart = PROJECT / "charts/llmscaler"
    try:
        helm(backend, "upgrade", "--install", RELEASE, chart, *flags(options), "--wait")
    except ClusterError as error:
        raise ClusterError(f"{error}\n{_diagnose(backend, RELEASE)}") from None


def _forget_interrupted_release(backend: Backend) -> None:
    """Helm refuses to go on while a revision is pending, as one is after Ctrl-C."""
    pending = f"owner=helm,name={RELEASE},status in (pending-install,pending-upgrade)"
    kubectl(backend, "delete", "secrets", "--namespace", RELEASE, "--selector", pending)


def _diagnose(backend: Backend, namespace: str) -> str:
    """The namespace's pods, its warnings, and the end of each pod's log."""
    ask = partial(kubectl, backend, "--namespace", namespace)
    parts = [ask("get", "pods"), ask("events", "--types=Warning")]
    for pod in ask("get", "pods", "--output=name").split():
        try:
            parts.append(ask("logs", pod, "--all-containers", "--prefix", "--tail=20"))
        except ClusterError:
            parts.append(f"{pod} has no log")
    return "\n".join(map(tail, filter(None, parts)))
