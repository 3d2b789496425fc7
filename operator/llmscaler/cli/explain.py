"""`llmscaler explain`: why a pod is as it is."""

from datetime import UTC, datetime, timedelta

from rich.text import Text

from llmscaler.api import names
from llmscaler.api.base import Json, Model
from llmscaler.api.explanation import Explanation
from llmscaler.api.spec import Health
from llmscaler.cli import lookup, output
from llmscaler.cli.options import Format
from llmscaler.cli.runner import CommandError
from llmscaler.cli.status.fetch import PodView, pod_view
from llmscaler.cli.status.view import coloured
from llmscaler.kube.client import Kube, or_none
from llmscaler.kube.kinds import ANY_PODS
from llmscaler.kube.objects import deployment_of, has_ended
from llmscaler.state.parse import stored_status

OVERDUE = timedelta(seconds=30)


class PodExplanation(Model):
    pod: str
    phase: str
    leaving: bool = False
    in_flight: int | None = None
    # Follows "it is".
    blocked_by: str | None = None
    deadline: datetime | None = None
    remedy: str | None = None
    verdict: str | None = None


async def explain(kube: Kube, name: str, output_format: Format) -> None:
    answer = await _answer(kube, lookup.bare(name, lookup.POD_WORDS))
    if output_format is Format.JSON:
        output.show_json(answer.model_dump(mode="json"))
        return
    deadline = answer.deadline
    rows: dict[str, str | Text | None] = {
        "Pod": answer.pod,
        "Phase": coloured(answer.phase),
        "In flight": None if answer.in_flight is None else str(answer.in_flight),
        "It is": answer.blocked_by,
        "Deadline": f"{deadline:%Y-%m-%dT%H:%M:%SZ} ({output.due(deadline)})" if deadline else None,
        "What to do": answer.remedy,
        "GPUs": answer.verdict,
    }
    table = output.table()
    table.add_column(style="dim", no_wrap=True)
    for label, value in rows.items():
        if value:
            table.add_row(label, value)
    output.show(table)


async def _answer(kube: Kube, name: str) -> PodExplanation:
    deployments = {
        each["metadata"]["name"]: each for each in await lookup.deployments(kube, kube.namespace)
    }
    if (pod := await or_none(kube.get(ANY_PODS, kube.namespace, name))) is None:
        return _gone(name, kube.namespace, deployments)
    if not (key := deployment_of(pod)):
        raise CommandError(f"pod {name} does not belong to an {names.KIND}")
    deployment = deployments.get(key[1], {})
    view = pod_view(pod, stored_status(deployment), await lookup.state_of(kube, pod))
    known = {"pod": name, "phase": view.phase, "in_flight": view.in_flight}
    if view.leaving or "deletionTimestamp" in pod["metadata"]:
        return PodExplanation.model_validate(
            known | _leaving(pod, view.leaving) | {"leaving": True}
        )
    return PodExplanation.model_validate(known | _staying(view, kube.namespace, deployment))


def _gone(name: str, namespace: str, deployments: dict[str, Json]) -> PodExplanation:
    for body in deployments.values():
        for each in stored_status(body).gpu_verdicts:
            if each.pod == name:
                verdict = f"{each.outcome} on {each.node}: {each.message}"
                return PodExplanation(pod=name, phase="Gone", verdict=verdict)
    hint = f"; `llmscaler status {name}` lists those of the {names.KIND}" * (name in deployments)
    raise CommandError(f"namespace {namespace} has no pod {name}{hint}")


def _leaving(pod: Json, written: Explanation | None) -> Json:
    """What the operator wrote, unless that has been overtaken."""
    metadata = pod["metadata"]
    finalizers = metadata.get("finalizers", [])
    never_ran = not pod["spec"].get("nodeName")
    ended = never_ran or has_ended(pod)
    if ended and finalizers and names.FINALIZER not in finalizers:
        return {
            "blocked_by": f"held by finalizers that are not ours: {', '.join(finalizers)}",
            "remedy": "Ask whatever added them.",
        }
    without_operator = (
        "See whether the operator runs, with `llmscaler doctor`. If it is gone for good, "
        f"run `llmscaler cleanup -n {metadata['namespace']}`."
    )
    if written:
        overdue = written.deadline and datetime.now(UTC) - written.deadline > OVERDUE
        remedy = f"{written.remedy} Its deadline has passed. {without_operator}"
        return written.to_dict() | ({"remedy": remedy} if overdue else {})
    if ended:
        return {"blocked_by": "waiting for the operator's verdict", "remedy": without_operator}
    return {
        "blocked_by": "being drained and stopped by its kubelet",
        "deadline": metadata["deletionTimestamp"],
        "remedy": f"Wait. Past the deadline, look at node {pod['spec']['nodeName']}.",
    }


def _staying(view: PodView, namespace: str, deployment: Json) -> Json:
    where = f"-n {namespace} {view.name}"
    problem = view.problem and f"held up by this: {view.problem}"
    if view.phase == "Pending":
        return {
            "blocked_by": problem or "waiting for the scheduler",
            "remedy": "If this lasts, add a node that it fits, or scale down.",
        }
    if view.phase == "Serving" and not problem:
        return {"remedy": f"Nothing: it is staying. `kubectl delete pod {where}` drains it first."}
    reading = f"Read `kubectl logs {where}` and `kubectl describe pod {where}`."
    if view.phase != "Starting":
        usual = "changing size" if view.phase == "Resizing" else "waiting for its engine"
        return {"blocked_by": problem or usual, "remedy": reading}
    health = Health.model_validate(deployment.get("spec", {}).get("health", {}))
    return {
        "blocked_by": problem or "waiting for its engine to answer an inference",
        "deadline": view.created + timedelta(seconds=health.startup_timeout_seconds),
        "remedy": f"{reading} At the deadline it is reported as stalled, and kept.",
    }
