"""The engines' flags that llmscaler sets, and that a user therefore must not."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise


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

    def is_among(self, args: Sequence[object], engine_type: str) -> bool:
        applies = engine_type in self.engine_types
        return applies and any(re.match(self.pattern, str(arg)) for arg in args)

    def size_in(self, args: Sequence[str], engine_type: str) -> int:
        """As a flag asks for it. The last one counts."""
        size = 1
        for arg, following in pairwise([*args, ""]):
            _, equals, value = arg.partition("=")
            value = value if equals else following
            if self.is_among([arg], engine_type) and re.fullmatch("[1-9][0-9]?", value):
                size = int(value)
        return size

    def rule(self, engine: str, unless: str = "") -> tuple[str, str]:
        """In CEL, where `engine` leads to spec.engine."""
        exempt = (unless, f"!({engine}.type in {self.engine_types})", f"!has({engine}.args)")
        check = f"{engine}.args.all(arg, !arg.matches('{self.pattern}'))"
        return (
            " || ".join(filter(None, (*exempt, check))),
            f"engine.args: llmscaler sets {self.advice}",
        )


_PARALLEL = (
    "the parallel sizes: remove that flag, and use engine.tensorParallel, engine.dataParallel"
)
_PARALLEL_SIZE = "p[arle]*(.s?i?z?e?)?"
ALWAYS = (
    OwnedFlags(
        ["vllm", "sglang", "dynamo"],
        "--((http.)?(hos?t?|por?t?)|uds?|grpc(.mo?d?e?)?|headle?s?s?|ssl.(key|cert)(fi?l?e?)?)",
        "the host and the port, where it needs plain HTTP: remove that flag, and use service.port, "
        "engine.nodes, or a gateway for TLS",
    ),
    OwnedFlags(
        ["vllm", "dynamo"],
        f"-tp|-dp|-dpl|-asc|--(tensor.{_PARALLEL_SIZE}|data.parallel.size(.l?o?c?a?l?)?"
        "|api.s[erv]*(.c[ount]*)?|elastic.ep.ma?x?(.dp?(.s[ize]*)?)?)",
        f"{_PARALLEL}, replicas or elastic",
    ),
    OwnedFlags(
        ["sglang"],
        f"--((tp|dp)(.si?z?e?)?|(tensor|data).{_PARALLEL_SIZE})",
        f"{_PARALLEL} or replicas",
    ),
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
# These serve without the field, and are refused only beside it.
PIPELINE = OwnedFlags(
    ["vllm", "sglang", "dynamo"],
    "-pp|--pp(.si?z?e?)?|--pipeline(.p[arle]*(.s?i?z?e?)?)?",
    "the pipeline stages: remove that flag, and use engine.pipelineParallel",
)
# It stays the user's, and only counts towards the GPUs.
PREFILL_CONTEXT = OwnedFlags(["vllm", "dynamo"], "-pcp|--prefill.context[-_a-z]*", "")
NODES = OwnedFlags(
    ["vllm", "sglang"],
    "-n|-r|-dpa|-dpb|--(nno[des]*|node.r[ank]*|master.a[dr]*|(dist|nccl).init[-_adr]*"
    "|data.parallel.(b[ackend]*|a[dres]*))",
    "how the pods of an engine find each other: remove that flag, and use engine.nodes",
)


def first_among(
    args: Sequence[object], engine_type: str, also: Sequence[OwnedFlags] = ()
) -> OwnedFlags | None:
    given = (each for each in (*ALWAYS, *also) if each.is_among(args, engine_type))
    return next(given, None)
