"""Changes to the progress that is kept on a pod."""

from llmscaler.plan.actions import Event, Record
from llmscaler.plan.world import Pod


def record(pod: Pod, event: Event | None = None, **changes: object) -> Record:
    return Record(pod, pod.progress.model_copy(update=changes), event)


def intend(pod: Pod, event: Event | None = None, **changes: object) -> Record:
    """The intent goes on the pod first and to the sidecar later, since either may restart."""
    intent = pod.progress.intent
    return record(
        pod, event, intent=intent.model_copy(update={**changes, "serial": intent.serial + 1})
    )
