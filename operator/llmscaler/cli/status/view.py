"""Draws the deployments as tables."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from llmscaler.api.status import EngineStatus
from llmscaler.cli import output
from llmscaler.cli.status.fetch import DeploymentView, PodView

RECENT = 5

COLOURS = {
    **dict.fromkeys(("Ready", "Serving", "Released"), "green"),
    **dict.fromkeys(("Reconciling", "Pending", "Starting", "Resizing"), "cyan"),
    **dict.fromkeys(("Draining", "Stopping", "Releasing", "Terminating"), "yellow"),
    **dict.fromkeys(("Unverified", "NodeGone"), "yellow"),
    **dict.fromkeys(("Stalled", "Leaked", "Failed"), "red"),
}


def draw(views: list[DeploymentView]) -> Group:
    parts: list[RenderableType] = []
    for view in views:
        parts += ["", _headline(view)]
        parts += [Padding(each, (0, 0, 0, 2), expand=False) for each in _sections(view)]
    return Group(*parts[1:])


def coloured(word: str) -> Text:
    return Text(word, COLOURS.get(word, ""))


def _headline(view: DeploymentView) -> Text:
    return Text("  ").join(
        [
            Text.assemble((f"{view.namespace}/", "dim"), (view.name, "bold")),
            Text(view.model or "(deleted)"),
            Text(view.status.url or "", "dim"),
        ]
    )


def _sections(view: DeploymentView) -> Iterator[RenderableType]:
    if current := view.current_condition:
        yield Text.assemble(coloured(current.type), f" ({current.reason}): {current.message}")
    elif view.model:
        yield Text("The operator has not seen this spec yet.", "yellow")
    for each in view.status.conditions:
        if each.type in ("Available", "GPUsReleased", "Autoscaling") and each.status == "False":
            yield Text(f"{each.type} is False ({each.reason}): {each.message}", "yellow")
    yield from (Text(f"Warning: {each}", "yellow") for each in view.status.warnings or [])
    if latency := view.status.autoscaling and view.status.autoscaling.latency:
        yield Text(f"Latency: {latency.message}")
    if view.status.start_seconds is not None:
        yield Text(f"The last start took {view.status.start_seconds} s", "dim")
    if (balancer := view.status.balancer) and balancer.older_engines:
        older = f"{balancer.older_engines} engines of an older release cannot refuse a request"
        yield Text(f"{older}: each balancer limits them by its own count", "yellow")
    for table in (_pods(view), _waits(view), _recent(view)):
        if table.row_count:
            yield Padding(table, (1, 0, 0, 0), expand=False)


def _pods(view: DeploymentView) -> Table:
    engines = {each.name: each for each in view.status.engines}
    table = output.table(header=True)
    for header in ("POD", "PHASE"):
        table.add_column(header, no_wrap=True)
    for header in ("RANKS", "REQUESTS", "KV", "GPUS", "AGE"):
        table.add_column(header, justify="right", no_wrap=True)
    # The only one that gives way on a narrow screen.
    table.add_column("NODE")
    for pod in view.pods:
        table.add_row(
            f"  {pod.name}" if pod.role == "follower" else pod.name,
            coloured(pod.phase),
            _ranks(engines.get(pod.name)),
            *_load(pod),
            str(len(pod.gpus)) if pod.gpus else "-",
            output.ago(pod.created),
            pod.node or "-",
        )
    return table


def _ranks(engine: EngineStatus | None) -> str:
    return f"{engine.ranks}/{engine.desired_ranks}" if engine else "-"


def _load(pod: PodView) -> tuple[str, str]:
    if pod.in_flight is None:
        # A Releasing pod's engine has exited, and one that is Pending has none yet.
        may_have_some = pod.role != "follower" and pod.phase not in ("Pending", "Releasing")
        return "unknown" if may_have_some else "-", "-"
    kv_cache = "-" if pod.kv_cache is None else f"{pod.kv_cache:.0%}"
    return f"{pod.in_flight}+{pod.queued}" if pod.queued else str(pod.in_flight), kv_cache


def _waits(view: DeploymentView) -> Table:
    table = output.table()
    for pod in view.pods:
        if pod.leaving:
            deadline = (
                f" (deadline {output.due(pod.leaving.deadline)})" if pod.leaving.deadline else ""
            )
            table.add_row(Text(pod.name, "yellow"), f"is {pod.leaving.blocked_by}{deadline}")
        elif pod.problem:
            table.add_row(Text(pod.name, "yellow"), pod.problem)
    for each in view.status.routers or []:
        if each.problem:
            table.add_row(Text(f"router {each.router.service}", "yellow"), each.problem)
    return table


def _recent(view: DeploymentView) -> Table:
    status = view.status
    decisions = status.autoscaling.decisions if status.autoscaling else []
    rows = [(e.time, f"{e.from_replicas} -> {e.to_replicas}", e.reason) for e in decisions]
    rows += [(e.time, e.outcome, f"{e.pod} on {e.node}: {e.message}") for e in status.gpu_verdicts]
    rows += [(e.time, "Failed", f"{e.pod}: {e.message}") for e in status.recent_failures or []]
    table = output.table()
    table.add_column(style="dim", justify="right", no_wrap=True)
    table.add_column(no_wrap=True)
    for time, what, why in sorted(rows)[-RECENT:]:
        table.add_row(f"{output.ago(time)} ago", coloured(what), why)
    return table
