"""`python -m e2e.bench.balancer.pod IP CONFIG`: a sidecar or a balancer on one address alone."""

import asyncio
import gc
import sys

import uvloop

from llmscaler.api.names import ENGINE_PORT
from llmscaler.api.sidecar import SidecarConfig
from llmscaler.sidecar.main import run
from llmscaler.sidecar.pod import PodEnv

if __name__ == "__main__":
    ip, config = sys.argv[1], SidecarConfig.model_validate_json(sys.argv[2])
    pod = PodEnv(ip, pod_uid=ip, listen_on=ip, engine_url=f"http://{ip}:{ENGINE_PORT}")
    gc.freeze()
    uvloop.run(run(config, pod, asyncio.Event()))
