"""Evidence from our own node agent."""

from dataclasses import dataclass

import httpx
from pydantic import ValidationError

from llmscaler.api import gpus, names
from llmscaler.api.gpus import GpuReport
from llmscaler.api.signing import Signer

TIMEOUT = httpx.Timeout(20, connect=3)


@dataclass(frozen=True)
class NodeAgent:
    client: httpx.AsyncClient
    signer: Signer
    pod_uid: str
    pod_ip: str | None
    min_interval_seconds: float = 0.25

    async def read(self) -> GpuReport:
        if not self.pod_ip:
            return GpuReport(error="the node agent is not running yet")
        url = f"http://{names.host_port(self.pod_ip, names.NODE_AGENT_PORT)}{gpus.REPORT_PATH}"
        try:
            response = await self.client.get(
                url, headers=self.signer.headers(self.pod_uid), timeout=TIMEOUT
            )
            return GpuReport.model_validate_json(response.raise_for_status().content)
        except httpx.HTTPStatusError as error:
            return GpuReport(error=f"the node agent answered {error.response.status_code}")
        except (httpx.HTTPError, ValidationError) as error:
            return GpuReport(error=f"the node agent did not answer: {type(error).__name__}")
