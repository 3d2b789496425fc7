"""Everything that one pod is built from."""

from dataclasses import dataclass

from llmscaler.api import names
from llmscaler.api.base import Json
from llmscaler.api.spec import Revision
from llmscaler.manifests.owner import Owner


@dataclass(frozen=True)
class Member:
    owner: Owner
    revision: Revision
    name: str
    # The name of the engine's leader pod. A replicated pod, or an activator, leads its own.
    engine: str
    image: str
    hook_token: str
    public_key: str
    leader_ip: str | None = None

    @property
    def leads(self) -> bool:
        return self.leader_ip is None

    def metadata(self, labels: dict[str, str]) -> Json:
        annotations: Json = {
            names.REVISION_ANNOTATION: self.revision.to_json(),
            names.PUBLIC_KEY_ANNOTATION: self.public_key,
            # A null removes what a podTemplate has put there.
            names.PROGRESS_ANNOTATION: None,
            names.LEADER_IP_ANNOTATION: self.leader_ip,
        }
        labels = {**labels, names.MEMBER_LABEL: self.owner.name}
        # An activator gets it when its gate opens.
        if self.leads and names.ACTIVATOR_LABEL not in labels:
            labels[names.SERVICE_LABEL] = self.owner.name
        return {**self.owner.metadata(self.name, labels), "annotations": annotations}
