"""What users and faults do to the cluster. `which` picks among whatever is there."""

from llmscaler.api import names
from tests.simulation import history
from tests.simulation.api_server import DEPLOYMENTS, NODES, PODS, merged
from tests.simulation.clock import NEVER
from tests.simulation.cluster import NAME
from tests.simulation.kubelet import PRESSURE
from tests.simulation.machines import NAMESPACE, Tenant

# The API server takes it, and the operator does not.
INVALID_TEMPLATE = {"spec": {"containers": [{"name": "engine", "args": ["--port=1"]}]}}


class Events:
    def __init__(self, cluster, weather):
        self._cluster, self._weather, self._api = cluster, weather, cluster.api
        self._thaws = {}
        start = cluster.history
        spec = {
            "model": "m",
            "replicas": start.replicas,
            "engine": {"image": "a", **history.fixed(start.shape)},
            "elastic": history.elastic(start.shape),
            "rollout": history.rollout(start.rollout)
            | {"schedulingTimeoutSeconds": start.scheduling_timeout},
            "routers": history.routers(start.router) if start.routed else None,
            "drain": {
                "timeoutSeconds": 60,
                "stopSeconds": 5,
                "deregistrationSeconds": start.deregistration_seconds,
            },
            "health": {"unresponsiveSeconds": 100},
            "gpu": {"release": {"timeoutSeconds": 15, "onLeak": start.on_leak}},
        }
        self._spec = merged({}, spec)
        self.recreate()
        self.load(start.clients, 5)
        self.linger_memory(start.memory_lingers)

    def scale(self, replicas):
        self._edit(replicas=replicas)

    def set_image(self, image):
        self._edit(engine={"image": image})

    def reshape(self, shape):
        self._edit(elastic=history.elastic(shape), engine=history.fixed(shape))

    def set_rollout(self, limits):
        self._edit(rollout=history.rollout(limits))

    def set_drain_timeout(self, seconds):
        self._edit(drain={"timeoutSeconds": seconds})

    def pause(self, paused):
        self._edit(paused=paused)

    def spoil_spec(self, spoilt):
        self._edit(podTemplate=INVALID_TEMPLATE if spoilt else None)

    def autoscale(self, least):
        policy = {
            "minReplicas": 1 if "routers" in self._spec else least,
            "maxReplicas": 5,
            "targetConcurrency": 2,
            "stabilizationSeconds": 20,
            "idleSeconds": 30,
        }
        self._edit(autoscaling=None if least is None else policy)

    def route(self, routed):
        if self._spec.get("autoscaling", {}).get("minReplicas") != 0:
            self._edit(routers=history.routers(self._cluster.history.router) if routed else None)

    def delete(self):
        if self._cluster.deployment:
            self._api.delete(DEPLOYMENTS, NAME)

    def recreate(self):
        self.delete()
        metadata = {"namespace": NAMESPACE, "name": NAME}
        self._api.create(DEPLOYMENTS, {"metadata": metadata, "spec": self._spec})

    def orphan(self):
        """`kubectl delete --cascade=orphan`, and then `kubectl apply`."""
        if (old := self._cluster.deployment) is None:
            return
        self._api.orphan_dependents(old["metadata"]["uid"])
        self.recreate()
        for pod in self._cluster.all_pods:
            if pod.owner == old["metadata"]["uid"]:
                pod.owner = self._cluster.deployment["metadata"]["uid"]

    def remove_label(self, which, label):
        for pod in self._pod(which):
            self._api.patch(PODS, pod.name, {"metadata": {"labels": {label: None}}})
            if label == names.SERVICE_LABEL:
                pod.suffer()
            is_alone = pod.engine and pod.revision.ranks_per_pod == pod.revision.max_ranks
            is_alone = is_alone and not pod.in_gang
            if label == names.DEPLOYMENT_LABEL and is_alone:
                pod.owner, pod.doomed = None, True
                pod.suffer()

    def rewind_progress(self, which):
        """As a restore of etcd does."""
        for pod in self._pod(which):
            first = pod.manifest["metadata"]["annotations"].get(names.PROGRESS_ANNOTATION)
            annotations = {names.PROGRESS_ANNOTATION: first}
            self._api.patch(PODS, pod.name, {"metadata": {"annotations": annotations}})

    def load(self, clients, longest_seconds):
        self._cluster.clients.count = clients
        self._cluster.clients.longest_seconds = longest_seconds

    def crash_engine(self, which):
        for pod in self._pod(which, lambda pod: pod.gpus and pod.runs(self._now)):
            pod.suffer()
            pod.crash("a fault")

    def crash_sidecar(self, which):
        for pod in self._pod(which, lambda pod: pod.stage == "Running"):
            pod.suffer()
            self._cluster.clients.cut(pod.sidecar)
            pod.sidecar = pod.sidecar.successor()

    def freeze_engine(self, which, seconds):
        for pod in self._pod(which, lambda pod: pod.engine and pod.engine.serving):
            pod.engine.frozen_at = pod.engine.frozen_at or self._now
            self._thaws[pod.engine] = self._now + seconds
            self._cluster.failures += 1

    def kill_worker(self, which):
        for pod in self._pod(
            which, lambda pod: pod.revision.elastic and pod.engine and pod.engine.serving
        ):
            pod.engine.frozen_at = pod.engine.frozen_at or self._now
            pod.engine.worker_died_at = pod.engine.worker_died_at or self._now
            self._cluster.failures += 1

    def bar_size(self, ranks):
        """For good: it is the model that cannot be resized."""
        self._cluster.impossible_sizes.add(ranks)

    def spoil_resize(self, fault):
        self._cluster.resize_fault = fault

    def silence_ray(self, which, seconds):
        for pod in self._pod(which, lambda pod: pod.engine):
            pod.sidecar.ray_silent_until = self._now + seconds

    def linger_memory(self, seconds):
        self._cluster.memory_lingers = seconds

    def blind(self, which, seconds):
        self._machine(which).blind_until = self._now + seconds

    def evict(self, which):
        for pod in self._pod(which):
            self._api.delete(PODS, pod.name)

    def delete_in_haste(self, which, grace):
        for pod in self._pod(which):
            pod.doomed = True
            pod.suffer()
            self._api.delete(PODS, pod.name, grace)

    def fail_pod(self, which):
        self._fail(self._pod(which))

    def fail_pods_of_node(self, which):
        self._fail([pod for pod in self._cluster.pods_on(self._machine(which)) if pod.sidecar])

    def cordon(self, which):
        self._api.patch(NODES, self._machine(which).name, {"spec": {"unschedulable": True}})

    def cordon_all(self):
        for which in range(len(self._cluster.machines)):
            self.cordon(which)

    def lose_node(self, which, replaced):
        self._cluster.failures += replaced
        (self._cluster.replace if replaced else self._cluster.lose)(self._machine(which))

    def shut_down_node(self, which, seconds):
        self._cluster.shut_down(self._machine(which), seconds)

    def set_quota(self, spare):
        """It outlasts the faults."""
        self._cluster.quota = self._cluster.quota_used + spare

    def add_tenant(self, more, seconds):
        """It takes every GPU that is free, and `more` as they come free."""
        free = sum(len(machine.free) for machine in self._cluster.machines.values())
        self._cluster.tenants.append(Tenant(free + more, self._now + seconds))
        self._cluster.seat_tenants()

    def cut_off(self, which, seconds):
        for pod in self._pod(which):
            pod.cut_off_until = self._now + seconds

    def upset_router(self, seconds):
        if seconds:
            self._cluster.router.unreachable_until = self._now + seconds
        else:
            self._cluster.router.restart()

    def stall_watches(self, plural, seconds):
        self._weather.watches_stall_until[plural] = self._now + seconds

    def drop_watches(self, plural, seconds):
        self._weather.watches_drop_until[plural] = self._now + seconds

    def spoil_writes(self, mishap, spared, count, every):
        first = self._weather.written + 1 + spared
        self._weather.mishap = mishap
        self._weather.writes = range(first, first + count * every, every)

    def stop_operator(self, seconds):
        self._weather.down_until = self._now + seconds + 0.1

    def step(self):
        self._weather.step(self._now)
        for pod in list(self._cluster.pods.values()):
            # Whoever took it out of the deployment is done with it.
            if pod.owner is None and pod.body and not pod.body["metadata"].get("ownerReferences"):
                self._api.delete(PODS, pod.name)
        for engine, at in list(self._thaws.items()):
            if self._now >= at and engine.worker_died_at is None:
                engine.frozen_at = None
                del self._thaws[engine]

    def calm_down(self):
        """Ends the faults that would not end by themselves. A frozen engine stays frozen."""
        cluster = self._cluster
        self._weather.mishap = cluster.resize_fault = None
        self._weather.roughness = 0
        cluster.memory_lingers, cluster.clients.longest_seconds = 0, 5
        for machine in list(cluster.machines.values()):
            self._api.patch(NODES, machine.name, {"spec": {"unschedulable": None}})
            if machine.lost_at is not None or machine.off_at < NEVER:
                cluster.replace(machine)
            for memory in (each for gpu in machine.gpus for each in gpu.leftovers):
                memory.freed_at = self._now if memory.freed_at == NEVER else memory.freed_at

    @property
    def _now(self):
        return self._cluster.clock.seconds

    def _edit(self, **fields):
        self._spec = merged(self._spec, fields)
        if self._cluster.deployment:
            self._api.patch(DEPLOYMENTS, NAME, {"spec": fields})

    def _fail(self, pods):
        """As the kubelet does under pressure: with no hook, and no deletion."""
        self._cluster.failures += bool(pods)
        for pod in pods:
            pod.suffer()
        for pod in pods:
            pod.end(**PRESSURE)

    def _pod(self, which, suits=lambda pod: True):
        pods = [p for p in self._cluster.pods.values() if p.sidecar and p.body and suits(p)]
        return [pods[which % len(pods)]] if pods else []

    def _machine(self, which):
        machines = list(self._cluster.machines.values())
        return machines[which % len(machines)]
