"""The objects that the operator makes for a spec, with stand-ins for what it makes up."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from llmscaler.api import dra
from llmscaler.api.base import Json
from llmscaler.api.spec import Revision, Spec
from llmscaler.engines import runtime_of
from llmscaler.manifests import balancer, claims, network_policy, pdb, pod, runtime_token, service
from llmscaler.manifests.params import Owner, PodParams, PodSettings
from llmscaler.plan.disruption import all_but_one
from llmscaler.plan.groups import sizing

UID = "00000000-0000-0000-0000-000000000000"
# Reserved for documentation.
LEADER_IP = "192.0.2.1"
SECRET = "made-by-the-operator"


def objects(
    namespace: str, name: str, spec: Spec, settings: PodSettings, beside: Sequence[Json] = ()
) -> Iterator[Json]:
    """`beside` are the other objects of the files, which stand in for the cluster's."""
    owner = Owner(namespace, name, UID)

    def leader(revision: Revision, name: str) -> PodParams:
        image = pod.engine_image(revision, settings)
        return PodParams(owner, revision, name, name, image, SECRET, SECRET)

    ranks = sizing.reachable(spec, spec.replicas)
    engines = sizing.engine_count(spec, ranks, running=0)
    pod_counts = [spec.pods_for(size) for size in sizing.share_out(spec, ranks, [0] * engines)]
    if spec.service.enabled:
        yield service.service(owner, spec.service.port)
    yield pdb.budget(owner, all_but_one(sum(pod_counts)))
    if spec.network_policy.enabled:
        yield network_policy.network_policy(owner, spec.network_policy)
    if ranks and (runtime := runtime_of(spec)):
        yield runtime_token.secret(owner, runtime, SECRET)
    if ranks and (template := claims.template(owner, spec.revision)):
        yield template
    if spec.balancer and (revision := spec.balancer_revision(settings.sidecar_image)):
        yield pdb.for_balancers(owner, all_but_one(spec.balancer.replicas))
        for number in range(spec.balancer.replicas):
            yield balancer.pod(leader(revision, f"{name}-balancer-{number:05}"), settings)
    elif revision := spec.activator_revision:
        yield balancer.activator_pod(leader(revision, f"{name}-activator-00000"), settings)
    for number, pod_count in enumerate(pod_counts):
        first = leader(spec.revision, f"{name}-{number:05}")
        first = replace(first, template_claims_gpus=_claims_gpus(pod.pod(first, settings), beside))
        yield pod.pod(first, settings)
        yield from (pod.pod(_follower(first, each), settings) for each in range(1, pod_count))


def _claims_gpus(body: Json, beside: Sequence[Json]) -> bool:
    with suppress(LookupError, TypeError, AttributeError):
        known = {(each["kind"], each["metadata"]["name"]): each for each in beside}
        sources = (
            known.get((kind, entry.get(f"r{kind[1:]}Name")), {})
            for entry in claims.of_the_engine(body)
            for kind in ("ResourceClaimTemplate", "ResourceClaim")
        )
        classes = (name for each in sources for name in dra.classes_of(each))
        return any(dra.is_gpu_class(name, known.get(("DeviceClass", name))) for name in classes)
    return False


def _follower(leader: PodParams, number: int) -> PodParams:
    if leader.revision.nodes > 1:
        return replace(leader, name=f"{leader.name}-{number}", node_rank=number)
    return replace(leader, name=f"{leader.name}-{number:05}", leader_ip=LEADER_IP)
