"""The kinds of object that the operator reads or writes."""

from dataclasses import dataclass, replace
from urllib.parse import quote

from llmscaler.api import names

_OURS = f"{names.PART_OF_LABEL}={names.PART_OF}"


@dataclass(frozen=True)
class Kind:
    group: str
    version: str
    plural: str
    # Applied by the API server to lists and watches, so other objects cost us nothing.
    selector: str | None = None

    @property
    def root(self) -> str:
        return f"/apis/{self.group}/{self.version}" if self.group else f"/api/{self.version}"

    def path(self, namespace: str | None = None, name: str | None = None) -> str:
        scope = f"/namespaces/{namespace}" if namespace else ""
        return f"{self.root}{scope}/{self.plural}" + (f"/{quote(name, safe=':')}" if name else "")


LLM_DEPLOYMENTS = Kind(names.GROUP, names.VERSION, names.PLURAL)
PODS = Kind("", "v1", "pods", _OURS)
AGENT_PODS = Kind("", "v1", "pods", f"{_OURS},{names.COMPONENT_LABEL}=node-agent")
SERVICES = Kind("", "v1", "services", _OURS)
PDBS = Kind("policy", "v1", "poddisruptionbudgets", _OURS)
BALANCER_PDBS = replace(PDBS, selector=f"{_OURS},{names.BALANCER_LABEL}")
NETWORK_POLICIES = Kind("networking.k8s.io", "v1", "networkpolicies", _OURS)
REVISIONS = Kind("apps", "v1", "controllerrevisions", _OURS)
POD_GROUPS = Kind("scheduling.volcano.sh", "v1beta1", "podgroups")
CLAIMS = Kind("resource.k8s.io", "v1", "resourceclaims")
CLAIM_TEMPLATES = replace(CLAIMS, plural="resourceclaimtemplates")
DEVICE_CLASSES = replace(CLAIMS, plural="deviceclasses")
RESOURCE_SLICES = replace(CLAIMS, plural="resourceslices")
DEVICE_TAINT_RULES = [
    Kind(CLAIMS.group, version, "devicetaintrules") for version in ("v1", "v1beta2", "v1alpha3")
]
RUNTIME_CLASSES = Kind("node.k8s.io", "v1", "runtimeclasses")
CRDS = Kind("apiextensions.k8s.io", "v1", "customresourcedefinitions")
ANY_PODS = Kind("", "v1", "pods")
DEPLOYMENTS = Kind("apps", "v1", "deployments")
NODES = Kind("", "v1", "nodes")
HPAS = Kind("autoscaling", "v2", "horizontalpodautoscalers")
CONFIG_MAPS = Kind("", "v1", "configmaps")
API_SERVICES = Kind("apiregistration.k8s.io", "v1", "apiservices")
SECRETS = Kind("", "v1", "secrets")
EVENTS = Kind("", "v1", "events")
LEASES = Kind("coordination.k8s.io", "v1", "leases")

# An LLMDeployment owns at most one of each, named as it is but for this ending. Its own name has
# no dot, so no two of them clash.
CHILDREN = {SERVICES: "", PDBS: "", BALANCER_PDBS: ".balancer", NETWORK_POLICIES: ""}
