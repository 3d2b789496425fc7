"""`make demo`: scale up and down under load, and count what is lost. Runs under `e2e/in`."""

import asyncio
import signal
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from rich.console import Console
from rich.markup import escape
from rich.table import Table

from e2e.harness.departures import MILESTONES
from e2e.harness.load import Tally, load
from e2e.harness.namespace import GaveUpError, Namespace, identity

CLIENTS = 12
# Between steps, so that each size is seen to serve.
DWELL_SECONDS = 3

console = Console(highlight=False, soft_wrap=True)


@dataclass
class Step:
    title: str
    seconds: float
    sent: int
    lost: int
    pods_removed: int
    gpus_confirmed: int


@dataclass
class Demo:
    space: Namespace
    began: float = field(default_factory=time.monotonic)
    steps: list[Step] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def say(self, text: str) -> None:
        console.print(f"[dim]{time.monotonic() - self.began:6.1f} s[/]  {text}")

    def show_milestone(self, pod: str, milestone: str, detail: str) -> None:
        number = f"{MILESTONES.index(milestone) + 1}/{len(MILESTONES)}"
        evidence = f"  [dim]{escape(detail)}[/]" if milestone == "GPU confirmed free" else ""
        self.say(f"    [cyan]{pod}[/]  {number} {milestone}{evidence}")

    async def walk(self, name: str, sizes: Sequence[int]) -> None:
        console.rule(f"{name}: {' → '.join(map(str, sizes))}")
        self.say(f"kubectl apply -f examples/simulated/{name}.yaml")
        await self.space.apply_example(name)
        await self.space.settled(name, sizes[0])
        leader = self.space.deployments[name]["status"]["engines"][0]["name"]
        at_first = identity(self.space.all_pods[leader])
        self.say(f"serving; {CLIENTS} keep-alive clients stream from it and never retry")
        async with load(await self.space.url(name), CLIENTS, streamed=1) as tally:
            await asyncio.sleep(DWELL_SECONDS)
            for old, new in pairwise(sizes):
                self.say(f"[bold]kubectl scale llm/{name} --replicas={new}[/]")
                await self.space.scale(name, new)
                await self.step(name, old, new, tally)
        self.close_books(name, tally)
        if "elastic" in self.space.deployments[name]["spec"]:
            self.check_leader(leader, at_first)

    async def step(self, name: str, old: int, new: int, tally: Tally) -> None:
        began = time.monotonic()
        await self.space.settled(name, new)
        seconds = time.monotonic() - began
        self.say(
            f"[green]{new} serving[/] after {seconds:.1f} s; {tally.sent} sent, {len(tally.faults)} lost"
        )
        await asyncio.sleep(DWELL_SECONDS)
        own = [step for step in self.steps if step.title.startswith(name)]
        self.steps.append(
            Step(
                title=f"{name} {old} → {new}",
                seconds=seconds,
                sent=tally.sent - sum(step.sent for step in own),
                lost=len(tally.faults) - sum(step.lost for step in own),
                pods_removed=len(self.space.departures.gone()) - self.total("pods_removed"),
                gpus_confirmed=len(self.space.events("GPUReleased")) - self.total("gpus_confirmed"),
            )
        )

    def close_books(self, name: str, tally: Tally) -> None:
        """Requests that were open at the end belong to the last step."""
        own = [step for step in self.steps if step.title.startswith(name)]
        own[-1].sent += tally.sent - sum(step.sent for step in own)
        own[-1].lost += len(tally.faults) - sum(step.lost for step in own)
        self.problems += [f"{name} lost a request: {fault}" for fault in tally.faults]

    def check_leader(self, leader: str, at_first: object) -> None:
        pod = self.space.all_pods.get(leader)
        if pod and identity(pod) == at_first:
            self.say(f"the leader, {leader}, was never restarted")
        else:
            self.problems.append(f"the leader, {leader}, was restarted or replaced")

    def total(self, column: str) -> int:
        return sum(getattr(step, column) for step in self.steps)

    def table(self) -> Table:
        columns = {
            "sent": "Requests sent",
            "lost": "Lost",
            "pods_removed": "Pods removed",
            "gpus_confirmed": "GPUs confirmed free",
        }
        table = Table(show_footer=True, caption="A real cluster; simulated GPUs and engine")
        table.add_column("Step", "total", no_wrap=True)
        table.add_column("Seconds", f"{sum(s.seconds for s in self.steps):.1f}", justify="right")
        for column, heading in columns.items():
            table.add_column(heading, str(self.total(column)), justify="right")
        for step in self.steps:
            table.add_row(
                step.title, f"{step.seconds:.1f}", *(str(getattr(step, c)) for c in columns)
            )
        return table


async def main() -> int:
    task = asyncio.current_task()
    assert task
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    async with Namespace.create("demo") as space:
        demo = Demo(space)
        space.departures.on_milestone = demo.show_milestone
        try:
            await demo.walk("replicated", [1, 3, 1])
            await demo.walk("elastic", [2, 3, 4, 3, 2, 4, 2])
        except GaveUpError as error:
            demo.problems.append(str(error))
        for pod, order in space.departures.out_of_order().items():
            demo.problems.append(f"{pod} left by another path: {', '.join(order)}")
    console.print(demo.table())
    for problem in demo.problems[:20]:
        console.print(f"[red]FAILED:[/] {escape(problem)}")
    return 1 if demo.problems else 0


if __name__ == "__main__":
    try:
        sys.exit(asyncio.run(main()))
    except (KeyboardInterrupt, asyncio.CancelledError):
        sys.exit(130)
