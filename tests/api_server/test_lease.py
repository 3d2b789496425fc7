"""The Lease, in one process and with short terms. e2e/scenarios/test_takeover.py has real ones."""

import asyncio
import time

import pytest

from llmscaler.common.tasks import until
from llmscaler.kube import client as client_module
from llmscaler.kube import leader_election as lease_module
from llmscaler.kube.client import Kube, KubeError
from llmscaler.kube.kinds import CONFIG_MAPS, LEASES
from llmscaler.kube.kubeconfig import Access
from llmscaler.kube.leader_election import FencedClient, Lease
from tests.api_server.webhook import slow_webhook


@pytest.fixture(autouse=True)
def _short_terms(monkeypatch):
    terms = {"DURATION": 6, "RENEW_WITHIN": 4, "RENEW_EVERY": 0.1, "POLL": 0.1}
    for name, seconds in terms.items():
        monkeypatch.setattr(lease_module, f"{name}_SECONDS", seconds)


def note(api):
    return {"metadata": {"namespace": api.namespace, "name": "note"}}


async def holder(kube, api):
    return (await kube.get(LEASES, api.namespace, "lease"))["spec"].get("holderIdentity")


async def test_a_standby_waits_for_a_leader_that_hangs_also_if_the_lease_is_deleted(api, kube):
    story, leading = [], asyncio.Event()

    async def first(client):
        with pytest.raises(TimeoutError):
            async with Lease(client, api.namespace, "lease", "first").held(client):
                client.get = lambda *_: asyncio.sleep(3600)
                leading.set()
                try:
                    await asyncio.sleep(3600)
                finally:
                    story.append("first stopped")
                    del client.get

    async def get_and_delete_once(*what):
        del kube.get
        await kube.delete(LEASES, seen := await kube.get(*what))
        return seen

    async def second():
        await leading.wait()
        kube.get = get_and_delete_once
        async with Lease(kube, api.namespace, "lease", "second").held(kube):
            story.append("second leads")

    async with Kube.connect(Access(str(api.kubeconfig))) as client:
        await asyncio.gather(first(client), second())
    assert story == ["first stopped", "second leads"]


async def test_nothing_is_sent_after_the_term_although_no_timer_has_fired(api, kube):
    with pytest.raises(KubeError, match="no longer leads"):
        await FencedClient(kube, time.monotonic()).create(CONFIG_MAPS, note(api))
    assert api.get("configmap", "note") == {}


async def test_the_api_server_gives_up_a_write_when_the_term_ends(api, kube, monkeypatch):
    # We never hang up, and the webhook would be given 30 s.
    monkeypatch.setattr(client_module, "TIMEOUT_SECONDS", 3600)
    async with slow_webhook(kube, api) as webhook, asyncio.timeout(20):
        fenced = FencedClient(kube, time.monotonic() + 3)
        # Its timer races with its handler: it answers 504 or 500, or drops the connection.
        with pytest.raises(KubeError, match=r"(?i)timeout|timed out|deadline|got no answer"):
            await fenced.create(CONFIG_MAPS, note(api))
        assert fenced.seconds_left <= 0
        await until(lambda: not webhook.waiting)
    assert api.get("configmap", "note") == {}


@pytest.mark.parametrize(("answered", "left_to"), [(True, None), (False, "first")])
async def test_the_lease_is_given_up_only_once_every_write_is_answered(
    api, kube, monkeypatch, answered, left_to
):
    monkeypatch.setattr(lease_module, "RENEW_WITHIN_SECONDS", 30)
    monkeypatch.setattr(lease_module, "ATTEMPT_SECONDS", 30 if answered else 3)
    stopped = asyncio.Event()

    async def lead():
        async with Lease(kube, api.namespace, "lease", "first").held(kube) as fenced:
            try:
                await fenced.create(CONFIG_MAPS, note(api))
            finally:
                stopped.set()

    async with slow_webhook(kube, api) as webhook:
        leader = asyncio.create_task(lead())
        await until(lambda: webhook.waiting)
        leader.cancel()
        await stopped.wait()
        assert await holder(kube, api) == "first"
        if answered:
            webhook.admit.set()
        await asyncio.wait([leader])
    assert await holder(kube, api) == left_to
    assert bool(api.get("configmap", "note")) == answered
