"""`vllm serve`, from start to exit."""

import asyncio
import logging
import signal
import sys
from argparse import Namespace
from contextlib import suppress

from aiohttp import web

from e2e.sim import settings
from e2e.sim.engine import nodes, placement
from e2e.sim.engine.app import Api
from e2e.sim.engine.core import Engine
from e2e.sim.engine.flags import parse
from e2e.sim.engine.profile import Profile, installed

KEEP_ALIVE_SECONDS = 5
WATCHDOG_SECONDS = 0.3
EXIT_SECONDS = 1.0
FOR_EVER = 365 * 24 * 3600

log = logging.getLogger("vllm")


async def run(flags: Namespace, profile: Profile) -> None:
    across = nodes.NodesPlacement(flags)
    where = across if flags.nnodes > 1 else await placement.choose(flags)
    engine = Engine(flags, settings.from_environment(), where)
    across.on_loss = engine.freeze
    engine.watches_ray_actors = profile.watches_ray_actors
    api = Api(engine, profile)
    runner = web.AppRunner(
        api.application(),
        access_log=None,
        handler_cancellation=True,
        keepalive_timeout=KEEP_ALIVE_SECONDS,
        shutdown_timeout=FOR_EVER,
    )
    await runner.setup()
    serving = asyncio.create_task(serve(engine, api, runner))
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGINT, serving.cancel)
    if not engine.settings.hang_on_exit:
        loop.add_signal_handler(signal.SIGTERM, serving.cancel)
    try:
        await serving
    except asyncio.CancelledError:
        log.info("shutdown triggered")
        await drain(engine)
    finally:
        engine.kill_ranks()
    # The port closes now, but the process stays until every client has left.
    await asyncio.gather(runner.cleanup(), asyncio.sleep(EXIT_SECONDS))


async def run_headless(flags: Namespace) -> None:
    following = asyncio.create_task(nodes.follow(flags))
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, following.cancel)
    with suppress(asyncio.CancelledError):
        await following


async def serve(engine: Engine, api: Api, runner: web.AppRunner) -> None:
    await engine.start()
    await api.resizer.join()
    await web.TCPSite(runner, engine.flags.host, engine.flags.port).start()
    log.info("Application startup complete.")
    await engine.dead.wait()
    log.error("an engine core died")
    await asyncio.sleep(WATCHDOG_SECONDS)


async def drain(engine: Engine) -> None:
    """`--shutdown-timeout`, which has no effect with Ray or with several API servers."""
    flags = engine.flags
    if flags.shutdown_timeout and flags.data_parallel_backend == "mp":
        engine.accepting = False
        with suppress(TimeoutError):
            seconds = flags.shutdown_timeout if flags.api_server_count == 1 else 0
            await asyncio.wait_for(engine.until_idle(), seconds)


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(asctime)s %(message)s")
    profile = installed()
    if settings.from_environment().hang_on_exit:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        flags = parse(sys.argv[1:], profile)
        asyncio.run(run_headless(flags) if flags.headless else run(flags, profile))
    except (ValueError, RuntimeError, OSError) as error:
        sys.exit(f"{type(error).__name__}: {error}")
