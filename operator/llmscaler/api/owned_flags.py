"""The engines' flags that llmscaler sets, and that a user therefore must not."""

import re
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class OwnedFlags:
    engine_types: list[str]
    # A dot stands for a dash or an underscore. Engines also take a flag that is cut short.
    # The API server prices a rule by its pattern's length, and refuses one much over 180.
    flags: str
    advice: str

    @property
    def pattern(self) -> str:
        return f"^({self.flags})(=|$)"

    def rule(self, engine: str, unless: str = "") -> tuple[str, str]:
        """In CEL, where `engine` leads to spec.engine."""
        exempt = (unless, f"!({engine}.type in {self.engine_types})", f"!has({engine}.args)")
        check = f"{engine}.args.all(arg, !arg.matches('{self.pattern}'))"
        return (
            " || ".join(filter(None, (*exempt, check))),
            f"engine.args: llmscaler sets {self.advice}",
        )


_PARALLEL = "the parallel sizes: remove that flag, and use engine.tensorParallel or replicas"
_PARALLEL_SIZE = "p[arle]*(.s?i?z?e?)?"
ALWAYS = (
    OwnedFlags(
        ["vllm", "sglang", "dynamo"],
        "--((http.)?(hos?t?|por?t?)|uds?|grpc.mo?d?e?)",
        "the host and the port: remove that flag, and use service.port",
    ),
    OwnedFlags(
        ["vllm", "dynamo"],
        f"-tp|-dp|-dpl|-asc|--(tensor.{_PARALLEL_SIZE}|data.parallel.size(.l?o?c?a?l?)?"
        "|api.s[erv]*(.c[ount]*)?|elastic.ep.ma?x?(.dp?(.s[ize]*)?)?)",
        f"{_PARALLEL} or elastic",
    ),
    OwnedFlags(["sglang"], f"--((tp|dp)(.si?z?e?)?|(tensor|data).{_PARALLEL_SIZE})", _PARALLEL),
    OwnedFlags(["sglang", "dynamo"], "--model(.pa?t?h?)?", "the model: remove that flag"),
    OwnedFlags(
        ["dynamo"],
        "--(discovery.backend|(request|response|event).plane)",
        "how the frontend reaches its worker: remove that flag",
    ),
)
IF_ELASTIC = OwnedFlags(
    ["vllm", "dynamo"],
    "-dpb|-dpa|--data.parallel.(b[ackend]*|a[dres]*)",
    "the back end and the address of an elastic engine's ranks: remove that flag",
)


def first_among(args: Sequence[object], engine_type: str, *, elastic: bool) -> OwnedFlags | None:
    for owned in (*ALWAYS, IF_ELASTIC) if elastic else ALWAYS:
        if engine_type in owned.engine_types and any(re.match(owned.pattern, str(a)) for a in args):
            return owned
    return None
