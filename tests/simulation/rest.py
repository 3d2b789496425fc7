"""Where a cluster must come to rest once the faults have stopped."""

from llmscaler.api.spec import Spec
from llmscaler.controller.parse import progress_of
from tests.simulation.api_server import NODES, holds, is_deleted
from tests.simulation.capacity import desired
from tests.simulation.kubelet import MISSING_IMAGE
from tests.simulation.traffic import address_of


def unrest(cluster):
    """What is not yet as it should be, if anything."""
    return next(_complaints(cluster), None)


def standing(cluster):
    conditions = cluster.deployment.get("status", {}).get("conditions", [])
    true = (each for each in conditions if each["status"] == "True")
    return next(((each["type"], each["reason"]) for each in true), (None, None))


def _complaints(cluster):
    deployment, pods = cluster.deployment, list(cluster.pods.values())
    yield from (f"{pod.name} is still going" for pod in pods if is_deleted(pod.body))
    for node in cluster.api.list(NODES):
        if node["spec"].get("taints"):
            yield f"{node['metadata']['name']} is still tainted"
    if deployment is None:
        yield from (f"{pod.name} has outlived its deployment" for pod in pods)
        return
    status = deployment.get("status", {})
    if status.get("observedGeneration") != deployment["metadata"]["generation"]:
        yield "the status is behind the spec"
    released = next(each for each in status["conditions"] if each["type"] == "GPUsReleased")
    if released["reason"] in ("Leaked", "Releasing"):
        yield f"every GPU is clean, but GPUsReleased says: {released['message']}"
    spec = Spec.model_validate(deployment["spec"])
    kind, reason = standing(cluster)
    if kind == "Ready":
        yield from _unmet(cluster, spec, pods)
    elif not (kind == "Stalled" and _cannot_be_met(cluster, spec, pods, reason)):
        yield f"it is {kind}: {reason}"


def _unmet(cluster, spec, pods):
    leaders = [pod for pod in pods if pod.engine]
    serving = [pod for pod in leaders if pod.engine.serving and holds(pod.body, "Ready")]
    if (ranks := sum(len(pod.engine.ranks) for pod in serving)) != desired(spec):
        yield f"it is Ready with {ranks} of {desired(spec)} ranks"
    for pod in pods:
        engine = (pod.leader or pod).engine
        if pod.revision not in (spec.revision, spec.activator_revision):
            yield f"{pod.name} is outdated"
        if pod.gpus and not (engine and engine.holds_rank(pod)) and not spec.paused:
            yield f"{pod.name} holds GPUs and no rank"
        if progress_of(pod.body).leaving_since or (pod.sidecar and pod.sidecar.intent.draining):
            yield f"{pod.name} is still draining"
        if pod.engine and pod.engine.frozen_at is not None:
            yield f"{pod.name} is frozen"
    members = set(map(address_of, serving)) if spec.routers else set()
    if not members <= cluster.router.in_use <= members | _forgotten(cluster):
        yield f"the router uses {sorted(cluster.router.in_use)}, not {sorted(members)}"


def _forgotten(cluster):
    """A router that is out of reach is given up with the deployment or the entry that names it."""
    if ("route", False) in (event[1:] for event in cluster.history.events):
        return cluster.router.stranded
    uid = cluster.deployment["metadata"]["uid"]
    earlier = {address_of(pod) for pod in cluster.all_pods if pod.ip and pod.owner != uid}
    return cluster.router.stranded & earlier


def _cannot_be_met(cluster, spec, pods, reason):
    if spec.paused:
        return True
    leaders = [pod for pod in pods if pod.engine]
    outdated = [pod for pod in leaders if pod.revision != spec.revision]
    # The rollout may not stop an old engine first.
    unavailable = spec.rollout.max_unavailable
    serving = [pod for pod in leaders if pod.engine.serving]
    blocked = outdated and (unavailable == 0 or (unavailable is None and len(serving) == 1))
    match reason:
        case "ImagePull":
            return spec.engine.image == MISSING_IMAGE
        case "ResizeRefused":
            resizes = (pod.sidecar.resize for pod in leaders if pod.sidecar)
            return any(each and each.phase == "Refused" for each in resizes)
        case "ResizeFailed":
            serves = any(pod.engine.serving and holds(pod.body, "Ready") for pod in leaders)
            return serves and max(cluster.failed_resizes.values()) >= 2
        case "RolloutBlocked":
            return blocked
        case "Unschedulable":
            room = sum(len(each.gpus) // spec.gpus_per_pod for each in cluster.machines.values())
            # By the sizes that were chosen, though another split might take a pod less.
            engines = cluster.deployment["status"]["engines"]
            sizes = {each["name"]: each["desiredRanks"] for each in engines}
            needed = sum(_pods_needed(cluster, spec, name, size) for name, size in sizes.items())
            too_large = sum(sizes.values()) <= desired(spec) and needed > room
            return too_large or blocked or spec.engine.image == MISSING_IMAGE
    return False


def _pods_needed(cluster, spec, leader, size):
    """Ray may have spread the ranks that stay over more pods than they would fill."""
    engine = cluster.pods[leader].engine if leader in cluster.pods else None
    holders = {rank.pod for rank in engine.ranks[:size]} if engine else ()
    return max(spec.pods_for(size), len(holders))
