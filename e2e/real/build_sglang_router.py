"""The image with the real SGLang router."""

from pathlib import Path

from e2e.cluster.images import build_image


def build_sglang_router() -> str:
    context = Path(__file__).parent / "sglang_router_image"
    return build_image("llmscaler-real-sglang-router", {".": context})
