"""NVIDIA Dynamo: its frontend and one vLLM worker in each pod, which find each other by file."""

import re
from collections.abc import Mapping, Sequence

import httpx
from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from llmscaler.api import names
from llmscaler.api.base import Json
from llmscaler.api.spec import Revision
from llmscaler.engines.base import (
    MAX_COUNT,
    MODEL_PATHS,
    NO_PATHS,
    PROXY_KEY_ENV,
    EngineError,
    Gauges,
    PoolGauges,
    ResizeBusyError,
    ResizeCapabilities,
    ResizeRefusedError,
    any_of,
)
from llmscaler.engines.vllm import Vllm

WORKER_PORT = names.ENGINE_PORT + 1

_VLLM = Vllm()
# Events help a frontend choose among workers, and ours has one. Left to themselves, their
# publishers would listen on every address; told of a broker, they only try to connect to it.
_NO_BROKER = f"xsub=tcp://127.0.0.1:{WORKER_PORT + 1},xpub=tcp://127.0.0.1:{WORKER_PORT + 2}"
# The worker takes the flags of vLLM's engine, but not those of its HTTP server.
_SERVER_FLAGS = ("--host=", "--port=", "--api-server-count=")
# From 1.3, and in 1.1 and 1.2.
_SCALE_PATHS = ("/engine/control/scale_elastic_ep", "/engine/scale_elastic_ep")
_CAPACITY_PATH = "/engine/control/ep_capacity"
_NO_ROUTE = "this Dynamo worker has no scale route: use its vLLM worker, 1.1 or later"
# What is checked before the engine is touched. Before 1.6 a resize that broke half way is
# reported in the same form, with whatever text its exception had.
_REFUSAL = re.compile(
    r"new_data_parallel_size must be|elastic EP scaling is not (enabled|supported)"
    r"|minimum is \d|--elastic-ep-max-dp-size is \d"
)


class _Outcome(BaseModel):
    status: str
    message: str = ""


class _Node(BaseModel):
    available_gpus: FiniteFloat


class _Capacity(_Outcome):
    data_parallel_size: int
    tensor_parallel_size: int = Field(ge=1, le=MAX_COUNT)
    # Null without Ray, or while it does not answer.
    used_gpus: float | None = None
    nodes: list[_Node] | None = None


class Dynamo:
    default_image = "nvcr.io/nvidia/ai-dynamo/vllm-runtime:1.6.1"
    api_key_env = PROXY_KEY_ENV
    fs_group: int | None = 1000
    has_gauges = True
    pool_gauges: PoolGauges | None = None
    inference_paths = re.compile(
        r"/v1/(completions|chat/completions|embeddings|messages(/count_tokens)?"
        r"|responses(/input_tokens)?|rerank|classify|pooling"
        r"|audio/speech|images/(generations|edits)|videos(/stream)?)"
    )
    socket_paths = re.compile(r"/v1/realtime")
    continuable_paths = NO_PATHS
    unguarded_paths = any_of(inference_paths, socket_paths)
    passive_paths = re.compile(rf"{MODEL_PATHS}|/(health|live|metrics)", re.ASCII)
    newer_flags = _VLLM.newer_flags
    frontend_command: Sequence[str] = (
        *("python3", "-m", "dynamo.frontend"),
        *("--http-host=127.0.0.1", f"--http-port={names.ENGINE_PORT}"),
    )

    def command(self, revision: Revision, node_rank: int = 0) -> list[str]:
        worker = revision.engine.command or ["python3", "-m", "dynamo.vllm"]
        engine = revision.engine.model_copy(update={"command": [*worker, "--model"]})
        words = _VLLM.command(revision.model_copy(update={"engine": engine}))
        return [word for word in words if not word.startswith(_SERVER_FLAGS)]

    def env(self, revision: Revision) -> dict[str, str]:
        return _VLLM.env(revision) | {
            "DYN_DISCOVERY_BACKEND": "file",
            # Not on a volume: a restarted frontend must not find the worker that died.
            "DYN_FILE_KV": "/tmp/dynamo-discovery",
            "DYN_REQUEST_PLANE": "tcp",
            "DYN_EVENT_PLANE": "zmq",
            "DYN_TCP_RPC_HOST": "127.0.0.1",
            "DYN_TCP_RESPONSE_STREAM_HOST": "lo",
            "DYN_ZMQ_BROKER_URL": _NO_BROKER,
            "DYN_SYSTEM_HOST": "127.0.0.1",
            "DYN_SYSTEM_PORT": str(WORKER_PORT),
            # SIGTERM comes after the drain, so there is nothing to wait for.
            "DYN_GRACEFUL_SHUTDOWN_GRACE_PERIOD_SECS": "0",
        }

    def worker_url(self, frontend: httpx.URL, path: str) -> httpx.URL:
        return frontend.copy_with(port=WORKER_PORT, path=path)

    def lacks_worker(self, health: bytes) -> bool:
        return b'"instances":[]' in health

    def served_models(self, revision: Revision) -> list[str]:
        return [name for names in _VLLM.served_models(revision) for name in names.split(",")]

    def model_args(self, args: Sequence[str]) -> list[str]:
        return _VLLM.model_args(args)

    def gauges(self, metrics: str, ranks: int | None) -> Gauges:
        return _VLLM.gauges(metrics, ranks)

    def turned_away_by_resize(self, body: bytes) -> bool:
        return False

    def resize_settings(self, args: Sequence[str], env: Mapping[str, str]) -> dict[str, str]:
        return {}

    async def resize_capabilities(
        self, client: httpx.AsyncClient, settings: Mapping[str, str]
    ) -> ResizeCapabilities:
        # With no size in it, the call only shows whether the route exists.
        if await self._post(client, _SCALE_PATHS, {}) is None:
            return ResizeCapabilities(refusal=_NO_ROUTE)
        # Nothing in Dynamo holds requests back from a commit, so none may be open during one.
        return ResizeCapabilities()

    async def continues_replies(self, client: httpx.AsyncClient) -> bool:
        return False

    async def resize(self, client: httpx.AsyncClient, ranks: int) -> None:
        if before := await self._capacity(client):
            _check_room(before, ranks)
        # From 1.6 the worker exits when a resize fails, which shows as a dropped connection.
        response = await self._post(client, _SCALE_PATHS, {"new_data_parallel_size": ranks}, None)
        if response is None:
            raise ResizeRefusedError(_NO_ROUTE)
        _check_outcome(response)
        if (after := await self._capacity(client)) and after.data_parallel_size != ranks:
            raise EngineError(f"Dynamo claims {ranks} ranks, but has {after.data_parallel_size}")

    async def _capacity(self, client: httpx.AsyncClient) -> _Capacity | None:
        """None before 1.5."""
        response = await self._post(client, [_CAPACITY_PATH], {})
        try:
            return _Capacity.model_validate_json(response.content) if response else None
        except ValidationError as error:
            raise EngineError(f"{_CAPACITY_PATH} gave a reply that we cannot read") from error

    async def _post(
        self,
        client: httpx.AsyncClient,
        paths: Sequence[str],
        body: Json,
        seconds: float | None = 30,
    ) -> httpx.Response | None:
        """The response from the first of these routes that the worker has."""
        for path in paths:
            url = self.worker_url(client.base_url, path)
            response = await client.post(url, json=body, timeout=seconds)
            if response.is_success:
                return response
            if response.status_code != httpx.codes.NOT_FOUND:
                raise EngineError(f"{path} answered {response.status_code}: {response.text[:300]}")
        return None


def _check_room(capacity: _Capacity, ranks: int) -> None:
    """A growth with too few GPUs hangs, and then ends the worker."""
    size, per_rank = capacity.data_parallel_size, capacity.tensor_parallel_size
    if ranks <= size:
        return
    if capacity.status != "ok":
        raise ResizeBusyError(f"Dynamo cannot tell its free GPUs: {capacity.message}")
    # All GPUs of a rank must be on one node.
    room = sum(int(node.available_gpus // per_rank) for node in capacity.nodes or [])
    if size + room >= ranks:
        return
    if (capacity.used_gpus or 0) > size * per_rank:
        raise ResizeBusyError("an earlier resize still holds GPUs")
    raise ResizeRefusedError(f"Dynamo sees GPUs for {size + room} ranks, not for {ranks}")


def _check_outcome(response: httpx.Response) -> None:
    try:
        outcome = _Outcome.model_validate_json(response.content)
    except ValidationError as error:
        raise EngineError(f"Dynamo answered a resize with {response.text[:300]!r}") from error
    if outcome.status == "ok":
        return
    if "already in progress" in outcome.message:
        raise ResizeBusyError("the engine is still scaling")
    failure = ResizeRefusedError if _REFUSAL.search(outcome.message) else EngineError
    raise failure(f"Dynamo did not resize: {outcome.message[:300]}")
