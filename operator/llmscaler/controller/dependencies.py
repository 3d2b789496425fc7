"""Everything that applying a plan can reach."""

from dataclasses import dataclass

from llmscaler.api.signing import Signer
from llmscaler.controller.cluster.cache import Cache
from llmscaler.controller.gpu.readers import Evidence
from llmscaler.controller.gpu.taints import Quarantine
from llmscaler.controller.sources.routers import Routers
from llmscaler.controller.sources.sidecars import Sidecars
from llmscaler.kube.client import Kube
from llmscaler.manifests.params import PodSettings


@dataclass(frozen=True)
class Dependencies:
    kube: Kube
    cache: Cache
    sidecars: Sidecars
    routers: Routers
    evidence: Evidence
    quarantine: Quarantine
    signer: Signer
    settings: PodSettings
