"""vLLM, in a fixed shape or with elastic expert parallelism."""

import re
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType

import httpx

from llmscaler.api import names
from llmscaler.api.base import Json
from llmscaler.api.spec import DAY, Elastic, Revision
from llmscaler.common.prometheus_text import samples
from llmscaler.engines.base import (
    LEADER_IP,
    POD_IP,
    RANK_HEADER,
    EngineError,
    Gauges,
    PoolGauges,
    RankRouting,
    ResizeBusyError,
    ResizeCapabilities,
    ResizeRefusedError,
    flag_value,
    flag_values,
)
from llmscaler.protocol.moving import events

_OWN_DRAIN_ENV = "VLLM_ELASTIC_EP_DRAIN_REQUESTS"
_V2_RUNNER_ENV = "VLLM_USE_V2_MODEL_RUNNER"
_BACKEND_FLAG = "--all2all-backend"
_MODEL_FLAG = re.compile(
    r"-q|--(served-model|model|config|(code-)?revision|tokenizer|hf-|quantization|lora-modules"
    r"|(override-)?generation-config|(reasoning|tool)-|enable-auto-tool|logits-processors)"
)


class Vllm:
    default_image = "vllm/vllm-openai:v0.33.0"
    api_key_env = "VLLM_API_KEY"
    fs_group: int | None = None
    has_gauges = True
    pool_gauges: PoolGauges | None = PoolGauges(
        "vllm:num_requests_waiting", "vllm:num_requests_running", "vllm:kv_cache_usage_perc"
    )
    # Left out on purpose: /invocations, which only repeats these, and the routes under /v1 that
    # change the engine.
    inference_paths = re.compile(
        r"/v1/(completions|chat/completions(/batch)?|embeddings|messages(/count_tokens)?"
        r"|responses(/[\w-]+(/cancel)?)?|audio/(transcriptions|translations)|rerank|score)"
        r"|/v1/(decisions|systemone|(chat/)?completions/(de)?render|(messages|responses)/render)"
        r"|/v2/(embed|rerank)|/cohere/v2/chat(/render)?|/inference/v1/generate"
        r"|/(tokenize|detokenize|tokenizer_info|rerank|score|generative_scoring|classify|pooling)",
        re.ASCII,
    )
    # Only /v1 is guarded by every release.
    unguarded_paths = re.compile(rf"(?!/v1/)({inference_paths.pattern})|/kv_event_sources")
    passive_paths = re.compile(
        r"/v1/models|/(health|health_generate|ping|version|metrics|kv_event_sources)"
    )
    socket_paths = re.compile(r"/v1/realtime")
    continuable_paths = re.compile(r"/v1/(chat/)?completions")
    newer_flags: Mapping[str, tuple[str, str]] = MappingProxyType(
        {
            "--enable-elastic-ep": ("vllm", "0.17"),
            "--eplb-config.use_async": ("vllm", "0.17"),
            "--elastic-ep-max-dp-size": ("vllm", "0.30"),
        }
    )

    def command(self, revision: Revision, node_rank: int = 0) -> list[str]:
        engine = revision.engine
        return [
            *_with_model(engine.command or ["vllm", "serve"], engine.args or [], revision.model),
            "--host=127.0.0.1",
            f"--port={names.ENGINE_PORT}",
            f"--tensor-parallel-size={engine.tensor_parallel}",
            *(_elastic_flags(revision.elastic) if revision.elastic else []),
            *_shape_flags(revision, node_rank),
            *["--enable-lora"] * (revision.lora is not None),
            *(engine.args or []),
        ]

    def env(self, revision: Revision) -> dict[str, str]:
        # Other pods call this address, which must also be the one that Ray knows the node by.
        values = {"VLLM_HOST_IP": POD_IP} if revision.elastic or revision.nodes > 1 else {}
        if any(re.match(r"--kv[-_]tr", arg) for arg in revision.engine.args or []):
            # Other pods are told to call this address, which defaults to localhost.
            values["VLLM_NIXL_SIDE_CHANNEL_HOST"] = POD_IP
        if revision.lora is not None:
            values["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        return values

    def served_models(self, revision: Revision) -> list[str]:
        return flag_values(revision.engine.args or [], "--served-model-name") or [revision.model]

    def model_args(self, args: Sequence[str]) -> list[str]:
        found, counts = [], True
        for arg in args:
            if arg.startswith("-"):
                counts = _MODEL_FLAG.match(arg.replace("_", "-")) is not None
            if counts:
                found.append(arg)
        return found

    def gauges(self, metrics: str, ranks: int | None) -> Gauges:
        def by_rank(name: str) -> list[tuple[str, float]]:
            # The series of a removed rank stay, frozen at their last values.
            live = {str(rank) for rank in range(ranks)} if ranks else None
            found = ((s.labels.get("engine", "0"), s.value) for s in samples(metrics, name))
            return [(rank, value) for rank, value in found if live is None or rank in live]

        def read(name: str) -> list[float]:
            return [value for _, value in by_rank(name)]

        waiting = read("vllm:num_requests_waiting")
        # The second name is that of releases before 0.13.
        kv_cache = read("vllm:kv_cache_usage_perc") or read("vllm:gpu_cache_usage_perc")
        generated, running = (
            by_rank("vllm:generation_tokens_total"),
            read("vllm:num_requests_running"),
        )
        counters = by_rank("vllm:prompt_tokens_total") + generated
        return Gauges.over_ranks(waiting, kv_cache, counters, running, [n for _, n in generated])

    async def adapters(self, client: httpx.AsyncClient) -> dict[str, str]:
        cards = (await client.get("/v1/models")).raise_for_status().json()["data"]
        return {card["id"]: card["root"] for card in cards if card.get("parent")}

    async def load_adapter(self, client: httpx.AsyncClient, name: str, source: str) -> None:
        body = {"lora_name": name, "lora_path": source, "load_inplace": True}
        response = await client.post("/v1/load_lora_adapter", json=body, timeout=None)
        if not response.is_success:
            raise EngineError(f"the engine answered {response.status_code}: {response.text[:300]}")

    async def unload_adapter(self, client: httpx.AsyncClient, name: str) -> None:
        response = await client.post("/v1/unload_lora_adapter", json={"lora_name": name})
        if response.status_code != httpx.codes.NOT_FOUND:
            response.raise_for_status()

    def resize_settings(self, args: Sequence[str], env: Mapping[str, str]) -> dict[str, str]:
        found = {name: env.get(name) for name in (_OWN_DRAIN_ENV, _V2_RUNNER_ENV)}
        found[_BACKEND_FLAG] = flag_value(args, _BACKEND_FLAG)
        return {name: value for name, value in found.items() if value is not None}

    async def resize_capabilities(
        self, client: httpx.AsyncClient, settings: Mapping[str, str]
    ) -> ResizeCapabilities:
        response = (await client.get("/version")).raise_for_status()
        found = re.search(r'"version":\s*"(\d{1,9})\.(\d{1,9})\.\d', response.text)
        # A build from untagged source calls itself 0.1.dev1234, and may be anything.
        return (
            _capabilities((int(found[1]), int(found[2])), settings)
            if found
            else ResizeCapabilities()
        )

    async def continues_replies(self, client: httpx.AsyncClient) -> bool:
        ask: Json = {
            "max_tokens": 4,
            "temperature": 0,
            "ignore_eos": True,
            "return_token_ids": True,
        }
        response = await client.post("/v1/completions", json=ask | {"prompt": "1 2 3 4 5"})
        ids = response.raise_for_status().json()["choices"][0]["prompt_token_ids"]
        ask |= {"stream": True, "kv_transfer_params": {"prompt_token_ids": ids}}
        messages = [{"role": "user", "content": "Count."}]
        response = await client.post("/v1/chat/completions", json=ask | {"messages": messages})
        # With no chat template, it has only completions to continue.
        if response.status_code == httpx.codes.BAD_REQUEST and "chat template" in response.text:
            return True
        read = events.Splitter().feed(response.raise_for_status().content)
        first, *rest = filter(None, map(events.parse, read))
        # A parser that expects a header, as gpt-oss's does, shows nothing.
        shows_text = any(events.texts_of(part) for data in rest for part in data["choices"])
        return shows_text and events.prompt_of(first) == ids

    async def resize(self, client: httpx.AsyncClient, ranks: int) -> None:
        # The engine's own drain must never time out, as that hangs it. The deadline is ours.
        body = {"new_data_parallel_size": ranks, "drain_timeout": DAY}
        response = await client.post("/scale_elastic_ep", json=body, timeout=None)
        if self.turned_away_by_resize(response.content):
            raise ResizeBusyError("the engine is still scaling")
        if response.is_success:
            return
        failure = (
            ResizeRefusedError if response.status_code == httpx.codes.BAD_REQUEST else EngineError
        )
        raise failure(f"/scale_elastic_ep answered {response.status_code}: {response.text[:300]}")

    def turned_away_by_resize(self, body: bytes) -> bool:
        return b"The model is currently scaling" in body


def _with_model(command: list[str], args: list[str], model: str) -> list[str]:
    """In the wrong place it is ignored or taken for a flag's value, and a default one is served."""
    line = " ".join(command)
    if re.search(r"--model(=|\s|$)", " ".join([line, *args])):
        return [*command, model]
    if re.search(r"vllm[./]entrypoints[./]\S*api_server", line):
        return [*command, f"--model={model}"]
    if re.match(r"(\S*/)?vllm serve -", line):
        return [*command[:2], model, *command[2:]]
    return [*command, model]


def _capabilities(release: tuple[int, int], settings: Mapping[str, str]) -> ResizeCapabilities:
    if release < (0, 10):
        return ResizeCapabilities(
            refusal=f"vLLM {release[0]}.{release[1]} cannot be resized: use 0.10 or later"
        )
    drains_by_itself = release < (0, 17) or settings.get(_OWN_DRAIN_ENV, "0") != "0"
    v2_runner = release >= (0, 35) or (release >= (0, 32) and settings.get(_V2_RUNNER_ENV) != "0")
    keep_their_kernels = ("nixl_ep", "mooncake_ep") if release >= (0, 35) else ("nixl_ep",)
    # It then waits for the ranks that stay to finish, with every new request turned away.
    finishes_first = v2_runner and settings.get(_BACKEND_FLAG) not in keep_their_kernels
    newer_routes = "|/v1/(responses|messages)" if release >= (0, 33) else ""
    return ResizeCapabilities(
        serves_while_preparing=release >= (0, 27),
        keeps_requests=not (drains_by_itself or finishes_first),
        rank_routing=RankRouting(RANK_HEADER, re.compile(f"/v1/(chat/)?completions{newer_routes}")),
    )


def _shape_flags(revision: Revision, node_rank: int) -> Iterator[str]:
    if (stages := revision.engine.pipeline_parallel or 1) > 1:
        yield f"--pipeline-parallel-size={stages}"
    if revision.ranks_per_replica > 1:
        yield f"--data-parallel-size={revision.ranks_per_replica}"
        if node_rank == 0:
            # It would start one for each rank, and refuse to load adapters.
            yield "--api-server-count=1"
    if revision.nodes > 1:
        yield "--distributed-executor-backend=mp"
        yield f"--nnodes={revision.nodes}"
        yield f"--node-rank={node_rank}"
        yield f"--master-addr={LEADER_IP}"
    if node_rank:
        yield "--headless"


def _elastic_flags(elastic: Elastic) -> list[str]:
    is_on_ray = elastic.backend != "mp"
    local = min(elastic.ranks_per_pod, elastic.min_ranks_per_engine) if is_on_ray else 1
    return [
        *["--data-parallel-backend=ray"] * is_on_ray,
        # With no redundant experts, an engine cannot shrink below the size it started at.
        f"--data-parallel-size={elastic.min_ranks_per_engine}",
        f"--data-parallel-size-local={local}",
        f"--data-parallel-address={POD_IP}",
        "--api-server-count=1",
        "--enable-expert-parallel",
        "--enable-eplb",
        "--enable-elastic-ep",
        f"--elastic-ep-max-dp-size={elastic.max_ranks_per_engine}",
    ]
