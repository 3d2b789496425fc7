"""The paths that a user adds to an engine's own, and the admin routes that cannot be added."""

import re
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

# No escape and no leading dot, so that no spelling means one path here and another to the engine.
_SEGMENT = "[A-Za-z0-9_~-][A-Za-z0-9_~.:@-]*"
ExtraPath = Annotated[str, Field(max_length=128, pattern=f"^/{_SEGMENT}(/({_SEGMENT}|[*]))*/?$")]

# The first segments of the routes by which vLLM, SGLang or Dynamo is changed, stopped, or made to
# tell its flags. One list for all, since a custom engine may be any of them.
_ADMIN_ROUTES = (
    "(is_)?scal(e|ing)_elastic_ep|sleep|wake_up|is_(sleeping|paused)|pause|resume",
    "(pause|continue)_generation|abort_requests?|slow_down|freeze_gc|pd_role_switch",
    "checkpoint|fault_tolerance|collective_rpc|engine|busy_threshold|rl|rollout",
    "(un)?load_lora[a-z_]*|loras|adapters|set_lora|list_loras|(un)?merge_lora_weights",
    "(update|init|send|get)_weights?_[a-z_]*|update_weights|weights?_(checker|info)",
    "[a-z_]*_weights?_(update(_group)?|transfer_engine)|[a-z_]*transfer_engine_info",
    "(reset|flush)_[a-z_]*cache|clear_kv_blocks|hicache|unified-cache|get_hicache[a-z0-9_]*",
    "(release|resume)_[a-z_]*memory[a-z_]*|[a-z]*_external_corp(us|ora)|get_world_size",
    "(start|stop)_profile|[a-z]*_expert_distribution_record|set_trace_level|configure_logging",
    "(get_)?server_info|set_internal_state|dumper",
)
_ADMIN = f"(?i)^(/v1)?/({'|'.join(_ADMIN_ROUTES)})(/|$)"

RULE = (
    f"!has(self.extraPaths) || self.extraPaths.all(path, !path.matches('{_ADMIN}'))",
    "engine.extraPaths: an engine's admin routes are never passed: remove that path",
)


def is_among(path: str, extra_paths: Sequence[str]) -> bool:
    """An admin route never is, even where a `*` would stand for it."""
    segments = path.split("/")
    listed = any(_fits(segments, each.split("/")) for each in extra_paths)
    return listed and not re.match(_ADMIN, path)


def _fits(segments: list[str], wanted: list[str]) -> bool:
    return len(segments) == len(wanted) and all(
        re.fullmatch(_SEGMENT, segment) if want == "*" else segment == want
        for segment, want in zip(segments, wanted, strict=True)
    )
