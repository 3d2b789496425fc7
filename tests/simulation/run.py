"""Plays one history, and then lets the cluster come to rest."""

import json
import logging

from llmscaler.api import names
from tests.simulation import process, rest, sidecars
from tests.simulation.api_server import DEPLOYMENTS, PODS, holds, is_deleted
from tests.simulation.checks import Checks, Violation
from tests.simulation.clock import Clock
from tests.simulation.cluster import Cluster
from tests.simulation.events import Events
from tests.simulation.wires import Weather

# While nothing happens, each step is twice as long as the last.
SHORTEST_STEPS = (0.25, 0.5, 1)
LONGEST_STEP = 8
LONGEST_STEP_AT_REST = 32
LONGEST_GAP = 40
# Longer than any of the planner's patiences but the back-off, which shows in the status.
REST_SECONDS = 150
# Besides the time for this many engines to start, one after another.
MOST_SECONDS_TO_REST, MOST_STARTS = 1500, 16


def run(history):
    """Returns counts of what happened, or raises a Violation whose note tells the story."""
    clock = Clock()
    play = Play(history, clock)
    logging.disable(logging.WARNING)
    try:
        with process.confined_to(play.cluster), sidecars.confined_to(play.cluster):
            clock.run_until_complete(play.through())
    except Exception as error:
        error.add_note(f"{history!r}\n{play.story()}")
        raise
    finally:
        logging.disable(logging.NOTSET)
        clock.close()
    return play.cluster.counts


class Play:
    def __init__(self, history, clock):
        self.cluster = cluster = Cluster(history, clock)
        self._clock, self._weather = clock, Weather(cluster.random, history.roughness)
        self._operator = None
        self._step, self._seen = 1, 0
        cluster.checks = Checks(cluster, self._weather)
        cluster.api.on_event = self._on_event
        self._events = Events(cluster, self._weather)

    async def through(self):
        try:
            for gap, name, *arguments in self.cluster.history.events:
                await self._wait(gap)
                self.cluster.note(f"--- {name}{tuple(arguments)}")
                getattr(self._events, name)(*arguments)
                self.cluster.checks.disturbed()
            await self._wait(None)
            self.cluster.note("--- the faults stop")
            self._events.calm_down()
            self.cluster.checks.disturbed()
            await self._come_to_rest()
        finally:
            await self._stop_operator()

    def story(self):
        lines, last = [], {}
        for seconds, entry in self.cluster.log:
            subject, text = _told(entry)
            if subject is None or last.get(subject) != text:
                lines.append(f"{seconds:8.2f} {text}")
            last[subject] = text
        return "\n".join(lines)

    def _is_in_a_lull(self):
        cluster = self.cluster
        busy = cluster.deployment and rest.standing(cluster)[0] not in ("Ready", "Stalled")
        return not busy and self._clock.seconds - cluster.log[-1][0] >= 2

    async def _wait(self, gap):
        lull = LONGEST_GAP + self.cluster.history.start_seconds
        until = self._clock.seconds + (lull if gap is None else gap)
        longest = LONGEST_STEP_AT_REST if until - self._clock.seconds > 100 else LONGEST_STEP
        while self._clock.seconds < until and (gap or not self._is_in_a_lull()):
            await self._take_step(min(longest, until - self._clock.seconds))

    async def _come_to_rest(self):
        cluster = self.cluster
        starts = MOST_STARTS * cluster.history.start_seconds
        until = self._clock.seconds + MOST_SECONDS_TO_REST + starts
        writes, last_write = None, 0
        while self._clock.seconds < until:
            await self._take_step(LONGEST_STEP_AT_REST)
            # Only by trying can the operator learn that a quota has room again.
            written = cluster.counts["writes"] - cluster.counts["writes: over a quota"]
            if writes != written:
                writes, last_write = written, self._clock.seconds
            if self._clock.seconds - last_write >= REST_SECONDS and not rest.unrest(cluster):
                end = " ".join(rest.standing(cluster)) if cluster.deployment else "deleted"
                cluster.counts.update(["histories", f"ends: {end}"])
                return
        if complaint := rest.unrest(cluster):
            raise Violation("convergence", complaint)
        raise Violation("writes cease", f"the last was at {last_write:.0f} s")

    async def _take_step(self, longest):
        cluster = self.cluster
        lively, self._seen = len(cluster.log) > self._seen, len(cluster.log)
        step = cluster.random.choice(SHORTEST_STEPS) if lively else self._step * 2
        longest = min(longest, cluster.checks.repair.longest_step)
        self._step = min(step, max(longest, SHORTEST_STEPS[0]))
        down = self._clock.seconds < self._weather.down_until
        self._clock.seconds += self._step
        self._events.step()
        cluster.step()
        cluster.checks.service.step()
        if down:
            await self._stop_operator()
        else:
            self._operator = self._operator or process.Operator(cluster, self._weather)
            await self._operator.step()
            if self._operator.crashed:
                await self._stop_operator()
        cluster.checks.stepped(self._operator, self._step)
        if cluster.checks.violations:
            raise cluster.checks.violations[0]

    async def _stop_operator(self):
        operator, self._operator = self._operator, None
        if operator:
            self.cluster.counts["lives of the operator"] += 1
            self.cluster.note("the operator is gone")
            await operator.stop()

    def _on_event(self, plural, body, gone):
        self.cluster.note((plural, body, gone))
        if self._operator:
            self._operator.on_event(plural, body, gone)


def _told(entry):
    """Whom an entry of the log is about, and what it says."""
    match entry:
        case (name, state):
            fields = state and state.model_dump_json(exclude_defaults=True, exclude={"intent"})
            return f"sidecar {name}", f"{name} says {fields}".replace('"', "")
        case (plural, body, gone):
            name = body["metadata"]["name"]
            return (plural, name), f"{plural}/{name} {'is gone' if gone else _gist(plural, body)}"
    return None, entry


def _gist(plural, body):
    if plural == DEPLOYMENTS:
        conditions = body.get("status", {}).get("conditions", [])
        true = [each for each in conditions[:3] if each["status"] == "True"]
        told = [f"{each['type']} {each['reason']}: {each['message']}" for each in true]
        return " ".join([f"replicas={body['spec']['replicas']}", *told])
    if plural != PODS:
        return json.dumps(body.get("spec", {}).get("taints", ""))
    facts = {
        "deleted": is_deleted(body),
        "gate": holds(body, names.GATE),
        "ready": holds(body, "Ready"),
    }
    where = [body["spec"].get("nodeName"), body.get("status", {}).get("podIP")]
    progress = body["metadata"].get("annotations", {}).get(names.PROGRESS_ANNOTATION, "")
    return " ".join([*filter(None, where), *filter(facts.get, facts), progress.replace('"', "")])
