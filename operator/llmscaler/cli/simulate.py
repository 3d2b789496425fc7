"""`llmscaler simulate`: from a manifest and a trace to a score."""

import gc
import importlib.util
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from llmscaler.api.base import Json
from llmscaler.api.spec import Spec
from llmscaler.api.traffic import Target
from llmscaler.cli import output
from llmscaler.cli.options import Format
from llmscaler.cli.render.command import content_of, read_manifests
from llmscaler.cli.render.documents import decode
from llmscaler.cli.runner import CommandError
from llmscaler.engines.base import flag_value
from llmscaler.plan.autoscaling.targets import target_of
from llmscaler.plan.groups.sizing import reachable
from llmscaler.simulator import traces
from llmscaler.simulator.autoscaler import Autoscaler
from llmscaler.simulator.cluster import Cluster
from llmscaler.simulator.engine import Profile
from llmscaler.simulator.replay import DEFAULT_TARGET, Result, percentile, replay

# For schedules, if the trace has no dates: a Monday.
FIRST_DAY = datetime(2026, 1, 5, tzinfo=UTC)
PERCENTILES = {"p50": 50, "p95": 95, "p99": 99, "max": 100}
PICTURES = (".png", ".svg", ".pdf")
MAX_TRACE_BYTES = 1 << 30


@dataclass(frozen=True)
class Options:
    scale: float
    start_seconds: float
    seed: int
    profile: Profile
    plot: Path | None
    output: Format


def simulate(manifest: str, trace_file: Path, options: Options) -> None:
    _check_plot(options.plot)
    spec, trace = _read_spec(manifest), _read_trace(trace_file, options)
    for warning in _left_out(spec):
        output.warn(warning)
    target = target_of(spec.autoscaling, None) or DEFAULT_TARGET
    cluster = Cluster(_profile(spec, options), spec.balancer, options.start_seconds, options.seed)
    scaler = Autoscaler(spec, trace.began or FIRST_DAY)
    # Or each collection would walk the whole trace.
    gc.freeze()
    with Progress(
        console=Console(stderr=True), disable=not sys.stderr.isatty(), transient=True
    ) as bar:
        task = bar.add_task("Replaying", total=len(trace.arrivals))
        result = replay(
            trace.arrivals,
            cluster,
            reachable(spec, spec.replicas) * spec.ranks_per_replica,
            scaler,
            target,
            lambda ended: bar.update(task, completed=ended),
        )
    figures = _figures(spec, result, target)
    if scaler.latency and scaler.latency.problem:
        output.warn(f"no size would meet the target: {scaler.latency.problem}")
    output.show_json(figures) if options.output is Format.JSON else _show(figures)
    if options.plot:
        from llmscaler.simulator.plot import draw

        try:
            draw(result, options.plot)
        except OSError as error:
            raise CommandError(f"cannot write {options.plot}: {error.strerror}") from error


def _check_plot(path: Path | None) -> None:
    if path and path.suffix.lower() not in PICTURES:
        raise CommandError(f"--plot must end in one of {', '.join(PICTURES)}")
    if path and importlib.util.find_spec("matplotlib") is None:
        raise CommandError("--plot needs matplotlib: install llmscaler[plot]")


def _read_spec(file: str) -> Spec:
    manifests, _ = read_manifests([file], None)
    if len(manifests) > 1:
        raise CommandError(f"{file} has {len(manifests)} LLMDeployments: simulate one at a time")
    spec = manifests[0].spec
    if not (spec.replicas or spec.autoscaling):
        raise CommandError(f"{file} has 0 replicas and no autoscaling, so nothing would serve")
    return spec


def _read_trace(file: Path, options: Options) -> traces.Trace:
    if file.is_file() and file.stat().st_size > MAX_TRACE_BYTES:
        raise CommandError(f"{file} is larger than 1 GiB: replay a part of it")
    try:
        trace = traces.parse(decode(str(file), content_of(str(file))))
        spread = traces.spread(trace.arrivals, options.seed)
        return replace(trace, arrivals=traces.scaled(spread, options.scale, options.seed))
    except traces.TraceError as error:
        raise CommandError(f"{file}{f':{error.line}' if error.line else ''}: {error}") from None


def _profile(spec: Spec, options: Options) -> Profile:
    slots = flag_value(spec.engine.args or [], "--max-num-seqs") or ""
    is_set = slots.isascii() and slots.isdigit() and len(slots) < 10 and int(slots) > 0
    return replace(options.profile, max_requests=int(slots)) if is_set else options.profile


def _left_out(spec: Spec) -> Iterator[str]:
    if spec.autoscaling and spec.autoscaling.queries:
        yield "autoscaling.queries are left out, as there is no Prometheus"
    if spec.elastic:
        yield "each rank is simulated as an engine of its own, with no pause for a resize"
    elif spec.ranks_per_replica > 1:
        yield "each rank is simulated as an engine of its own, and so a plot counts ranks"


def _figures(spec: Spec, result: Result, target: Target) -> Json:
    def tails(ordered: list[float]) -> Json:
        values = {name: percentile(ordered, percent) for name, percent in PERCENTILES.items()}
        return {name: value and round(value, 4) for name, value in values.items()}

    ranks = spec.ranks_per_replica
    replica_seconds = sum(result.held) / ranks
    return {
        "requests": len(result.requests),
        "refused": result.refused,
        "seconds": len(result.held),
        "gpuHours": replica_seconds * ranks * spec.gpus_per_rank / 3600,
        "replicaHours": replica_seconds / 3600,
        "meanReplicas": replica_seconds / len(result.held),
        "peakReplicas": max(result.held) // ranks,
        "target": target.to_dict(),
        "attainment": result.attainment,
        "firstTokenSeconds": tails(result.first_token_seconds()),
        "perTokenSeconds": tails(result.per_token_seconds()),
    }


def _show(figures: Json) -> None:
    def tails(values: Json) -> str:
        return ", ".join(f"{k} {v:.3g} s" for k, v in values.items() if v is not None) or "none"

    target, table = figures["target"], output.table()
    rule = f"a first token within {target['firstTokenSeconds']:g} s of its idle prefill"
    rule += f", then {pace:g} s a token" if (pace := target.get("perTokenSeconds")) else ""
    sizes = f"{figures['meanReplicas']:.1f} on average, {figures['peakReplicas']} at most"
    for row in (
        (
            "Requests",
            f"{figures['requests']:,} in {figures['seconds']:,} s; {figures['refused']:,} refused",
        ),
        ("GPU-hours", f"{figures['gpuHours']:.2f}"),
        ("Replicas", sizes),
        ("On time", f"{figures['attainment']:.2%} ({rule})"),
        ("First token", tails(figures["firstTokenSeconds"])),
        ("Per token", tails(figures["perTokenSeconds"])),
    ):
        table.add_row(*row)
    output.show(table)
