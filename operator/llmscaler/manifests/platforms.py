"""What each of our pods needs on some platform. Elsewhere it has no effect."""

from typing import Any

from llmscaler.api import names
from llmscaler.api.base import Json
from llmscaler.engines import ENGINES
from llmscaler.manifests.merge import merge
from llmscaler.manifests.params import PodParams

_OUR_USER = 65532
_UNMESHED_PORTS = (
    "traffic.sidecar.istio.io/excludeInboundPorts",
    "config.linkerd.io/skip-inbound-ports",
)


def defaults(params: PodParams) -> Json:
    """What a podTemplate may change."""
    annotations = {
        # It leaves alone a node with a pod whose owner it does not know. The PDB still holds.
        "cluster-autoscaler.kubernetes.io/safe-to-evict": "true",
        # An ordinary proxy starts after our sidecar, whose probes would go through it.
        "sidecar.istio.io/nativeSidecar": "true",
        "config.alpha.linkerd.io/proxy-enable-native-sidecar": "true",
    }
    # Tells an InferencePool's endpoint picker which gauges to read.
    kind = params.revision.engine.type if ENGINES[params.revision.engine.type].pool_gauges else None
    labels = {"llm-d.ai/engine-type": kind, "inference.networking.k8s.io/engine-type": kind}
    return {"metadata": {"annotations": annotations, "labels": labels}}


def adapted(pod: Json) -> Json:
    """Once every template has been merged."""
    given = pod["metadata"]["annotations"]
    # The operator and the kubelet are outside the mesh. Commands there are signed.
    ports = {
        name: ",".join(dict.fromkeys([*_items(given.get(name)), str(names.CONTROL_PORT)]))
        for name in _UNMESHED_PORTS
    }
    pod = merge(pod, {"metadata": {"annotations": ports}})
    context = pod["spec"].get("securityContext")
    if not (isinstance(context, dict) and context.get("runAsUser") == 0):
        # The image's own user counts, or the one that OpenShift assigns.
        return pod
    kinds = (kind for kind in ("initContainers", "containers") if kind in pod["spec"])
    return merge(pod, {"spec": {kind: [*map(_unrooted, pod["spec"][kind])] for kind in kinds}})


def _unrooted(container: Json) -> Json:
    if container.get("name") not in names.OUR_CONTAINERS:
        return container
    return merge({"securityContext": {"runAsUser": _OUR_USER}}, container)


def _items(text: Any) -> list[str]:
    return [each.strip() for each in str(text or "").split(",") if each.strip()]
