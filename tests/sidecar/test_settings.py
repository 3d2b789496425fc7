"""Times and probes that change while the pod runs, and a drain's real deadline."""

import asyncio
import time
from datetime import UTC, datetime, timedelta

from llmscaler.api.sidecar import SidecarState
from llmscaler.sidecar.health import probe
from tests.builders import spec
from tests.sidecar.rig import eventually


async def test_a_raised_timeout_saves_an_open_reply_also_after_a_restart(start_sidecar):
    sidecar = await start_sidecar(drain={"timeoutSeconds": 1})
    await sidecar.intend(settings=spec(drain={"timeoutSeconds": 60}).settings)
    await sidecar.restart()
    await sidecar.reaches(lambda state: state.serving)
    stream = await sidecar.open_stream()
    hook = asyncio.create_task(sidecar.pre_stop())
    await asyncio.sleep(1.5)
    sidecar.engine.finish.set()
    assert (await stream.read(), await hook) == (b"last\n", 200)


async def test_a_new_probe_reaches_an_engine_that_fails_the_old_one(start_sidecar):
    sidecar = await start_sidecar(works=False)
    await eventually(lambda: "/v1/completions" in sidecar.engine.paths)
    await sidecar.intend(settings=spec(health={"probe": "http"}).settings)
    assert await sidecar.reaches(lambda state: state.serving)


async def test_a_drain_is_cut_at_the_pods_deadline_whatever_its_timeout(sidecar):
    await sidecar.open_stream()
    await sidecar.intend(deadline=datetime.now(UTC) + timedelta(seconds=1))
    async with asyncio.timeout(20), await sidecar.watch():
        await sidecar.pre_stop()
    assert (await sidecar.state()).cut == 1


async def test_a_silent_pod_serves_on_for_the_deregistration_with_no_operator(start_sidecar):
    sidecar = await start_sidecar(drain={"deregistrationSeconds": 3, "timeoutSeconds": 1})
    began = time.monotonic()
    hook = asyncio.create_task(sidecar.pre_stop())
    await asyncio.sleep(1.5)
    assert (await sidecar.echo())[0] == 200
    await hook
    assert time.monotonic() - began >= 3


async def test_a_sigterm_that_comes_with_the_engines_does_not_mean_that_it_has_gone(sidecar):
    stream = await sidecar.open_stream()
    hook = asyncio.create_task(sidecar.pre_stop())
    await sidecar.reaches(lambda state: state.terminating)
    sidecar.sigterm.set()
    await asyncio.sleep(0.3)
    assert not (await sidecar.state()).engine_stopped
    sidecar.engine.finish.set()
    assert (await stream.read(), await hook) == (b"last\n", 200)
    await sidecar.site.stop()
    assert await eventually(sidecar.task.done)


async def test_a_new_probe_that_fails_is_reported_and_not_used(start_sidecar, monkeypatch):
    monkeypatch.setattr(probe, "PROBE_RETRY_SECONDS", 0.01)
    sidecar = await start_sidecar(health={"probe": "http"})
    sidecar.engine.works = False
    await sidecar.intend(settings=spec(health={"probe": "generate"}).settings)
    await sidecar.restart()
    async with asyncio.timeout(20), await sidecar.watch() as reports:
        async for line in reports.content:
            if (state := SidecarState.model_validate_json(line)).probe_problem:
                break
    assert (state.serving, state.probe, "500" in state.probe_problem) == (True, "http", True)
    sidecar.engine.works = True
    await sidecar.reaches(lambda state: state.probe == "generate")
