"""Small worlds for the planner."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import count

from llmscaler.api.gpus import Device, GpuReport
from llmscaler.api.progress import Progress
from llmscaler.api.sidecar import Intent, Load, Placement, SidecarState
from llmscaler.api.spec import Spec
from llmscaler.api.status import Status
from llmscaler.plan.actions import Record, WriteStatus
from llmscaler.plan.decide import decide
from llmscaler.state.world import (
    GpuSample,
    LLMDeployment,
    Node,
    Pod,
    Problem,
    Rejection,
    World,
    digest,
)

NOW = datetime(2026, 1, 1, tzinfo=UTC)
ELASTIC = {"minRanksPerEngine": 2, "maxRanksPerEngine": 4}
SIZED = {"resources": {"requests": {"cpu": 1, "memory": "1Gi"}}}
_hosts = count(1)


def ago(seconds):
    return NOW - timedelta(seconds=seconds)


def spec(**fields):
    return Spec.model_validate({"model": "m", **fields})


def pod(name, of=None, *, load=0, progress=None, **fields):
    """A pod that serves, unless `fields` say otherwise."""
    progress = Progress(
        **{"intent": Intent(hold=True), "devices": [f"GPU-{name}"], **(progress or {})}
    )
    number = next(_hosts)
    defaults = {
        "uid": f"uid-{name}",
        "engine": name,
        "revision": (of or spec()).revision,
        "initial_settings": (of or spec()).settings,
        "created": ago(600),
        "node": Node("node", has_evidence=True),
        "ip": f"10.0.{number // 250}.{number % 250}",
        "gate": True,
        "gate_changed": ago(500),
        "ready": True,
        "containers_ready": True,
        "engine_started": True,
        "finalizer": True,
        "state": SidecarState(intent=progress.intent, serving=True, load=Load(in_flight=load)),
    }
    if fields.get("deadline"):
        defaults["grace"] = timedelta(seconds=450)
    return Pod(name=name, progress=progress, **{**defaults, **fields})


def starting(name, of=None, **fields):
    state = SidecarState(intent=Intent(hold=True))
    defaults = {"gate": None, "gate_changed": None, "ready": False, "containers_ready": False}
    return pod(name, of, **{**defaults, "state": state, "created": ago(30), **fields})


def pending(name, of=None, **fields):
    progress = {"intent": Intent(), "devices": None}
    return starting(
        name, of, **{"node": None, "ip": None, "state": None, "progress": progress, **fields}
    )


def reading(used_mib, asked_at=NOW, **report):
    """A node whose GPUs have been read."""
    devices = [Device(id=name, used_mib=mib) for name, mib in used_mib.items()]
    seen = GpuSample(GpuReport(devices=devices, **report), asked_at)
    return Node("node", has_evidence=True, reading=seen)


def elastic_engine(name, of, holders, *, spare=(), asked=None, **state):
    """`holders` names the followers of ranks 1, 2, ...; `spare` ones have joined Ray only."""
    followers = [
        pod(each, of, engine=name, gate=each in holders or None, node=reading({f"GPU-{each}": 3}))
        for each in [*holders, *spare]
    ]
    ip = f"10.1.0.{next(_hosts) % 250}"
    ips = [ip, *(each.ip for each in followers)]
    placement = Placement(rank_ips=ips[: 1 + len(holders)], node_ips=ips, gpus=len(ips))
    intent = Intent(hold=True, ranks=asked or placement.size)
    state = SidecarState(**{"intent": intent, "serving": True, "placement": placement, **state})
    return [pod(name, of, ip=ip, state=state, progress={"intent": intent}), *followers]


def changed(one, **progress):
    return replace(one, progress=one.progress.model_copy(update=progress))


def world(of, pods=(), status=None, **fields):
    deployment = LLMDeployment(1, of, status or Status()) if of else None
    budget = max(of.replicas - 1, 0) if of else None
    fields = {"service_port": 8000, "has_service": True, "min_available": budget, **fields}
    if of and any(each.revision == of.revision and each.ready for each in pods):
        fields = {"revisions": (of.revision,), "served": of.revision, **fields}
    return World("ns", "llm", deployment, tuple(pods), **fields)


def refused(of, message):
    """The world's `pod_rejections`."""
    return {digest(of.revision): Rejection(Problem("PodRejected", message), NOW)}


def after_the_scheduling_timeout(seen):
    """The plan for a world in which nothing has changed for that long."""
    status = Planned(seen, now=ago(600)).status
    return Planned(replace(seen, deployment=replace(seen.deployment, status=status)))


class Planned:
    """A plan, with the questions that tests ask of it."""

    def __init__(self, seen, now=NOW):
        self.plan = decide(seen, now)
        written = self.all(WriteStatus)
        self.status = written[0].status if written else seen.deployment and seen.deployment.status
        if self.status:
            check_status(self.status.to_dict())

    def all(self, kind):
        return [action for action in self.plan.actions if isinstance(action, kind)]

    def names(self, kind):
        return sorted(action.pod.name for action in self.all(kind))

    def progress(self, name):
        return next((each.progress for each in self.all(Record) if each.pod.name == name), None)

    @property
    def victims(self):
        return sorted(
            each.pod.name
            for each in self.all(Record)
            if each.progress.leaving_since and not each.pod.progress.leaving_since
        )

    def condition(self, kind):
        return next(each for each in self.status.conditions if each.type == kind)


def check_status(status):
    """The rules that every status obeys."""
    conditions = {each["type"]: each for each in status["conditions"]}
    # The upgrade scenario also sees those of a release that had no Available.
    always = set(conditions) - {"Autoscaling", "Available"}
    assert always == {
        "Ready",
        "Reconciling",
        "Stalled",
        "GPUsReleased",
    }
    holding = [k for k in ("Ready", "Reconciling", "Stalled") if conditions[k]["status"] == "True"]
    assert len(holding) == 1, conditions
    assert {each["observedGeneration"] for each in conditions.values()} == {
        status["observedGeneration"]
    }
    if holding == ["Ready"] and status["readyReplicas"] and "Available" in conditions:
        assert conditions["Available"]["status"] == "True"
    if holding == ["Ready"]:
        assert status["readyReplicas"] == status["updatedReplicas"] == status["desiredReplicas"]
