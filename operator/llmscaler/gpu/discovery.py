"""Which exporter tells of a node's GPUs. The operator and `doctor` must agree on it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from llmscaler.api.base import Json
from llmscaler.gpu.settings import EvidenceSettings, Exporter

# Takes a namespace, or None for all, and a label selector.
ListPods = Callable[[str | None, str], Awaitable[tuple[list[Json], object]]]


@dataclass(frozen=True)
class RunningPod:
    namespace: str
    name: str
    ip: str


# By exporter and node.
ExporterPods = dict[tuple[str, str], RunningPod]


@dataclass(frozen=True)
class ExporterChoice:
    name: str
    exporter: Exporter
    # None: its series are read from Prometheus.
    pod: RunningPod | None


async def find_exporters(
    settings: EvidenceSettings, watched_namespace: str | None, list_pods: ListPods
) -> ExporterPods:
    # Confined to one namespace, the operator may look elsewhere only where the settings point.
    return {
        (name, pod["spec"]["nodeName"]): RunningPod(
            pod["metadata"]["namespace"], pod["metadata"]["name"], pod["status"]["podIP"]
        )
        for name, exporter in settings.exporters.items()
        for selector in exporter.selectors
        for pod in (await list_pods(exporter.namespace or watched_namespace, selector))[0]
        if pod["status"].get("phase") == "Running" and pod["status"].get("podIP")
    }


def choose_exporter(
    settings: EvidenceSettings, pods: ExporterPods, node: str, resource: str, *, prometheus: bool
) -> ExporterChoice | None:
    for name, exporter in settings.exporters.items():
        pod = pods.get((name, node))
        readable = pod or (prometheus and settings.through_prometheus)
        if readable and resource.startswith(exporter.resource_prefix):
            return ExporterChoice(name, exporter, pod)
    return None
