"""`make demo`: scale up and down under load, and count what is lost. Runs under `e2e/in`."""

import asyncio
import os
import re
import signal
import sys
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.markup import escape
from rich.table import Table

from e2e.harness.departures import MILESTONES
from e2e.harness.load import Tally, complete_once, load
from e2e.harness.namespace import GaveUpError, Namespace, identity
from e2e.harness.objects import hpa
from e2e.scenarios.steps import busiest, moves_of

CLIENTS = 12
# Long enough for keep-alive clients to spread to new pods, so that a shrink has work to drain.
REPLICATED_DWELL_SECONDS = 10
ELASTIC_DWELL_SECONDS = 2
LONG_REPLY_TOKENS = 200

# Where to save a picture of the first part and the closing table, for the README.
PICTURE = os.environ.get("DEMO_PICTURE")

console = Console(highlight=False, soft_wrap=True, record=True, width=124 if PICTURE else None)


class Counts(NamedTuple):
    sent: int = 0
    lost: int = 0
    pods_removed: int = 0
    gpus_confirmed: int = 0


@dataclass
class Step:
    title: str
    seconds: float
    # Since the demo began, as they stood when the step began.
    before: Counts


@dataclass
class Demo:
    space: Namespace
    began: float = field(default_factory=time.monotonic)
    tallies: list[Tally] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def say(self, text: str) -> None:
        console.print(f"[dim]{time.monotonic() - self.began:6.1f} s[/]  {text}")

    def show_milestone(self, pod: str, milestone: str, detail: str) -> None:
        number = f"{MILESTONES.index(milestone) + 1}/{len(MILESTONES)}"
        evidence = f"  [dim]{escape(detail)}[/]" if milestone == "GPU confirmed free" else ""
        self.say(f"    [cyan]{pod}[/]  {number} {milestone}{evidence}")

    def counts(self) -> Counts:
        return Counts(
            sent=sum(tally.sent for tally in self.tallies),
            lost=sum(len(tally.faults) for tally in self.tallies),
            pods_removed=len(self.space.departures.gone()),
            gpus_confirmed=len(self.space.events("GPUReleased")),
        )

    @asynccontextmanager
    async def clients(self, name: str, count: int) -> AsyncIterator[None]:
        async with load(await self.space.url(name), count, streamed=1) as tally:
            self.tallies.append(tally)
            yield
        self.problems += [f"{name} lost a request: {fault}" for fault in tally.faults]

    async def reach(self, title: str, name: str, size: int) -> None:
        step = Step(title, 0, self.counts() if self.steps else Counts())
        self.steps.append(step)
        began = time.monotonic()
        await self.space.settled(name, size)
        step.seconds = time.monotonic() - began
        sent, lost, *_ = self.counts()
        self.say(f"[green]{size} serving[/] after {step.seconds:.1f} s; {sent} sent, {lost} lost")

    async def by_hand(self, name: str, sizes: Sequence[int], dwell: float) -> None:
        console.rule(f"{name}: {' → '.join(map(str, sizes))}")
        self.say(f"kubectl apply -f examples/simulated/{name}.yaml")
        await self.space.apply_example(name)
        await self.space.settled(name, sizes[0])
        leader = self.space.deployments[name]["status"]["engines"][0]["name"]
        at_first = identity(self.space.all_pods[leader])
        self.say(f"serving; {CLIENTS} keep-alive clients stream from it and never retry")
        async with self.clients(name, CLIENTS):
            for old, new in pairwise(sizes):
                await asyncio.sleep(dwell if self.steps else 1)
                self.say(f"[bold]kubectl scale llm/{name} --replicas={new}[/]")
                await self.space.scale(name, new)
                await self.reach(f"{name} {old} → {new}", name, new)
        if "elastic" in self.space.deployments[name]["spec"]:
            self.check_leader(leader, at_first)

    def check_leader(self, leader: str, at_first: object) -> None:
        pod = self.space.all_pods.get(leader)
        if pod and identity(pod) == at_first:
            self.say(f"the leader, {leader}, was never restarted")
        else:
            self.problems.append(f"the leader, {leader}, was restarted or replaced")

    async def by_hpa(self, name: str, least: int, most: int) -> None:
        console.rule(f"{name} under a stock HPA: {least} → {most} → {least}")
        await self.space.apply(hpa(name, least, most, per_rank=4))
        async with self.clients(name, 2):
            self.say(f"[bold]{CLIENTS + 2} more clients arrive[/]")
            async with self.clients(name, CLIENTS + 2):
                await self.reach(f"HPA {name} {least} → {most}", name, most)
                self.say("[bold]they finish their requests and leave[/]")
            await self.reach(f"HPA {name} {most} → {least}", name, least)

    async def kill_in_mid_reply(self, name: str) -> None:
        console.rule(f"{name}: an engine is killed in mid-reply")
        await self.space.deploy(name, replicas=2, balancer={})
        await self.reach(f"{name} 2, one killed", name, 2)
        reply = asyncio.create_task(complete_once(await self.space.url(name), LONG_REPLY_TOKENS))
        pod = await busiest(self.space, 1, name)
        await asyncio.sleep(2)
        self.say(f"[bold]kill -9 the engine of {pod}[/], which is streaming a reply")
        await self.space.signal_process(pod, "vllm", signal.SIGKILL)
        self.tallies.append(tally := Tally(1, [await reply]))
        if not (await moves_of(self.space, name))["crash", "continued"]:
            self.problems.append("no reply was moved")
        self.problems += [f"{name} lost its reply: {fault}" for fault in tally.faults]
        if not tally.faults:
            self.say(
                f"[green]the reply went on[/] after {tally.longest_wait:.1f} s: "
                f"{LONG_REPLY_TOKENS} tokens in order, under one id"
            )

    def table(self) -> Table:
        total = self.counts()
        table = Table(show_footer=True, caption="A real cluster; simulated GPUs and engine")
        table.add_column("Step", "total", no_wrap=True)
        table.add_column("Seconds", f"{sum(s.seconds for s in self.steps):.1f}", justify="right")
        headings = ("Requests\nsent", "Requests\nlost", "Pods\nremoved", "GPUs\nconfirmed\nfree")
        for heading, count in zip(headings, total, strict=True):
            table.add_column(heading, str(count), justify="right")
        marks = [*(step.before for step in self.steps), total]
        for step, (before, after) in zip(self.steps, pairwise(marks), strict=True):
            counts = (str(new - old) for old, new in zip(before, after, strict=True))
            table.add_row(step.title, f"{step.seconds:.1f}", *counts)
        return table


def save_picture(path: Path) -> None:
    # Without the fonts that it would fetch from the web.
    picture = re.sub(r"@font-face \{.*?\}", "", console.export_svg(title="make demo"), flags=re.S)
    path.write_text("".join(f"{line.rstrip()}\n" for line in picture.splitlines() if line.strip()))


async def main() -> int:
    task = asyncio.current_task()
    assert task
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    async with Namespace.create("demo") as space:
        demo = Demo(space)
        space.departures.on_milestone = demo.show_milestone
        try:
            await demo.by_hand("replicated", [1, 3, 1], REPLICATED_DWELL_SECONDS)
            console.record = False
            await demo.by_hand("elastic", [2, 3, 4, 3, 2, 4, 2], ELASTIC_DWELL_SECONDS)
            await demo.by_hpa("replicated", 1, 3)
            await demo.by_hpa("elastic", 2, 4)
            await demo.kill_in_mid_reply("balanced")
        except GaveUpError as error:
            demo.problems.append(str(error))
        for pod, order in space.departures.out_of_order().items():
            demo.problems.append(f"{pod} left by another path: {', '.join(order)}")
    console.record = True
    console.print(demo.table())
    if PICTURE:
        save_picture(Path(PICTURE))
    for problem in demo.problems[:20]:
        console.print(f"[red]FAILED:[/] {escape(problem)}")
    return 1 if demo.problems else 0


if __name__ == "__main__":
    try:
        sys.exit(asyncio.run(main()))
    except (KeyboardInterrupt, asyncio.CancelledError):
        sys.exit(130)
