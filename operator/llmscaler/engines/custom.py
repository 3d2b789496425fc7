"""Any server with OpenAI's API, in the user's image and started in the user's way."""

import re
from collections.abc import Sequence

from llmscaler.api import names
from llmscaler.api.spec import Revision
from llmscaler.engines.base import NO_PATHS, PROXY_KEY_ENV, Gauges, PoolGauges


class Custom:
    # The API server demands engine.image.
    default_image = ""
    api_key_env = PROXY_KEY_ENV
    fs_group: int | None = None
    has_gauges = False
    pool_gauges: PoolGauges | None = None
    inference_paths = re.compile(
        r"/v1/(completions|chat/completions|embeddings|messages(/count_tokens)?"
        r"|responses(/[\w-]+(/cancel)?)?|audio/(speech|transcriptions|translations)"
        r"|images/(generations|edits)|moderations|rerank|score)|/(tokenize|detokenize|rerank)",
        re.ASCII,
    )
    unguarded_paths = inference_paths
    passive_paths = re.compile(r"/v1/models|/(health|metrics)")
    socket_paths = continuable_paths = NO_PATHS

    def command(self, revision: Revision, node_rank: int = 0) -> list[str]:
        return []

    def env(self, revision: Revision) -> dict[str, str]:
        return {
            "LLMSCALER_HOST": "127.0.0.1",
            "LLMSCALER_PORT": str(names.ENGINE_PORT),
            "LLMSCALER_MODEL": revision.model,
        }

    def served_models(self, revision: Revision) -> list[str]:
        return [revision.model]

    def model_args(self, args: Sequence[str]) -> list[str]:
        return list(args)

    def gauges(self, metrics: str, ranks: int | None) -> Gauges:
        return Gauges()

    def turned_away_by_resize(self, body: bytes) -> bool:
        return False
