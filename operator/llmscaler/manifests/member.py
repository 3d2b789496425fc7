"""Everything that one pod is built from."""

from dataclasses import dataclass

from llmscaler.api.spec import Revision
from llmscaler.manifests.owner import Owner


@dataclass(frozen=True)
class Member:
    owner: Owner
    revision: Revision
    name: str
    # The name of the engine's leader pod. A replicated pod leads an engine of its own.
    engine: str
    image: str
    hook_token: str
    public_key: str
    leader_ip: str | None = None

    @property
    def leads(self) -> bool:
        return self.leader_ip is None
