"""One repeat. The contenders start one after another, and are then measured side by side.

- `cold_start_s`, `cold_start_cpu_s`: until it follows every sidecar, which it does only after a
  reconcile of every resource. For the bare watch: until it has listed everything.
- `steady_cores`, `writes_at_rest`: over one period of the relist, while only the load changes.
  `reports_per_s` is how many load reports were sent to it meanwhile.
- `reaction_p50_s`, `reaction_p99_s`: from the API server's receiving a change of spec to its
  receiving the operator's first write to that resource, over a further period.
- `peak_rss_mib`: the most that it ever held.
"""

import asyncio
import resource
import statistics
import sys
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path

from e2e.bench.operator import bare
from e2e.bench.operator.audit import Audit, Write
from e2e.bench.operator.fleet import PODS_EACH, Fleet
from e2e.bench.operator.process import PATIENCE_SECONDS, Process, running
from e2e.bench.operator.sidecars import StandIns
from e2e.bench.operator.stage import Stage
from llmscaler.api.base import Json
from llmscaler.controller.cluster.cache import RELIST_SECONDS, WAKE_STEP_SECONDS
from llmscaler.kube import kinds
from llmscaler.kube.client import Kube

Results = dict[str, dict[str, float]]

CHANGES = 200
QUIET_SECONDS = 2


@dataclass
class _Contender:
    name: str
    process: Process
    fleet: Fleet
    measures: dict[str, float] = field(default_factory=dict)

    @property
    def period(self) -> float:
        return max(RELIST_SECONDS, self.fleet.size * WAKE_STEP_SECONDS)

    def note_start(self) -> None:
        self.measures["cold_start_s"] = time.monotonic() - self.process.started
        self.measures["cold_start_cpu_s"] = self.process.cpu_seconds

    async def rest(self) -> None:
        began, used = time.monotonic(), self.process.cpu_seconds
        await asyncio.sleep(self.period)
        used = self.process.cpu_seconds - used
        self.measures["steady_cores"] = used / (time.monotonic() - began)


@dataclass(kw_only=True)
class _Operator(_Contender):
    stand_ins: StandIns
    audit: Audit

    async def rest(self) -> None:
        mark, reports = self.audit.mark(), self.stand_ins.reports
        await super().rest()
        self.measures["writes_at_rest"] = len(self._writes(mark))
        self.measures["reports_per_s"] = (self.stand_ins.reports - reports) / self.period

    async def settle(self, kube: Kube) -> None:
        """Returns once every resource is Ready, and nothing has been written for a while."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            mark = self.audit.mark()
            await asyncio.sleep(QUIET_SECONDS)
            if not self._writes(mark):
                bodies, _ = await kube.list(kinds.LLM_DEPLOYMENTS, self.fleet.namespace)
                if all(map(_is_settled, bodies)):
                    return
        raise self.process.failure(f"{self.name} never came to rest")

    async def react(self, kube: Kube) -> None:
        """Each change moves no pod, and so is answered by one write, of the status."""
        bodies, _ = await kube.list(kinds.LLM_DEPLOYMENTS, self.fleet.namespace)
        mark = self.audit.mark()
        # On a schedule of their own: waiting for each answer would hide a stall.
        async with asyncio.TaskGroup() as tasks:
            for number in range(CHANGES):
                lap, index = divmod(number, len(bodies))
                surge = bodies[index]["spec"]["rollout"]["maxSurge"] + lap + 1
                patch = {"spec": {"rollout": {"maxSurge": surge}}}
                tasks.create_task(
                    kube.patch(kinds.LLM_DEPLOYMENTS, bodies[index], patch, lock=False)
                )
                await asyncio.sleep(self.period / CHANGES)
        await self.settle(kube)
        writes = [w for w in self.audit.since(mark) if w.namespace == self.fleet.namespace]
        answers = self._writes(mark)
        delays = [_delay(change, answers) for change in writes if change not in answers]
        percentiles = statistics.quantiles(delays, n=100, method="inclusive")
        self.measures |= {"reaction_p50_s": percentiles[49], "reaction_p99_s": percentiles[98]}

    def _writes(self, mark: int) -> list[Write]:
        return [w for w in self.audit.since(mark) if w.user == self.fleet.operator_account]


async def one_round(stage: Stage) -> Results:
    # Each stand-in takes two sockets here, and one in the operator, which inherits the limit.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    async with AsyncExitStack() as stack:
        kube = await stack.enter_async_context(Kube.connect(stage.admin))
        operators = []
        for fleet in stage.fleets:
            operators.append(await _start_operator(stack, fleet, stage.audit))
        await asyncio.gather(*(each.settle(kube) for each in operators))
        contenders = [*operators, await _start_bare_watch(stack, stage.fleets[-1])]
        await asyncio.gather(*(each.rest() for each in contenders))
        await asyncio.gather(*(each.react(kube) for each in operators))
        return {c.name: c.measures | {"peak_rss_mib": c.process.peak_mib} for c in contenders}


async def _start_operator(stack: AsyncExitStack, fleet: Fleet, audit: Audit) -> _Operator:
    stand_ins, pods = StandIns(), fleet.size * PODS_EACH
    await stack.enter_async_context(stand_ins.listening(fleet.ips))
    command = (Path(sys.executable).with_name("llmscaler"), "operator", "--config", fleet.settings)
    process = await stack.enter_async_context(
        running(command, fleet.folder / "operator.log", {"KUBECONFIG": str(fleet.kubeconfig)})
    )
    await process.until(lambda: stand_ins.followed == pods, "every sidecar to be followed")
    name = f"operator at {fleet.size}"
    operator = _Operator(name, process, fleet=fleet, stand_ins=stand_ins, audit=audit)
    operator.note_start()
    return operator


async def _start_bare_watch(stack: AsyncExitStack, fleet: Fleet) -> _Contender:
    listed = fleet.folder / "listed"
    listed.unlink(missing_ok=True)
    # By its path, so that it imports nothing of ours, and with -P, nor any file beside it.
    command = (sys.executable, "-P", bare.__file__, fleet.kubeconfig, fleet.namespace, listed)
    process = await stack.enter_async_context(running(command, fleet.folder / "bare.log"))
    await process.until(listed.exists, "the bare watch to list")
    contender = _Contender(f"list and watch at {fleet.size}", process, fleet)
    contender.note_start()
    return contender


def _is_settled(body: Json) -> bool:
    status = body.get("status", {})
    holding = {each["type"] for each in status.get("conditions", []) if each["status"] == "True"}
    wanted = {"Ready", "Autoscaling"} if "autoscaling" in body["spec"] else {"Ready"}
    current = status.get("observedGeneration") == body["metadata"]["generation"]
    return current and wanted <= holding and status["readyReplicas"] == PODS_EACH


def _delay(change: Write, answers: list[Write]) -> float:
    later = (w.received for w in answers if w.name == change.name and w.received > change.received)
    return min(later) - change.received
