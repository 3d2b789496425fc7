import asyncio

from llmscaler.common.tasks import in_background, until
from llmscaler.controller import queue as queue_module
from llmscaler.controller.queue import WORKERS, WorkQueue


async def test_resources_that_crash_or_hang_stall_no_other_and_never_run_twice_at_once(monkeypatch):
    monkeypatch.setattr(queue_module, "SLOW_SECONDS", 0.01)
    queue, begun, unstuck = WorkQueue(), [], asyncio.Event()

    async def work(key):
        begun.append(key)
        if key[0] == "crashes":
            raise KeyError
        if key[0] == "hangs":
            await unstuck.wait()

    broken = [(kind, str(number)) for kind in ("hangs", "crashes") for number in range(2 * WORKERS)]
    async with asyncio.timeout(20), in_background(queue.run(work)):
        for key in [*broken, ("sound", "a")]:
            queue.add(key)
        await until(lambda: ("sound", "a") in begun)
        for key in (("hangs", "0"), ("hangs", "0"), ("sound", "b")):
            queue.add(key)
        await until(lambda: ("sound", "b") in begun)
        assert begun.count(("hangs", "0")) == 1
        unstuck.set()
        await until(lambda: begun.count(("hangs", "0")) == 2)
