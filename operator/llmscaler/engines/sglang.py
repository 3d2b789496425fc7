"""SGLang, in a fixed shape."""

import re
from collections.abc import Iterator, Sequence

from llmscaler.api import names
from llmscaler.api.spec import Revision
from llmscaler.common.prometheus_text import samples
from llmscaler.engines.base import (
    LEADER_IP,
    MODEL_PATHS,
    NO_PATHS,
    PROXY_KEY_ENV,
    Gauges,
    PoolGauges,
    any_of,
    flag_value,
)

_INIT_PORT = 25000


class Sglang:
    default_image = "lmsysorg/sglang:v1.0.1"
    # Its own key is a flag, which would show in the list of processes.
    api_key_env = PROXY_KEY_ENV
    fs_group: int | None = None
    has_gauges = True
    pool_gauges: PoolGauges | None = PoolGauges(
        "sglang:num_queue_reqs", "sglang:num_running_reqs", "sglang:token_usage"
    )
    inference_paths = re.compile(
        r"/v1/(completions|chat/completions|embeddings|messages(/count_tokens)?"
        r"|responses(/[\w-]+(/cancel)?)?|audio/transcriptions|rerank|score)"
        r"|(/v1)?/(tokenize|detokenize|classify)|/(generate|encode)"
        r"|/v1/(decisions|systemone)|/v2/embed|/api/(chat|generate|show)"
        r"|/(open_session|close_session|parse_function_call|separate_reasoning)"
        # Those of its diffusion server.
        r"|/v1/images/(generations|edits|[\w-]+/content)|/v1/(videos|meshes)(/[\w-]+(/content)?)?"
        r"|/v1/actions/(generations|metadata|sessions/[\w-]+)",
        re.ASCII,
    )
    socket_paths = re.compile(r"/v1/(realtime|realtime_video/generate|actions/realtime)")
    # Its chat streams carry no token ids.
    continuable_paths = NO_PATHS
    unguarded_paths = any_of(inference_paths, socket_paths)
    # With what the SGLang router asks of a worker, but for /server_info, which lists every flag.
    passive_paths = re.compile(
        rf"{MODEL_PATHS}|/v1/loads|/api/tags"
        r"|/(health|health_generate|ready|metrics|(get_)?model_info|get_load)",
        re.ASCII,
    )

    def command(self, revision: Revision, node_rank: int = 0) -> list[str]:
        engine = revision.engine
        return [
            *(engine.command or ["sglang", "serve"]),
            f"--model-path={revision.model}",
            "--host=127.0.0.1",
            f"--port={names.ENGINE_PORT}",
            *_shape_flags(revision, node_rank),
            "--enable-metrics",
            *(engine.args or []),
        ]

    def env(self, revision: Revision) -> dict[str, str]:
        return {}

    def served_models(self, revision: Revision) -> list[str]:
        return [flag_value(revision.engine.args or [], "--served-model-name") or revision.model]

    def model_args(self, args: Sequence[str]) -> list[str]:
        return list(args)

    def gauges(self, metrics: str, ranks: int | None) -> Gauges:
        def read(name: str) -> list[float]:
            # Every shard of a scheduler can be made to report the same queue.
            by_scheduler = {
                each.labels.get("dp_rank"): each.value
                for each in samples(metrics, name)
                if not each.labels.get("priority")
            }
            return list(by_scheduler.values())

        waiting, kv_cache = read("sglang:num_queue_reqs"), read("sglang:token_usage")
        # Its other token counters move only when a request ends.
        counters = list(samples(metrics, "sglang:realtime_tokens_total"))
        tokens = [(each.labels.get("dp_rank", ""), each.value) for each in counters]
        running = read("sglang:num_running_reqs")
        generated = [each.value for each in counters if each.labels.get("mode") == "decode"]
        return Gauges.over_ranks(waiting, kv_cache, tokens, running, generated)

    def turned_away_by_resize(self, body: bytes) -> bool:
        return False


def _shape_flags(revision: Revision, node_rank: int) -> Iterator[str]:
    tensor, data = revision.engine.tensor_parallel, revision.ranks_per_replica
    if data > 1 and revision.nodes > 1:
        # Only attention can be data-parallel across nodes, within one tensor-parallel group.
        yield from (f"--tp-size={tensor * data}", f"--attn-dp-size={data}")
    else:
        yield from (f"--tp-size={tensor}", *[f"--dp-size={data}"] * (data > 1))
    if (stages := revision.engine.pipeline_parallel or 1) > 1:
        yield f"--pp-size={stages}"
    if revision.nodes > 1:
        yield f"--nnodes={revision.nodes}"
        yield f"--node-rank={node_rank}"
        yield f"--dist-init-addr={LEADER_IP}:{_INIT_PORT}"
