import asyncio

import pytest

from llmscaler.api.signing import Signer
from llmscaler.common.tasks import until
from llmscaler.controller.cluster import signing_key
from llmscaler.controller.cluster.signing_key import SigningKey


@pytest.fixture
def key(api, kube, monkeypatch):
    monkeypatch.setattr(signing_key, "RETRY_SECONDS", 0.05)
    monkeypatch.setattr(signing_key, "POLL_SECONDS", 0.05)
    return SigningKey(kube, api.namespace, "key")


async def test_replicas_that_start_together_agree(key):
    signers = await asyncio.gather(*(key.load_or_create(Signer()) for _ in range(4)))
    assert len({each.public_pem for each in signers}) == 1


async def test_a_running_replica_puts_a_deleted_key_back(api, key):
    signer = await key.load_or_create(Signer())
    before = api.get("secret", "key")["data"]
    api.run("delete", "secret", "key")
    watching = asyncio.create_task(key.wait_for_rotation(signer))
    await until(lambda: api.get("secret", "key"))
    assert (api.get("secret", "key")["data"], watching.done()) == (before, False)
    watching.cancel()


async def test_a_running_replica_adopts_a_key_that_another_has_stored_first(api, key):
    old = await key.load_or_create(Signer())
    api.run("delete", "secret", "key")
    new = await key.load_or_create(Signer())
    assert (await key.wait_for_rotation(old)).public_pem == new.public_pem != old.public_pem


async def test_a_secret_with_no_key_is_named_and_deleting_it_recovers(api, key, caplog):
    api.run("create", "secret", "generic", "key", "--from-literal=private.pem=hunter2")
    agreeing = asyncio.create_task(key.load_or_create(offer := Signer()))
    await until(lambda: "has no Ed25519 key" in caplog.text)
    api.run("delete", "secret", "key")
    assert await agreeing is offer
    assert "hunter2" not in caplog.text
