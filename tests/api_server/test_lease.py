import asyncio

import pytest

from llmscaler.kube import lease as lease_module
from llmscaler.kube.client import Kube
from llmscaler.kube.lease import Lease


@pytest.fixture(autouse=True)
def _short_terms(monkeypatch, kubeconfig):
    monkeypatch.setenv("KUBECONFIG", str(kubeconfig))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    for name, seconds in {
        "DURATION": 3,
        "RENEW_WITHIN": 2,
        "RENEW_EVERY": 0.1,
        "LOOK_EVERY": 0.1,
    }.items():
        monkeypatch.setattr(lease_module, f"{name}_SECONDS", seconds)


async def test_a_leader_whose_requests_hang_stops_before_a_standby_starts(api):
    story, leading = [], asyncio.Event()

    async def first(kube):
        with pytest.raises(TimeoutError):
            async with Lease(kube, api.namespace, "lease", "first").held():
                leading.set()
                kube.get = lambda *_: asyncio.sleep(3600)
                await asyncio.sleep(3600)
        story.append("first stopped")

    async def second(kube):
        await leading.wait()
        async with Lease(kube, api.namespace, "lease", "second").held():
            story.append("second leads")

    async with Kube.connect() as one, Kube.connect() as other:
        await asyncio.gather(first(one), second(other))
    assert story == ["first stopped", "second leads"]
