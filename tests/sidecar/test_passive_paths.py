"""Health checks and scrapes: they are answered at once, and are no work."""

import aiohttp
import pytest

from llmscaler.sidecar.health import scraper
from tests.sidecar.rig import eventually


async def status(sidecar, path="/", method="GET"):
    url, timeout = sidecar.url + path, aiohttp.ClientTimeout(total=10)
    async with sidecar.session.request(method, url, timeout=timeout) as reply:
        return reply.status


async def test_the_root_tells_whether_the_engine_serves(start_sidecar):
    sidecar = await start_sidecar(works=False)
    assert await status(sidecar) == 503
    sidecar.engine.works = True
    await eventually(sidecar.ready)
    statuses = [await status(sidecar, method=method) for method in ("GET", "HEAD", "POST")]
    assert (statuses, "/" in sidecar.engine.paths) == ([200, 200, 404], False)


async def test_checks_of_the_root_pass_during_a_drain_and_do_not_prolong_it(sidecar):
    await sidecar.intend(draining=True)

    async def is_drained():
        assert await status(sidecar) == 200
        return (await sidecar.state()).drained

    await eventually(is_drained)


async def test_a_check_of_the_root_wakes_no_model(start_sidecar):
    activator = await start_sidecar(served_model="m")
    before = (await activator.state()).load
    assert (await status(activator), (await activator.state()).load) == (200, before)


async def test_passive_paths_do_not_wait_for_a_resize(sidecar):
    sidecar.engine.gate_shut = True
    paths = ("/", "/health", "/v1/models", "/metrics")
    assert [await status(sidecar, path) for path in paths] == [200, 200, 503, 200]


async def test_passive_paths_do_not_wait_for_an_engine_that_has_gone(start_sidecar):
    activator = await start_sidecar(served_model="m")
    gone, alive = await start_sidecar(), await start_sidecar()
    gone.sigterm.set()
    await gone.task
    await activator.intend(upstreams=[gone.ip])
    assert await status(activator, "/v1/models") == 200
    await activator.intend(upstreams=[gone.ip, alive.ip])

    async def has_heard_of_it():
        return await status(activator, "/health") == 200 and "/health" in alive.engine.paths

    await eventually(has_heard_of_it)
    assert [await status(activator, "/ping") for _ in range(4)] == [200] * 4
    assert alive.engine.paths.count("/ping") == 4


@pytest.mark.parametrize(("engine", "scrapes"), [("custom", 0), ("sglang", 1)])
async def test_an_idle_engine_without_gauges_is_not_scraped_again(
    start_sidecar, monkeypatch, engine, scrapes
):
    monkeypatch.setattr(scraper, "INTERVAL_SECONDS", 0.01)
    # This engine's page has only vLLM's names, and always shows some KV cache in use.
    sidecar, clock = await start_sidecar(engine=engine), await start_sidecar()
    await eventually(lambda: clock.engine.paths.count("/metrics") > 20)
    assert sidecar.engine.paths.count("/metrics") == scrapes
