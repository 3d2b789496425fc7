"""The verdicts in a status. A leak stands there until its GPU is seen clean."""

from datetime import datetime, timedelta

from llmscaler.api.status import Status, Verdict
from llmscaler.plan.actions import ReadGpus
from llmscaler.plan.gpu.release import is_covered, is_freed
from llmscaler.state.world import World

KEPT_VERDICTS = 20
READ_EVERY = timedelta(seconds=3)


def verdicts(world: World, old: Status) -> list[Verdict]:
    on_pods = {p.name: p.progress.verdict for p in world.pods if p.owned and p.progress.verdict}
    known = on_pods | {each.pod: _updated(each, world) for each in old.gpu_verdicts}
    ordered = sorted(known.values(), key=lambda each: (each.time, each.pod))
    # A pod waits to see its verdict here, so that one stays however many pods leave at once.
    needed = [each for each in ordered[:-KEPT_VERDICTS] if each.pod in on_pods or each.leaks]
    return needed + ordered[-KEPT_VERDICTS:]


def readings_due(world: World, now: datetime) -> list[ReadGpus]:
    return [
        ReadGpus(name, resource)
        for (name, resource), node in world.leak_nodes.items()
        if node.reading is None or now - node.reading.asked_at >= READ_EVERY
    ]


def _updated(verdict: Verdict, world: World) -> Verdict:
    if not verdict.leaks:
        return verdict
    nodes = [(leak, world.leak_nodes[verdict.node, leak.resource]) for leak in verdict.leaks]
    standing = [(leak, node) for leak, node in nodes if not is_freed(leak, node, verdict.time)]
    visible = [leak for leak, node in standing if not is_covered(leak, verdict.pod, node)]
    outcome, message = verdict.outcome, verdict.message
    if not all(node.exists for _, node in nodes):
        outcome, message = "NodeGone", f"the node no longer exists; before that, {message}"
        visible = []
    elif standing and not visible:
        # What is in use there now may all be the successor's, which is no leak.
        outcome, message = "Unverified", f"another pod has the GPU now; before that, {message}"
    return Verdict(
        pod=verdict.pod,
        node=verdict.node,
        devices=verdict.devices,
        time=verdict.time,
        outcome=outcome,
        message=message,
        leaks=visible or None,
    )
