"""Adds to a pod what a pure planner cannot: a fresh name and a secret."""

import secrets

from llmscaler.api import names, sidecar
from llmscaler.api.base import Json
from llmscaler.api.sidecar import SidecarConfig
from llmscaler.api.spec import Revision
from llmscaler.manifests import pod
from llmscaler.manifests.member import Member
from llmscaler.manifests.owner import Owner
from llmscaler.manifests.settings import PodSettings
from llmscaler.plan.world import Pod

_NAME_LETTERS = "bcdfghjklmnpqrstvwxz2456789"


def fresh_name(prefix: str) -> str:
    # Never reused: the kubelet lists devices by a pod's name, not its UID.
    return f"{prefix}-{''.join(secrets.choice(_NAME_LETTERS) for _ in range(5))}"


def new_leader(
    owner: Owner, revision: Revision, settings: PodSettings, public_key: str, suffix: str = ""
) -> Member:
    name = fresh_name(owner.name + suffix)
    image = pod.engine_image(revision, settings)
    return Member(owner, revision, name, name, image, secrets.token_urlsafe(), public_key)


def new_follower(owner: Owner, leader: Pod, leader_body: Json, public_key: str) -> Member:
    """Made like its leader, whatever the defaults are by now: Ray's versions must match."""
    spec = leader_body["spec"]
    sidecar_env = _named(spec["initContainers"], names.SIDECAR_CONTAINER)["env"]
    config = SidecarConfig.model_validate_json(_named(sidecar_env, sidecar.CONFIG_ENV)["value"])
    return Member(
        owner=owner,
        revision=leader.revision,
        name=fresh_name(leader.name),
        engine=leader.name,
        image=_named(spec["containers"], names.ENGINE_CONTAINER)["image"],
        hook_token=config.hook_token,
        public_key=public_key,
        leader_ip=leader.ip,
    )


def _named(items: list[Json], name: str) -> Json:
    return next(item for item in items if item["name"] == name)
