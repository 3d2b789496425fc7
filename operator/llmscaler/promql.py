"""Instant queries to the administrator's Prometheus."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import requests
from prometheus_api_client import PrometheusApiClientException, PrometheusConnect
from urllib3 import Retry
from urllib3.exceptions import HTTPError

from llmscaler.api.base import Model
from llmscaler.common.http_client import MAX_RESPONSE_BYTES

TIMEOUT_SECONDS = 5


class PrometheusSettings(Model):
    url: str
    # A folder that may hold `token`, or `username` and `password`, and `ca.crt`.
    credentials: Path | None = None


class QueryError(Exception):
    """A query gave no answer. The message holds neither the address nor a credential."""


@dataclass(frozen=True)
class Series:
    labels: dict[str, str]
    value: float


class Prometheus:
    def __init__(self, settings: PrometheusSettings) -> None:
        self._settings = settings
        # The client blocks. With threads of its own, a slow Prometheus starves nothing else.
        self._threads = ThreadPoolExecutor(8, thread_name_prefix="prometheus")

    async def query(self, promql: str) -> list[Series]:
        return await asyncio.get_running_loop().run_in_executor(self._threads, self._query, promql)

    def _query(self, promql: str) -> list[Series]:
        try:
            with self._connect() as connection:
                result = connection.custom_query(promql)
            if result and not isinstance(result[0], dict):
                return [Series({}, float(result[1]))]
            return [Series(row["metric"], float(row["value"][1])) for row in result]
        except PrometheusApiClientException as error:
            raise QueryError(f"Prometheus refused the query: {str(error)[:200]}") from None
        # Every error of `requests` is an OSError, as is a credential that cannot be read.
        except (OSError, HTTPError) as error:
            raise QueryError(f"Prometheus did not answer: {type(error).__name__}") from None
        except (ValueError, LookupError, TypeError):
            raise QueryError("the result is not an instant vector or a scalar") from None

    def _connect(self) -> PrometheusConnect:
        session = requests.Session()
        session.hooks["response"].append(_read_within_bounds)
        if authority := self._file("ca.crt"):
            session.verify = str(authority)
        # Read for each query, since a mounted token is rotated.
        token, username, password = map(self._secret, ("token", "username", "password"))
        return PrometheusConnect(
            self._settings.url.rstrip("/"),
            headers={"Authorization": f"Bearer {token}"} if token else None,
            auth=(username, password) if username else None,
            session=session,
            retry=Retry(total=0),
            timeout=TIMEOUT_SECONDS,
        )

    def _file(self, name: str) -> Path | None:
        folder = self._settings.credentials
        return folder / name if folder and (folder / name).is_file() else None

    def _secret(self, name: str) -> str:
        return path.read_text().strip() if (path := self._file(name)) else ""


def _read_within_bounds(reply: requests.Response, **_: object) -> None:
    """A user's query may match any number of samples."""
    content, deadline = bytearray(), time.monotonic() + TIMEOUT_SECONDS
    with reply.raw as stream:
        while piece := stream.read1(MAX_RESPONSE_BYTES, decode_content=True):
            content += piece
            if len(content) > MAX_RESPONSE_BYTES:
                raise QueryError("the result is too large: use sum() or rate()")
            if time.monotonic() > deadline:
                raise QueryError("Prometheus did not answer in time")
    # `requests` has no public way to be given a body that has been read.
    reply._content = bytes(content)
