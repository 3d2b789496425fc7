"""Resizes on a Ray cluster whose pods are loopback addresses."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

AUTH = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "secret"}


class Cluster:
    def __init__(self, new_pod, wait_for, gpus=1, **env):
        self._new_pod, self._wait_for = new_pod, wait_for
        self.leader = leader = new_pod(gpus, **AUTH, **env)
        leader.env |= {"VLLM_HOST_IP": leader.ip, "RAY_ADDRESS": f"{leader.ip}:6379"}
        assert leader.run(
            f"ray start --head --port=6379 --node-ip-address={leader.ip} --num-gpus={gpus} "
            f"--dashboard-host={leader.ip} --dashboard-port=8265 --disable-usage-stats"
        ) == (0, "")

    def get(self, table, token="secret", **query):
        url = f"http://{self.leader.ip}:8265/api/v0/{table}"
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return self.leader.http.get(url, params=query, headers=headers)

    def rows(self, table, state=None, **query):
        if state:
            query |= {"filter_keys": "state", "filter_predicates": "=", "filter_values": state}
        return self.get(table, **query).json()["data"]["result"]["result"]

    def join(self, **env):
        pod = self._new_pod(**AUTH, **env)
        pod.ray = pod.start(
            f"ray start --address={self.leader.ip}:6379 --node-ip-address={pod.ip} "
            "--num-gpus=1 --block"
        )
        self._wait_for(lambda: any(node["node_ip"] == pod.ip for node in self.rows("nodes")))
        return pod

    def serve(self, per_pod=1):
        return self.leader.serve(
            "--tensor-parallel-size 1 --data-parallel-backend ray --data-parallel-size 2 "
            f"--data-parallel-size-local {per_pod} --data-parallel-address {self.leader.ip} "
            "--api-server-count 1 --enable-expert-parallel --enable-eplb "
            "--eplb-config.use_async=false --enable-elastic-ep --elastic-ep-max-dp-size 4"
        )

    def scale(self, size, timeout=30, **body):
        body["new_data_parallel_size"] = size
        return self.leader.http.post("/scale_elastic_ep", json=body, timeout=timeout)

    def phase(self):
        return self.leader.http.post("/is_scaling_elastic_ep").json()["phase"]

    def rank_ips(self):
        ips = {node["node_id"]: node["node_ip"] for node in self.rows("nodes")}
        groups = self.rows("placement_groups", "CREATED", detail="true")
        return [ips[g["bundles"][0]["node_id"]] for g in sorted(groups, key=lambda g: g["name"])]


@pytest.fixture
def new_cluster(new_pod, wait_for):
    return lambda **options: Cluster(new_pod, wait_for, **options)


def finish_reason(stream):
    *_, last, done = [line.removeprefix("data: ") for line in stream.iter_lines() if line]
    assert (stream.status_code, done) == (200, "[DONE]")
    return json.loads(last)["choices"][0]["finish_reason"]


def test_growing_and_shrinking(new_cluster, holders, wait_for):
    cluster = new_cluster(SIM_RELEASE_SECONDS="4", SIM_COMMIT_SECONDS="3")
    first, second, third = cluster.join(), cluster.join(), cluster.join()
    leader = cluster.serve()
    assert cluster.rank_ips() == [leader.ip, third.ip]
    assert "minimum is 2" in cluster.scale(1).json()["error"]["message"]
    assert "max-dp-size is 4" in cluster.scale(5).json()["error"]["message"]
    assert "out of range [0, 2)" in leader.complete(1, rank=2).json()["error"]["message"]

    assert cluster.scale(4).json() == {"message": "Scaled to 4 data parallel engines"}
    assert cluster.rank_ips() == [leader.ip, third.ip, second.ip, first.ip]

    doomed = leader.complete(2000, stream=True, rank=3)
    wait_for(lambda: leader.metric("num_requests_running", rank=3) == 1)
    surviving = leader.complete(10, stream=True, rank=1)
    with ThreadPoolExecutor() as pool:
        shrink = pool.submit(cluster.scale, 3)
        wait_for(lambda: cluster.phase() == "committing")
        assert leader.complete(1).status_code == leader.http.get("/metrics").status_code == 503
        assert leader.http.get("/health").is_success
        assert shrink.result().is_success
    assert holders(first), "the 200 comes before the memory is free"
    assert (finish_reason(doomed), finish_reason(surviving)) == ("abort", "length")
    assert leader.metric("num_requests_running", rank=3) == 0
    assert cluster.rank_ips() == [leader.ip, third.ip, second.ip]
    assert [group["name"] for group in cluster.rows("placement_groups", "REMOVED")] == ["dp_rank_3"]
    assert len(cluster.rows("actors", "ALIVE")) == 2 * 3
    wait_for(lambda: not holders(first))

    first.ray.terminate()
    wait_for(lambda: [node["node_ip"] for node in cluster.rows("nodes", "DEAD")] == [first.ip])
    assert leader.complete(1).is_success
    second.kill()
    assert leader.server.wait(10) == 0, "a lost core ends the engine"


def test_a_resize_outlives_its_caller_and_hangs_without_gpus(new_cluster, wait_for):
    cluster = new_cluster(gpus=3)
    leader = cluster.serve(per_pod=2)
    with pytest.raises(httpx.ReadTimeout):
        cluster.scale(3, timeout=0.3)
    wait_for(lambda: leader.complete(1, rank=2).is_success)
    with pytest.raises(httpx.ReadTimeout):
        cluster.scale(4, timeout=1)
    assert cluster.phase() == "idle"
    assert leader.complete(1, rank=3).status_code == 400


def dead_actors(cluster):
    return [actor["class_name"] for actor in cluster.rows("actors", "DEAD")]


def test_a_dead_worker_leaves_the_api_healthy_and_its_rank_listed(new_cluster, holders, wait_for):
    cluster = new_cluster(gpus=2)
    leader = cluster.serve(per_pod=2)
    os.kill(holders(leader)[0], signal.SIGKILL)
    wait_for(lambda: dead_actors(cluster) == ["RayWorkerProc"])
    leader.http.timeout = 1
    for rank in (0, 1):
        with pytest.raises(httpx.ReadTimeout):
            leader.complete(1, rank=rank)
    assert (leader.http.get("/health").status_code, len(cluster.rank_ips())) == (200, 2)


def test_a_growth_without_gpus_fails_in_the_end_and_so_does_any_later_one(new_cluster):
    cluster = new_cluster(gpus=2, SIM_JOIN_TIMEOUT_SECONDS="0.5")
    leader = cluster.serve(per_pod=2)
    assert cluster.scale(3).status_code == 500
    cluster.join()
    assert (cluster.scale(3).status_code, leader.complete(1).status_code) == (500, 200)


def test_a_rank_that_joins_too_slowly_kills_the_workers_that_serve(new_cluster, wait_for):
    cluster = new_cluster(gpus=3, SIM_LOAD_SECONDS="2", SIM_JOIN_TIMEOUT_SECONDS="0.2")
    leader = cluster.serve(per_pod=2)
    with pytest.raises(httpx.ReadTimeout):
        cluster.scale(3, timeout=1)
    wait_for(lambda: dead_actors(cluster) == ["RayWorkerProc"] * 2)
    assert leader.http.get("/health").is_success


def test_a_drain_timeout_keeps_the_plan_and_a_failed_commit_keeps_the_gate(new_cluster):
    cluster = new_cluster(gpus=3, VLLM_ELASTIC_EP_DRAIN_REQUESTS="1", SIM_FAIL_COMMIT="1")
    leader = cluster.serve(per_pod=2)
    busy = leader.complete(2000, stream=True)
    assert cluster.scale(3, drain_timeout=1).status_code == 408
    assert cluster.scale(4).status_code == 500
    busy.close()
    assert cluster.phase() == "idle"
    assert cluster.scale(3).status_code == 500
    assert (cluster.phase(), cluster.scale(3).status_code) == ("committing", 503)


def test_ray_needs_its_token_and_workers_follow_a_lost_head(new_cluster, new_pod, tmp_path):
    stranger = new_pod(RAY_AUTH_TOKEN_PATH=str(tmp_path / "absent"))
    status, errors = stranger.run(f"ray start --head --node-ip-address={stranger.ip}")
    assert (status, "no token" in errors) == (1, True)

    cluster = new_cluster()
    assert cluster.get("nodes", token=None).status_code == 401
    assert cluster.get("nodes", token="wrong").status_code == 403
    stranger.env["RAY_AUTH_TOKEN"] = "wrong"
    assert stranger.run(f"ray start --address={cluster.leader.ip}:6379 --block")[0] == 1

    worker = cluster.join(RAY_gcs_rpc_server_reconnect_timeout_s="0.1")
    assert (len(cluster.rows("nodes")), len(cluster.rows("nodes", limit=1))) == (2, 1)
    cluster.leader.kill()
    assert worker.ray.wait(10) == 1
