"""What the operator keeps on each pod, so that it can crash between any two writes."""

from pydantic import AwareDatetime, Field

from llmscaler.api.base import Model
from llmscaler.api.router import Router
from llmscaler.api.sidecar import Intent
from llmscaler.api.spec import OnLeak
from llmscaler.api.status import Verdict


class Progress(Model):
    intent: Intent = Field(default_factory=Intent)
    # Noted while the pod runs: the kubelet forgets them when it ends.
    devices: list[str] | None = None
    # Copied from the spec, which may be gone by the time of the verdict.
    on_leak: OnLeak = "Report"
    # Noted before the pod is added to one, so that it is removed even if the spec is gone.
    routers: list[Router] | None = None
    # Where ranks share a pod: how many it has, when it last lost some, and their GPUs' verdict.
    ranks: int | None = None
    vacated_at: AwareDatetime | None = None
    vacancy: Verdict | None = None
    # Balancers are in the Service in its place.
    behind_balancers: bool | None = None
    # We have set the annotation that keeps Karpenter away, and will remove it.
    do_not_disrupt: bool = False
    leaving_since: AwareDatetime | None = None
    # Later than that, if it served on until its replacement did.
    draining_since: AwareDatetime | None = None
    # Cut requests that an event has reported.
    cut: int = 0
    stopped_at: AwareDatetime | None = None
    verdict: Verdict | None = None
