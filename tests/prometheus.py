"""A real Prometheus on loopback."""

import asyncio
import json
import subprocess
from contextlib import asynccontextmanager

from e2e.cluster.api_server import LOOPBACK, free_port
from e2e.cluster.tools import tools


def free_address():
    return f"{LOOPBACK}:{free_port()}"


@asynccontextmanager
async def prometheus_server(folder, targets=(), honor_labels=True):
    job = {
        "job_name": "s",
        # Also the longest timeout allowed, and a scrape that times out ends all of its series.
        "scrape_interval": "4s",
        "honor_labels": honor_labels,
        "static_configs": targets,
    }
    (folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    address = free_address()
    command = [tools() / "prometheus", f"--web.listen-address={address}", "--log.level=error"]
    process = await asyncio.create_subprocess_exec(*command, cwd=folder, stdout=subprocess.DEVNULL)
    try:
        yield f"http://{address}"
    finally:
        process.kill()
        await process.wait()
