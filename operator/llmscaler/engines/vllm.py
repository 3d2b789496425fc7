"""vLLM, replicated or with elastic expert parallelism on Ray."""

import re
from itertools import pairwise
from statistics import fmean

import httpx

from llmscaler.api import names
from llmscaler.api.spec import Elastic, Revision
from llmscaler.engines.base import POD_IP, EngineError, Gauges, ResizeRefusedError
from llmscaler.exposition import samples


class Vllm:
    default_image = "vllm/vllm-openai:v0.33.0"
    api_key_env = "VLLM_API_KEY"
    # Left out on purpose: /invocations, which runs inference without the API key, and the LoRA
    # routes under /v1, which change the engine.
    inference_paths = re.compile(
        r"/v1/(completions|chat/completions(/batch)?|embeddings|messages(/count_tokens)?"
        r"|responses(/[\w-]+(/cancel)?)?|audio/(transcriptions|translations)|rerank|score)"
        r"|/v2/(embed|rerank)|/(tokenize|detokenize|rerank|score|classify|pooling)",
        re.ASCII,
    )
    unguarded_paths = re.compile(r"/(rerank|score|classify|pooling)")
    passive_paths = re.compile(r"/v1/models|/(health|ping|version|metrics)")

    def command(self, revision: Revision) -> list[str]:
        engine = revision.engine
        return [
            *(engine.command or ["vllm", "serve"]),
            revision.model,
            "--host=127.0.0.1",
            f"--port={names.ENGINE_PORT}",
            f"--tensor-parallel-size={engine.tensor_parallel}",
            *(_elastic_flags(revision.elastic, engine.args or []) if revision.elastic else []),
            *(engine.args or []),
        ]

    def env(self, revision: Revision) -> dict[str, str]:
        # Ranks find each other by the address that Ray knows their node by.
        return {"VLLM_HOST_IP": POD_IP} if revision.elastic else {}

    def served_model(self, revision: Revision) -> str:
        words = [word for arg in revision.engine.args or [] for word in arg.split("=", 1)]
        for flag, value in pairwise(words):
            if flag.replace("_", "-") == "--served-model-name":
                return value
        return revision.model

    def gauges(self, metrics: str, ranks: int | None) -> Gauges:
        def read(name: str) -> list[float]:
            # The series of a removed rank stay, frozen at their last values.
            live = {str(rank) for rank in range(ranks)} if ranks else None
            return [
                sample.value
                for sample in samples(metrics, name)
                if live is None or sample.labels.get("engine", "0") in live
            ]

        waiting = read("vllm:num_requests_waiting")
        # The second name is that of releases before 0.13.
        kv_cache = read("vllm:kv_cache_usage_perc") or read("vllm:gpu_cache_usage_perc")
        tokens = read("vllm:prompt_tokens_total") + read("vllm:generation_tokens_total")
        return Gauges(
            waiting=int(sum(waiting)) if waiting else None,
            kv_cache=fmean(kv_cache) if kv_cache else None,
            tokens=sum(tokens) if tokens else None,
        )

    async def resize(self, client: httpx.AsyncClient, ranks: int) -> None:
        reply = await client.post(
            "/scale_elastic_ep", json={"new_data_parallel_size": ranks}, timeout=None
        )
        if reply.is_success:
            return
        failure = (
            ResizeRefusedError if reply.status_code == httpx.codes.BAD_REQUEST else EngineError
        )
        raise failure(f"/scale_elastic_ep answered {reply.status_code}: {reply.text[:300]}")

    def turned_away_by_resize(self, body: bytes) -> bool:
        return b"The model is currently scaling" in body


def _elastic_flags(elastic: Elastic, args: list[str]) -> list[str]:
    # vLLM lets a dotted flag replace a whole configuration that was given as JSON.
    own_eplb_config = any(re.match(r"--eplb.config(=|$)", arg) for arg in args)
    return [
        "--data-parallel-backend=ray",
        # With no redundant experts, an engine cannot shrink below the size it started at.
        f"--data-parallel-size={elastic.min_ranks_per_engine}",
        f"--data-parallel-size-local={elastic.ranks_per_pod}",
        f"--data-parallel-address={POD_IP}",
        "--api-server-count=1",
        "--enable-expert-parallel",
        "--enable-eplb",
        # The asynchronous default needs NIXL, which not every image has.
        *([] if own_eplb_config else ["--eplb-config.use_async=false"]),
        "--enable-elastic-ep",
        f"--elastic-ep-max-dp-size={elastic.max_ranks_per_engine}",
    ]
