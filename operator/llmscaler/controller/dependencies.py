"""Everything that a reconcile can reach."""

from dataclasses import dataclass, field

from llmscaler.api.signing import Signer
from llmscaler.controller.cluster.cache import Cache
from llmscaler.controller.cluster.crd_check import CrdCheck
from llmscaler.controller.gpu.nodes import Nodes
from llmscaler.controller.gpu.readers import GpuReaders
from llmscaler.controller.gpu.taints import LeakTaints
from llmscaler.controller.rejections import Rejections
from llmscaler.controller.sources.demands import Demands
from llmscaler.controller.sources.pod_events import PodEvents
from llmscaler.controller.sources.promql_poller import PromQLPoller
from llmscaler.controller.sources.routers import Routers
from llmscaler.controller.sources.sidecars import Sidecars
from llmscaler.kube.client import Kube
from llmscaler.manifests.params import PodSettings


@dataclass(frozen=True)
class Dependencies:
    kube: Kube
    cache: Cache
    crd: CrdCheck
    sidecars: Sidecars
    promql: PromQLPoller
    routers: Routers
    gpu_readers: GpuReaders
    nodes: Nodes
    taints: LeakTaints
    signer: Signer
    settings: PodSettings
    pod_events: PodEvents
    rejections: Rejections = field(default_factory=Rejections)
    demands: Demands = field(default_factory=Demands)
