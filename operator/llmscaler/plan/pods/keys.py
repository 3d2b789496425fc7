"""The API keys that work: those that some pod has from the Secret, and those that lately were."""

from datetime import datetime, timedelta

from llmscaler.api.sidecar import Keyring
from llmscaler.api.status import ApiKey
from llmscaler.state.world import World

MOST_KEYS = 8


def keyring_of(world: World, now: datetime) -> Keyring | None:
    deployment = world.deployment
    if deployment is None:
        return None
    given = deployment.spec.api_key_overlap_seconds if deployment.spec else None
    overlap = Keyring().overlap_seconds if given is None else given
    pods = (pod for pod in (*world.pods, *world.proxies) if pod.owned)
    held = {pod.state.api_key for pod in pods if pod.state and pod.state.api_key}
    keys = [ApiKey(digest=digest) for digest in sorted(held)]
    for key in (each for each in deployment.status.api_keys or [] if each.digest not in held):
        # With no word of another key, it is still the Secret's.
        retired_at = key.retired_at or (now.replace(microsecond=0) if held else None)
        if retired_at is None or now < retired_at + timedelta(seconds=overlap):
            keys.append(ApiKey(digest=key.digest, retired_at=retired_at))
    return Keyring(keys=keys[:MOST_KEYS], overlap_seconds=overlap) if keys else None


def expiries(keyring: Keyring | None) -> list[datetime]:
    if keyring is None:
        return []
    overlap = timedelta(seconds=keyring.overlap_seconds)
    return [key.retired_at + overlap for key in keyring.keys if key.retired_at]
