"""Keys that change under a sidecar, whose engine keeps the one that it started with."""

from datetime import UTC, datetime, timedelta

import pytest

from llmscaler.api.sidecar import Keyring
from llmscaler.api.status import ApiKey
from llmscaler.sidecar import api_keys
from tests.sidecar.rig import eventually


@pytest.fixture
def secret(tmp_path, monkeypatch):
    monkeypatch.setattr(api_keys, "READ_SECONDS", 0.02)
    (path := tmp_path / "key").write_text("first\n")
    return path


async def seen_by_the_engine(sidecar, key):
    """This engine takes any, and sends it back."""
    _, _, headers = await sidecar.echo(headers={"Authorization": f"Bearer {key}"})
    return headers["Authorization"].removeprefix("Bearer").strip()


async def is_taken(sidecar, key):
    headers = {"Authorization": f"Bearer {key}"}
    async with sidecar.session.post(f"{sidecar.url}/tokenize", headers=headers) as reply:
        return reply.status != 401


async def test_both_keys_work_until_the_overlap_ends(start_sidecar, secret):
    sidecar = await start_sidecar(api_key="first", api_key_path=str(secret))
    secret.write_text("second")
    await eventually(lambda: is_taken(sidecar, "second"))
    seen = [await seen_by_the_engine(sidecar, key) for key in ("first", "second", "wrong")]
    assert seen == ["first", "first", "wrong"]
    await sidecar.intend(keyring=Keyring(overlap_seconds=0))
    assert [await seen_by_the_engine(sidecar, key) for key in ("first", "second")] == ["", "first"]
    assert not await is_taken(sidecar, "first")


async def test_a_key_that_it_never_had_works_by_its_digest(start_sidecar, secret):
    sidecar = await start_sidecar(api_key="first", api_key_path=str(secret))
    ages = {"recent": 3000, "expired": 4000}
    keys = [
        ApiKey(
            digest=api_keys.digest_of(key.encode(), "qwen"),
            retired_at=datetime.now(UTC) - timedelta(seconds=age),
        )
        for key, age in ages.items()
    ]
    await sidecar.intend(keyring=Keyring(keys=keys))
    assert [await is_taken(sidecar, key) for key in (*ages, "", "x")] == [True, False, False, False]
    state = await sidecar.state()
    assert (state.api_key, state.intent.keyring) == (None, None), "anyone can read /state"


@pytest.mark.parametrize("lose", [lambda path: path.unlink(), lambda path: path.write_text("\n")])
async def test_a_secret_that_is_lost_opens_nothing(start_sidecar, secret, lose):
    sidecar = await start_sidecar(api_key="first", api_key_path=str(secret))
    lose(secret)
    await sidecar.restart()
    assert [await is_taken(sidecar, key) for key in ("first", "", "x")] == [True, False, False]
