"""A real Prometheus on loopback."""

import asyncio
import json
import socket
import subprocess
from contextlib import asynccontextmanager

from e2e.cluster.tools import tools


def free_address():
    """Left in TIME_WAIT, where a server can bind it but no other test is given it for a minute."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host, port = probe.getsockname()
        with socket.create_connection((host, port)):
            probe.accept()[0].close()
    return f"{host}:{port}"


@asynccontextmanager
async def prometheus_server(folder, targets=()):
    job = {
        "job_name": "s",
        # Also the longest timeout allowed, and a scrape that times out ends all of its series.
        "scrape_interval": "4s",
        "honor_labels": True,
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
