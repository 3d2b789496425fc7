"""What an operator needs when it is started by hand, and not by the chart."""

from http import HTTPStatus
from importlib.metadata import version
from pathlib import Path

from llmscaler.api import names
from llmscaler.cli.runner import CommandError
from llmscaler.common.models import merged
from llmscaler.config import Settings, SettingsError
from llmscaler.kube.client import Kube, KubeError
from llmscaler.kube.kubeconfig import Access
from llmscaler.manifests.params import PodSettings

# The chart's usual one, so that this operator and an installed one contend for the same Lease.
NAMESPACE = "llmscaler"


def settings(
    config: Path | None,
    image: str | None,
    engine_image: str | None,
    namespace: str | None = None,
    watch_namespace: str | None = None,
) -> Settings:
    try:
        base = Settings.load(config) if config else _defaults()
    except SettingsError as error:
        raise CommandError(str(error)) from error
    engine_images = base.pods.engine_images | ({"vllm": engine_image} if engine_image else {})
    pods = PodSettings(sidecar_image=image or base.pods.sidecar_image, engine_images=engine_images)
    flags = Settings(
        namespace=namespace or base.namespace,
        watch_namespace=watch_namespace or base.watch_namespace,
        pods=merged(base.pods, pods),
    )
    return merged(base, flags)


async def check_cluster(access: Access, settings: Settings) -> None:
    """The operator would wait for these without end, which suits a pod but not a person."""
    needs = {
        f"/apis/{names.API_VERSION}": "the CRD: run `llmscaler crd | kubectl apply -f -`",
        f"/api/v1/namespaces/{settings.namespace}": (
            f"namespace {settings.namespace}: create it, or name another with --namespace"
        ),
    }
    async with Kube.connect(access) as kube:
        for path, need in needs.items():
            try:
                await kube.read(path)
            except KubeError as error:
                if error.status == HTTPStatus.NOT_FOUND:
                    raise CommandError(f"the cluster lacks {need}") from error
                if error.status != HTTPStatus.FORBIDDEN:
                    raise


def _defaults() -> Settings:
    pods = PodSettings(sidecar_image=f"llmscaler:{version('llmscaler')}")
    return Settings(namespace=NAMESPACE, pods=pods)
