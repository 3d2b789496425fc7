"""Everything that applying a plan can reach."""

from dataclasses import dataclass

from llmscaler.api.signing import Signer
from llmscaler.controller.cache import Cache
from llmscaler.controller.evidence import Evidence
from llmscaler.controller.quarantine import Quarantine
from llmscaler.controller.routers import Routers
from llmscaler.controller.sidecars import Sidecars
from llmscaler.kube.client import Kube
from llmscaler.manifests.settings import PodSettings


@dataclass(frozen=True)
class Means:
    kube: Kube
    cache: Cache
    sidecars: Sidecars
    routers: Routers
    evidence: Evidence
    quarantine: Quarantine
    signer: Signer
    settings: PodSettings
