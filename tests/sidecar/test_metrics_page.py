"""/metrics on the proxy's port, as an InferencePool's endpoint picker reads it."""

import asyncio

from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from tests.sidecar.rig import eventually

# Rank 2 has been removed, and its series stand still.
PAGE = "".join(
    f"# TYPE {name} {kind}\n"
    + "".join(f'{name}{{engine="{rank}",model_name="m}}"}} {n}\n' for rank, n in enumerate(values))
    for name, kind, values in (
        ("vllm:num_requests_waiting", "gauge", (1, 2, 50)),
        ("vllm:num_requests_running", "gauge", (3, 4, 50)),
        ("vllm:kv_cache_usage_perc", "gauge", (0.25, 0.75, 1)),
        ("vllm:prompt_tokens_total", "counter", (7, 8, 9)),
    )
)
ELASTIC = {"role": "ElasticLeader", "gpus_per_elastic_rank": 1, "elastic": {}}


async def page(_):
    return web.Response(text=PAGE)


async def scrape(sidecar):
    async with sidecar.session.get(f"{sidecar.url}/metrics", raise_for_status=True) as reply:
        families = text_string_to_metric_families(await reply.text())
    return {each.name.partition(":")[2]: [s.value for s in each.samples] for each in families}


async def test_each_gauge_has_one_series_with_our_queue_added_also_in_a_resize(start_sidecar):
    sidecar = await start_sidecar(**ELASTIC)
    sidecar.engine.routes["/metrics"] = page
    await sidecar.reaches(lambda state: state.placement)
    expected = {
        "num_requests_waiting": [3],
        "num_requests_running": [7],
        "kv_cache_usage_perc": [0.5],
        "prompt_tokens": [7, 8, 9],
    }
    assert await scrape(sidecar) == expected
    sidecar.engine.prepared.set()
    await sidecar.intend(ranks=3)
    await eventually(lambda: sidecar.engine.gate_shut)
    held = await sidecar.first_held_echo()
    await asyncio.sleep(1.1)
    assert await scrape(sidecar) == expected | {"num_requests_waiting": [4]}
    sidecar.engine.committed.set()
    assert (await held)[0] == 200


async def test_many_scrapes_cost_the_engine_few_and_are_no_demand(start_sidecar):
    sidecar = await start_sidecar()
    sidecar.engine.routes["/metrics"] = page
    before, paths = (await sidecar.state()).load.last_active, sidecar.engine.paths
    paths.clear()
    began = asyncio.get_running_loop().time()
    for _ in range(40):
        await asyncio.gather(scrape(sidecar), scrape(sidecar), asyncio.sleep(0.05))
    # One a second for the page, and one for the sidecar's own reading.
    assert paths.count("/metrics") <= 2 * (asyncio.get_running_loop().time() - began + 1) < 40
    load = (await sidecar.state()).load
    assert (load.requests, load.last_active) == (0, before)


async def test_an_activator_shows_what_it_holds(start_sidecar):
    activator = await start_sidecar(served_model="m")
    held = asyncio.create_task(activator.echo())
    await activator.reaches(lambda state: state.load.queued)
    assert await scrape(activator) == {
        "num_requests_waiting": [1],
        "num_requests_running": [0],
        "kv_cache_usage_perc": [0],
    }
    held.cancel()
