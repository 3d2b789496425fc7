"""NVIDIA's AIPerf as the judge: the errors that it counts while the size goes up and down."""

import asyncio
import json
import logging
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from e2e.bench.contenders import OURS, Ours, arena
from e2e.bench.results import Figures
from e2e.cluster.cache import CACHE, lock
from e2e.cluster.processes import run
from e2e.harness.kubectl import Json, tool
from e2e.real.build import MODEL, MODEL_REVISION

log = logging.getLogger(__name__)

VERSION = "0.13.0"
VENV = CACHE / f"aiperf-{VERSION}"
SIZES = (3, 1)
SECONDS, CLIENTS, TOKENS = 30, 12, 40

_TOKENIZER = VENV / "tokenizer"


def install() -> None:
    """On the host: the cluster reaches no network."""
    with lock("aiperf"):
        if (done := VENV / "installed").exists():
            return
        log.info("Fetching AIPerf and a tokenizer")
        run(sys.executable, "-m", "venv", VENV)
        run(VENV / "bin/pip", "install", f"aiperf=={VERSION}")
        run(
            *(VENV / "bin/hf", "download", MODEL, f"--revision={MODEL_REVISION}"),
            *("--include=*.json", f"--local-dir={_TOKENIZER}"),
        )
        done.touch()


async def measure() -> Figures:
    async with arena() as space, asyncio.TaskGroup() as group:
        ours = Ours(space, "ours")
        profiling = group.create_task(_profile(await ours.start(1)))

        async def has_load() -> bool:
            return any((await space.requests_by_pod(ours.name)).values())

        while not (profiling.done() or await has_load()):
            await asyncio.sleep(0.2)
        for size in SIZES:
            await ours.resize(size)
        if not await has_load():
            raise RuntimeError(f"the cycle took longer than AIPerf's {SECONDS} s")
        summary = await profiling
    return {
        OURS: {
            "replies": summary["request_count"]["avg"],
            "errors": sum(each["count"] for each in summary["error_summary"]),
            f"tokens in the shortest reply, of {TOKENS}": summary["output_sequence_length"]["min"],
        }
    }


async def _profile(url: str) -> Json:
    with TemporaryDirectory() as folder:
        await tool(*command(url, folder))
        export = Path(folder, "profile_export_aiperf.json")
        summary: Json = json.loads(await asyncio.to_thread(export.read_text))
        return summary


def command(url: str, folder: str) -> list[str]:
    return [
        *(str(VENV / "bin/aiperf"), "profile", f"--tokenizer={_TOKENIZER}"),
        *(f"--url={url}", "--model=sim", "--endpoint-type=chat", "--streaming"),
        *(f"--concurrency={CLIENTS}", f"--benchmark-duration={SECONDS}"),
        *("--isl=20", f"--osl={TOKENS}", "--use-server-token-count"),
        *("--workers-max=1", "--record-processors=1", "--ui=none", f"--artifact-dir={folder}"),
        # It would also look for exporters on this machine.
        *("--no-gpu-telemetry", "--no-server-metrics"),
    ]
