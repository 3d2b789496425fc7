"""What to do about each reason of `Stalled` whose message does not say so itself."""

from llmscaler.state.world import Problem

_ADVICE = {
    "ImagePull": "fix engine.image, or put its pull secret in this namespace",
    "ContainerConfig": "create what it names, or fix the spec",
    "CrashLoop": "see `kubectl llm logs`, or go back with `kubectl llm undo`",
    "OutOfMemory": "raise engine.resources or, for GPU memory, engine.tensorParallel",
    "Unschedulable": "add room, or fix what the pod asks for",
    "SchedulingGated": "see the queue of whatever set that gate",
    "NotScheduled": "check schedulerName, and that this scheduler runs",
    "VolumeMount": "create or free that volume; pods on several nodes need ReadWriteMany",
    "DeviceClaim": "check the DRA driver on that node",
    "PodNotStarted": "check that node, and `kubectl describe pod`",
    "PodNotReady": "fix it, or take it out of podTemplate",
    "ProbeFailed": "check health.probe, and `kubectl llm logs`",
    "StartupTimeout": "see `kubectl llm logs`, or raise health.startupTimeoutSeconds",
    "SidecarUnreachable": "let the operator reach port 8100",
    "AdapterFailed": "fix or remove it in lora.adapters",
}


def advised(problem: Problem) -> str:
    advice = _ADVICE.get(problem.reason)
    return f"{problem.message.rstrip('.')}. To mend it, {advice}" if advice else problem.message
