"""Where a cluster must come to rest once the faults have stopped."""

from llmscaler.state.parse import progress_of
from tests.simulation.api_server import NODES, is_deleted
from tests.simulation.capacity import desired, room_in
from tests.simulation.kubelet import CRASHING_IMAGE, HUGE_IMAGE, MISSING_IMAGE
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
        # Those that were orphaned, and had no time to be adopted, are the user's.
        owned = (pod for pod in pods if pod.body["metadata"].get("ownerReferences"))
        yield from (f"{pod.name} has outlived its deployment" for pod in owned)
        return
    status = deployment.get("status", {})
    if status.get("observedGeneration") != deployment["metadata"]["generation"]:
        yield "the status is behind the spec"
    released = next(each for each in status["conditions"] if each["type"] == "GPUsReleased")
    if released["reason"] in ("Leaked", "Releasing"):
        yield f"every GPU is clean, but GPUsReleased says: {released['message']}"
    kind, reason = standing(cluster)
    capacity = cluster.checks.capacity
    yield from cluster.checks.gangs.complaints()
    if kind == "Ready" and not capacity.invalid:
        yield from _unmet(cluster, capacity.spec, pods)
    elif kind == "Stalled" and _is_true(cluster, pods, reason):
        yield from _needless_shortfall(cluster)
    else:
        yield f"it is {kind}: {reason}"


def _unmet(cluster, spec, pods):
    serving = [pod for pod in pods if pod.engine and pod.engine.serving and pod.is_endpoint]
    if (ranks := sum(len(pod.engine.ranks) for pod in serving)) != desired(spec):
        yield f"it is Ready with {ranks} of {desired(spec)} ranks"
    for pod in pods:
        yield from _unsettled(cluster, spec, pod)
    members, router = set(map(address_of, serving)) if spec.routers else set(), cluster.router
    if not members <= router.in_use <= members | router.stranded:
        yield f"the router uses {sorted(router.in_use)}, not {sorted(members)}"


def _unsettled(cluster, spec, pod):
    engine = (pod.leader or pod).engine
    if pod.gpus and cluster.checks.capacity.is_outdated(pod):
        yield f"{pod.name} is outdated"
    if not pod.gpus and not (spec.autoscaling and spec.autoscaling.min_replicas == 0):
        yield f"{pod.name} is left over"
    if pod.gpus and not (engine and engine.holds_rank(pod)) and not spec.paused:
        yield f"{pod.name} holds GPUs and no rank"
    if progress_of(pod.body).leaving_since or (pod.sidecar and pod.sidecar.intent.draining):
        yield f"{pod.name} is still draining"
    drain = pod.sidecar.config.drain if pod.gpus and pod.sidecar else spec.drain
    if drain != spec.drain and not spec.paused:
        yield f"{pod.name} has the drain times of an earlier spec"
    if not pod.body["metadata"].get("ownerReferences") or pod.owner is None:
        yield f"{pod.name} has been neither adopted nor released"
    if pod.engine and pod.engine.frozen_at is not None:
        yield f"{pod.name} is frozen"


def _needless_shortfall(cluster):
    """A true cause to stall is no cause to serve less than could be."""
    capacity, repair = cluster.checks.capacity, cluster.checks.repair
    if not capacity.served_revision or repair.lacks_room() or repair.size_is_barred():
        return
    size = capacity.served if capacity.stands_still else desired(capacity.spec)
    due = repair.due(size if size > capacity.asked_while_waiting else capacity.within_room(size))
    # Where the cluster is too small, the new revision may keep the room that it was allowed.
    is_owed = repair.serving() < repair.due(capacity.within_room(capacity.served))
    if repair.serving() < due and _has_room_to_grow(cluster, displacing=is_owed):
        yield f"it is stalled with {repair.serving()} ranks, and {due} could serve"


def _has_room_to_grow(cluster, displacing):
    """For one more engine like the last that served, if need be in place of one that cannot run."""
    pods = cluster.pods.values()
    revision = cluster.checks.capacity.served_revision
    useless = [pod for pod in pods if displacing and not pod.can_run]
    places = sum(
        sum(gpu.pod is None or gpu.pod in useless for gpu in machine.gpus) // revision.gpus_per_pod
        for machine in cluster.machines.values()
    )
    spare = cluster.quota - cluster.quota_used + sum(pod.revision.gpus_per_pod for pod in useless)
    needed = revision.pods_for(revision.min_ranks)
    return places >= needed and spare >= needed * revision.gpus_per_pod


def _is_true(cluster, pods, reason):
    capacity = cluster.checks.capacity
    if capacity.invalid:
        return reason == "InvalidSpec"
    if capacity.spec.paused:
        return True
    image = capacity.spec.engine.image
    match reason:
        case "ImagePull":
            return image == MISSING_IMAGE
        case "CrashLoop" | "ReplacementBackOff":
            # A gang is not restarted, but replaced.
            return image == CRASHING_IMAGE and (reason == "CrashLoop" or capacity.spec.nodes > 1)
        case "ResizeRefused" | "ResizeFailed":
            return cluster.checks.repair.size_is_barred() and cluster.checks.repair.serving() > 0
        case "RolloutBlocked":
            return _allowance_is_spent(cluster)
        case "Unschedulable" | "PodRejected":
            waits = cluster.refused or any(pod.stage == "Pending" for pod in pods)
            waits = waits or cluster.checks.gangs.may_pause
            if image == HUGE_IMAGE or (waits and capacity.spec_is_bad):
                return True
            if any(capacity.is_outdated(pod) and pod.accepts for pod in capacity.engines):
                return waits and _allowance_is_spent(cluster)
            short = cluster.checks.repair.serving() < desired(capacity.spec)
            may_not_shrink = capacity.spec.rollout.max_unavailable == 0
            return waits and (short or may_not_shrink) and not _wastes_gpus(cluster, pods)
    return False


def _allowance_is_spent(cluster):
    """No old engine could go."""
    capacity, serving = cluster.checks.capacity, cluster.checks.repair.serving()
    old = [
        len(pod.engine.ranks)
        for pod in capacity.engines
        if capacity.is_outdated(pod) and pod.accepts
    ]
    # Old engines that have grown up to the allowance cannot tell that they fill the cluster.
    has_filled_it = capacity.has_grown and serving >= capacity.floor(desired(capacity.spec))
    size = desired(capacity.spec) if has_filled_it else capacity.had_room
    # The last goes only if the size that is asked for allows that.
    least = max(capacity.floor(size), min(capacity.floor(desired(capacity.spec)), 1))
    return bool(old) and serving - min(old) < least


def _wastes_gpus(cluster, pods):
    """Only one engine's pods may stand idle, while it waits for the rest of its first ones."""
    # Pods are not scheduled in gangs, so a size that cannot fit may leave several half placed.
    if room_in([pod for pod in pods if pod.gpus]) < desired(cluster.checks.capacity.spec):
        return False
    idle = {
        pod.leader or pod
        for pod in pods
        if pod.gpus and not (pod.leader or pod).engine.holds_rank(pod)
    }
    return len(idle) > 1 or any(leader.engine.ranks for leader in idle)
