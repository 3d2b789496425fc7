"""All that is not the operator: the scheduler, the node controller, and the parts put together."""

from collections import Counter
from http import HTTPStatus
from itertools import count
from random import Random

from llmscaler.kube.client import KubeError
from llmscaler.kube.objects import has_ended
from tests.simulation.api_server import DEPLOYMENTS, NODES, PODS, ApiServer, is_deleted
from tests.simulation.clock import NEVER
from tests.simulation.kubelet import HUGE_IMAGE, Pod, condition
from tests.simulation.machines import NAMESPACE, Machine
from tests.simulation.traffic import Clients, Router

NAME = "llm"
KEY = (NAMESPACE, NAME)
ROUTER = "router"
UNREACHABLE = {"key": "node.kubernetes.io/unreachable", "effect": "NoExecute"}
NOT_READY = {"key": "node.kubernetes.io/not-ready", "effect": "NoSchedule"}
NOTICES_LOSS_AFTER = 40
EVICTS_AFTER = NOTICES_LOSS_AFTER + 60


class Cluster:
    def __init__(self, history, clock):
        self.history, self.clock = history, clock
        self.random = Random(history.seed)
        self.numbers = count(1)
        self.counts = Counter()
        # What has happened, for a person to read. Its length tells whether anything goes on.
        self.log = []
        self.api = ApiServer(clock)
        self.machines, self.pods = {}, {}
        # With those that are gone.
        self.all_pods = []
        self.clients = Clients(self)
        self.router = Router(self, history.router)
        self.checks = None
        self.memory_lingers = 0
        self.resize_fault = None
        self.impossible_sizes, self.failed_resizes = set(), Counter()
        # The faults so far after which a replacement may be made to wait.
        self.failures = 0
        self.tenants = []
        # In GPUs. Since when it has refused new pods, and the last pod if it refused that.
        self.quota, self.refused_since, self.refused = NEVER, None, None
        for source in history.sources:
            self.add_machine(source)
        self._add_router()

    @property
    def deployment(self):
        return self.api.find(DEPLOYMENTS, NAME)

    def note(self, text):
        self.log.append((self.clock.seconds, text))

    def delay(self, least, most):
        """Mostly short, which keeps a history cheap."""
        return least + (most - least) * self.random.random() ** 3

    def take_resize_fault(self, fault):
        if due := self.resize_fault == fault:
            self.resize_fault = None
        return due

    def take_address(self):
        if not self.history.reuses_addresses:
            return f"10.0.0.{next(self.numbers)}"
        taken = {pod.ip for pod in self.pods.values() if pod.sidecar or pod.machine in self._lost()}
        return next(ip for number in count(1) if (ip := f"10.0.0.{number}") not in taken)

    def grace_of(self, pod):
        if pod.body is None:
            return 2
        asked = pod.body["spec"]["terminationGracePeriodSeconds"]
        return pod.body["metadata"].get("deletionGracePeriodSeconds", asked)

    @property
    def quota_used(self):
        pods = (pod for pod in self.pods.values() if pod.body and not has_ended(pod.body))
        return sum(pod.revision.gpus_per_pod for pod in pods)

    def add_machine(self, source):
        name = f"node{next(self.numbers)}"
        self.machines[name] = Machine(name, self.history.gpus_per_node, source, self.clock)
        self.api.create(NODES, {"metadata": {"name": name}, "spec": {}})

    def lose(self, machine):
        if machine.lost_at is None:
            machine.lost_at = self.clock.seconds
            for pod in self.pods_on(machine):
                pod.suffer()
            for pod in self.pods_on(machine):
                pod.end()

    def shut_down(self, machine, seconds):
        if machine.lost_at is None and machine.off_at == NEVER:
            machine.off_at = self.clock.seconds + seconds
            self.api.patch(NODES, machine.name, {"spec": {"taints": [NOT_READY]}})
            for pod in self.pods_on(machine):
                pod.doomed = True
                pod.suffer()

    def replace(self, machine):
        self.lose(machine)
        del self.machines[machine.name]
        self.api.delete(NODES, machine.name)
        self.add_machine(machine.source)

    def admit(self, manifest):
        pod = Pod(self, manifest)
        if pod.revision.gpus_per_pod:
            if self.quota_used + pod.revision.gpus_per_pod > self.quota:
                self.refused_since, self.refused = self.refused_since or self.clock.seconds, pod
                message = f'pods "{pod.name}" is forbidden: exceeded quota: gpus'
                raise KubeError(message, HTTPStatus.FORBIDDEN)
            self.refused = None
            # A repair from an earlier spec does not end the new one's wait.
            is_last = not pod.in_gang or pod.name.endswith(f"-{pod.revision.nodes - 1}")
            if is_last and not self.checks.capacity.is_outdated(pod):
                self.refused_since = None
        body = self.api.create(PODS, manifest)
        pod.uid, self.pods[pod.name] = body["metadata"]["uid"], pod
        self.all_pods.append(pod)
        self.checks.surge.created()
        return body

    def step(self):
        now = self.clock.seconds
        self.api.collect_garbage()
        for machine in self.machines.values():
            machine.step(now)
        self.seat_tenants()
        self.router.step(now)
        self.clients.step(now)
        for pod in list(self.pods.values()):
            if pod.stage == "Pending" and not is_deleted(pod.body):
                self._schedule(pod)
            pod.step(now)
            if pod.body and pod.machine and pod.machine.lost_at is not None:
                self._give_up_on(pod, now - pod.machine.lost_at)
            if pod.stage == "Ended" and not pod.body:
                del self.pods[pod.name]
        for machine in self.machines.values():
            if now >= machine.off_at:
                self.lose(machine)
        for machine in self._lost():
            if now - machine.lost_at >= NOTICES_LOSS_AFTER:
                self.api.patch(NODES, machine.name, {"spec": {"taints": [UNREACHABLE]}})

    def _lost(self):
        return [each for each in self.machines.values() if each.lost_at is not None]

    def pods_on(self, machine):
        return [pod for pod in self.pods.values() if pod.machine is machine]

    def seat_tenants(self):
        for tenant in list(self.tenants):
            gpus = [gpu for machine in self.machines.values() for gpu in machine.gpus]
            if self.clock.seconds >= tenant.leaves_at:
                self.tenants.remove(tenant)
                for gpu in gpus:
                    gpu.pod = None if gpu.pod is tenant else gpu.pod
            else:
                for gpu in [gpu for gpu in gpus if gpu.pod is None][: tenant.wants]:
                    gpu.pod, tenant.wants = tenant, tenant.wants - 1

    def _schedule(self, pod):
        if pod.body["spec"].get("schedulingGates"):
            return
        self.seat_tenants()
        too_large = pod.revision.engine.image == HUGE_IMAGE

        def fits(machine):
            spec = self.api.get(NODES, machine.name)["spec"]
            takes_pods = not (spec.get("unschedulable") or spec.get("taints"))
            has_room = len(machine.free) >= pod.revision.gpus_per_pod
            return takes_pods and has_room and machine.lost_at is None and not too_large

        if machines := list(filter(fits, self.machines.values())):
            pod.bind(self.random.choice(machines))
            self.api.patch(PODS, pod.name, {"spec": {"nodeName": pod.machine.name}})
            self.api.set_conditions(
                pod.name, [condition("PodScheduled", True)], startTime=self.clock.stamp()
            )
        elif "status" not in pod.body:
            lacks = "memory" if too_large else "nvidia.com/gpu"
            why = {"reason": "Unschedulable", "message": f"Insufficient {lacks}"}
            self.api.set_conditions(pod.name, [condition("PodScheduled", False, **why)])
            self.counts["pods: unschedulable"] += 1

    def _give_up_on(self, pod, silence):
        if pod.machine.name not in self.machines:
            self.api.set_conditions(pod.name, [condition("Ready", False)], phase="Failed")
            self.api.delete(PODS, pod.name, grace=0)
        elif silence >= NOTICES_LOSS_AFTER:
            self.api.set_conditions(pod.name, [condition("Ready", False)])
            if silence >= EVICTS_AFTER:
                self.api.delete(PODS, pod.name)

    def _add_router(self):
        metadata = {"namespace": NAMESPACE, "name": ROUTER, "labels": {"app": ROUTER}}
        ports = [{"protocol": "TCP", "port": 80, "targetPort": 80}]
        service = {"selector": metadata["labels"], "ports": ports}
        self.api.create("services", {"metadata": metadata, "spec": service})
        status = {"phase": "Running", "podIP": "10.9.0.1"}
        self.api.create(PODS, {"metadata": metadata, "spec": {"containers": []}, "status": status})
