"""What llmscaler needs to know about an inference server."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import dropwhile, islice, pairwise, takewhile
from statistics import fmean
from typing import NamedTuple, Protocol, Self, runtime_checkable

import httpx

from llmscaler.api import names
from llmscaler.api.spec import Revision

# The kubelet expands these in commands and variables.
POD_IP = "$(POD_IP)"
LEADER_IP = f"$({names.LEADER_IP_ENV})"
RANK_HEADER = "X-data-parallel-rank"
# Holds the API key where an engine reads none from a variable, and the proxy checks it instead.
PROXY_KEY_ENV = "LLMSCALER_API_KEY"
NO_PATHS = re.compile(r"(?!)")
# With the route of one model, whose name may hold slashes, but no step up.
MODEL_PATHS = r"/v1/models(/(/|%2[Ff])?[\w-]([\w.:@+-]|(/|%2[Ff])[\w-])*)?"
# How long the ranks of a growing engine wait for a new one's weights. No setting changes it.
JOIN_TIMEOUT_SECONDS = 300
# Beyond this a float no longer counts in ones.
MAX_COUNT = 2**53
# What picking a response apart may raise, if it is not what we expect.
UNREADABLE = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)


def any_of(*paths: re.Pattern[str]) -> re.Pattern[str]:
    return re.compile("|".join(each.pattern for each in paths), re.ASCII)


def flag_value(args: Sequence[str], flag: str) -> str | None:
    """In any spelling: with dashes or underscores, and with a space or `=`."""
    words = [word for arg in args for word in arg.split("=", 1)]
    values = (value for name, value in pairwise(words) if name.replace("_", "-") == flag)
    return next(values, None)


def flag_values(args: Sequence[str], flag: str) -> list[str]:
    """Of a flag that takes several."""
    words = (word for arg in args for word in arg.split("=", 1))
    rest = islice(dropwhile(lambda word: word.replace("_", "-") != flag, words), 1, None)
    return list(takewhile(lambda word: not word.startswith("-"), filter(None, rest)))


class EngineError(Exception):
    """The engine did not do what was asked."""


class ProbeRefusedError(EngineError):
    """The engine answered a probe, but not with success."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class ResizeRefusedError(EngineError):
    """The engine rejected a size and is unchanged."""


class ResizeBusyError(EngineError):
    """An earlier resize is still running, and this call did nothing."""


@dataclass(frozen=True)
class RankRouting:
    """How a request is sent to a rank of our choice."""

    header: str
    paths: re.Pattern[str]


@dataclass(frozen=True)
class ResizeCapabilities:
    """How a running engine resizes. The defaults suit any: it is drained first."""

    # Why it must not be resized at all.
    refusal: str | None = None
    # It serves until the commit, and then turns requests away so that they can be sent again.
    serves_while_preparing: bool = False
    # Requests on the ranks that stay outlive the commit, and do not delay it.
    keeps_requests: bool = False
    rank_routing: RankRouting | None = None


@dataclass(frozen=True)
class Gauges:
    """None is unknown, never zero."""

    waiting: int | None = None
    kv_cache: float | None = None
    # Changes whenever the engine does any work.
    tokens: float | None = None
    running: int | None = None
    # The part of `tokens` that it has generated.
    generated: float | None = None
    # `tokens`, for each data-parallel rank that has a counter of its own.
    tokens_by_rank: Mapping[str, float] = field(default_factory=dict, compare=False)

    @classmethod
    def over_ranks(
        cls,
        waiting: list[float],
        kv_cache: list[float],
        counters: list[tuple[str, float]],
        running: list[float],
        generated: list[float],
    ) -> Self:
        """A gauge is unknown if any rank's value is impossible. Each counter has its rank."""
        tokens, by_rank = [value for _, value in counters], defaultdict[str, float](float)
        for rank, value in counters:
            if rank.isascii() and rank.isdigit():
                by_rank[rank] += value

        def within(values: list[float], most: float) -> bool:
            return bool(values) and all(0 <= each <= most for each in values)

        return cls(
            waiting=int(sum(waiting)) if within(waiting, MAX_COUNT) else None,
            kv_cache=fmean(kv_cache) if within(kv_cache, 1) else None,
            tokens=sum(tokens) if within(tokens, MAX_COUNT) else None,
            running=int(sum(running)) if within(running, MAX_COUNT) else None,
            generated=sum(generated) if within(generated, MAX_COUNT) else None,
            tokens_by_rank=dict(by_rank),
        )


class PoolGauges(NamedTuple):
    """The names of the gauges by which an InferencePool picks a pod."""

    waiting: str
    running: str
    kv_cache: str


class Engine(Protocol):
    default_image: str
    api_key_env: str
    # The group to give a cache volume to, if the default image does not run as root.
    fs_group: int | None
    # Whether `gauges` can make anything of its /metrics page.
    has_gauges: bool
    pool_gauges: PoolGauges | None
    # Paths that clients may reach. Everything else, admin routes above all, is hidden.
    inference_paths: re.Pattern[str]
    # Also reachable, but neither demand nor a reason to delay a drain.
    passive_paths: re.Pattern[str]
    # Inference paths that take a WebSocket.
    socket_paths: re.Pattern[str]
    # Inference paths whose streams can be continued from their token ids.
    continuable_paths: re.Pattern[str]
    # Those of all three that need the API key, and where the engine may not ask for it.
    unguarded_paths: re.Pattern[str]

    def command(self, revision: Revision, node_rank: int = 0) -> list[str]:
        """The command that serves the model on loopback, or on a later node joins that one.

        Empty if the image may lack Python: it then runs as the spec says, with no launcher.
        """

    def env(self, revision: Revision) -> dict[str, str]: ...

    def served_models(self, revision: Revision) -> list[str]:
        """The names that clients ask for: at least one."""

    def model_args(self, args: Sequence[str]) -> list[str]:
        """Those that may change what a token means, or how a reply is parsed."""

    def gauges(self, metrics: str, ranks: int | None) -> Gauges:
        """Read the engine's /metrics page."""

    def turned_away_by_resize(self, body: bytes) -> bool:
        """Whether this 503 means that the request was not started and may be sent again."""


@runtime_checkable
class HasFrontend(Protocol):
    """An engine whose HTTP server is a process apart from the worker that runs the model."""

    frontend_command: Sequence[str]

    def worker_url(self, frontend: httpx.URL, path: str) -> httpx.URL: ...

    def lacks_worker(self, health: bytes) -> bool:
        """By its /health page: the frontend calls itself healthy even so."""


@runtime_checkable
class HasAdapters(Protocol):
    """An engine that loads LoRA adapters while it runs."""

    async def adapters(self, client: httpx.AsyncClient) -> dict[str, str]:
        """The source of each that it has, by name."""

    async def load_adapter(self, client: httpx.AsyncClient, name: str, source: str) -> None:
        """In the place of any that has the name."""

    async def unload_adapter(self, client: httpx.AsyncClient, name: str) -> None: ...


class ElasticEngine(Engine, Protocol):
    """An engine that can be resized in place."""

    # Flags that older releases refuse: the package and the release that brought each.
    newer_flags: Mapping[str, tuple[str, str]]

    def resize_settings(self, args: Sequence[str], env: Mapping[str, str]) -> dict[str, str]:
        """What `resize_capabilities` needs to know of how the engine was started."""

    async def resize_capabilities(
        self, client: httpx.AsyncClient, settings: Mapping[str, str]
    ) -> ResizeCapabilities:
        """Ask an engine at rest how it resizes."""

    async def continues_replies(self, client: httpx.AsyncClient) -> bool:
        """Try it: a reply that is set aside for a resize has no other way to end."""

    async def resize(self, client: httpx.AsyncClient, ranks: int) -> None:
        """Change the data-parallel size, and return when that is done."""
