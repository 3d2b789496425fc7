"""A real Prometheus scrapes real sidecars, and answers the examples' queries and ours."""

import asyncio
import re
import tracemalloc
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import pytest
import yaml
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from llmscaler.controller.sources.promql_poller import PromQLPoller, answer
from llmscaler.gpu.prometheus import ExporterInPrometheus
from llmscaler.gpu.settings import EvidenceSettings
from llmscaler.promql import Prometheus, PrometheusSettings, QueryError
from tests.prometheus import free_address, prometheus_server
from tests.sidecar.rig import eventually

EXAMPLES = Path(__file__).parents[2] / "examples/autoscaling"


@asynccontextmanager
async def scraping(folder, targets):
    async with prometheus_server(folder, targets) as url:
        yield Prometheus(PrometheusSettings(url=url))


@pytest.fixture
async def prometheus(tmp_path, start_sidecar):
    """Pod a has two requests open, pod b has one, and the activator holds one."""
    pods = {
        "a": await start_sidecar(),
        "b": await start_sidecar(),
        "act": await start_sidecar(served_model="m"),
    }
    streams = [await pods[name].open_stream() for name in "aab"]
    held = asyncio.create_task(pods["act"].echo())
    targets = [
        {"targets": [f"{pod.ip}:8100"], "labels": {"namespace": "default", "pod": name}}
        for name, pod in pods.items()
    ]
    async with scraping(tmp_path, targets) as client:

        async def has_scraped():
            return await answer(client, "sum(llmscaler_requests_queued)") == 3

        await eventually(has_scraped, seconds=60)
        yield client
    held.cancel()
    for stream in streams:
        stream.close()


async def test_the_examples_queries_and_the_autoscalers(prometheus):
    keda = yaml.safe_load((EXAMPLES / "keda.yaml").read_text())["spec"]["triggers"][0]["metadata"]
    assert await answer(prometheus, keda["query"]) == 4

    counts, fraction = yaml.safe_load((EXAMPLES / "prometheus-adapter-values.yaml").read_text())[
        "rules"
    ]["custom"]

    async def adapter(rule, series, group_by):
        assert series in {
            each.labels["__name__"] for each in await prometheus.query(rule["seriesQuery"])
        }
        assert group_by in rule["resources"]["overrides"]
        fields = {"Series": series, "LabelMatchers": 'namespace="default"', "GroupBy": group_by}
        query = re.sub(r"<<\.(\w+)>>", lambda match: fields[match[1]], rule["metricsQuery"])
        return {each.labels[group_by]: each.value for each in await prometheus.query(query)}

    assert await adapter(counts, "llmscaler_requests_in_flight", "llmdeployment") == {"qwen": 4}
    assert await adapter(counts, "llmscaler_requests_in_flight", "pod") == {
        "a": 2,
        "b": 1,
        "act": 1,
    }
    assert await adapter(fraction, "llmscaler_kv_cache_usage", "llmdeployment") == {"qwen": 0.25}

    assert await answer(prometheus, "scalar(sum(llmscaler_ranks_serving))") == 2
    assert await answer(prometheus, "vector(0)") == 0
    for query, why in {
        "vector(0) / 0": "the result is nan",
        "no_such_metric": "the result is empty",
        "llmscaler_ranks_serving": "2 series: use sum()",
        "up[1m]": "not an instant vector",
        "sum(": "parse error",
    }.items():
        assert why in await answer(prometheus, query)


async def test_gpu_evidence_through_prometheus(tmp_path, monkeypatch):
    page = "".join(
        f'DCGM_FI_DEV_FB_USED{{UUID="GPU-{node}",{label}="{node}",namespace="ns",pod="p"}} 70000\n'
        for label, node in (("Hostname", "old"), ("hostname", "new"))
    )

    async def exporter(_):
        return web.Response(text=page)

    def source(node):
        return ExporterInPrometheus(client, EvidenceSettings().exporters["dcgm"], node)

    async def devices():
        return (await source("old").read()).devices

    async with RawTestServer(exporter) as server:
        own_labels = {"namespace": "gpu-operator", "pod": "dcgm"}
        targets = [{"targets": [f"127.0.0.1:{server.port}"], "labels": own_labels}]
        async with scraping(tmp_path, targets) as client:
            await eventually(devices, seconds=60)
            for node in ("old", "new"):
                report = await source(node).read()
                assert [(each.id, each.used_mib) for each in report.devices] == [
                    (f"GPU-{node}", 70000)
                ]
                assert [(each.namespace, each.pod) for each in report.allocations] == [("ns", "p")]
                assert report.max_age_seconds == 45
            monkeypatch.setattr("llmscaler.gpu.prometheus.MAX_SAMPLE_AGE_SECONDS", -1)
            assert await devices() == []


@pytest.mark.parametrize("honor_labels", [False, True])
async def test_the_exporters_own_pod_owns_no_gpu(tmp_path, honor_labels):
    async def exporter(_):
        series = ('UUID="leaked"', 'UUID="taken",namespace="ns",pod="p"')
        lines = (f'DCGM_FI_DEV_FB_USED{{hostname="n",{each}}} 70000\n' for each in series)
        return web.Response(text="".join(lines))

    async def report():
        found = await source.read()
        return found.devices and found

    async with RawTestServer(exporter) as server:
        own_labels = {"namespace": "gpu-operator", "pod": "dcgm"}
        targets = [{"targets": [f"127.0.0.1:{server.port}"], "labels": own_labels}]
        async with prometheus_server(tmp_path, targets, honor_labels) as url:
            client = Prometheus(PrometheusSettings(url=url))
            source = ExporterInPrometheus(client, EvidenceSettings().exporters["dcgm"], "n")
            found = await eventually(report, seconds=60)
    assert (found.pods_with("leaked"), found.pods_with("taken")) == (set(), {"p"})


async def test_a_dead_prometheus_is_unknown_and_its_address_stays_private():
    address, changes = free_address(), []
    async with asyncio.TaskGroup() as tasks:
        queries = PromQLPoller(
            Prometheus(PrometheusSettings(url=f"http://{address}")), tasks, changes.append
        )
        queries.follow(("ns", "llm"), {"up"})
        await eventually(lambda: changes)
        answers = queries.results(("ns", "llm"), ["up"])
        queries.follow(("ns", "llm"), set())
    assert answers == {"up": "Prometheus did not answer: ConnectionError"}


@pytest.mark.parametrize("packed", [False, True])
async def test_a_result_of_any_size_is_not_read_to_its_end(packed):
    async def flood(request):
        response = web.StreamResponse()
        if packed:
            response.enable_compression(web.ContentCoding.gzip)
        await response.prepare(request)
        with suppress(ConnectionError):
            for _ in range(64):
                await response.write(b" " * 2**20)
        return response

    async with RawTestServer(flood) as server:
        client = Prometheus(PrometheusSettings(url=str(server.make_url("/"))))
        tracemalloc.start()
        try:
            assert "the result is too large" in await answer(client, "x[1d]")
            assert tracemalloc.get_traced_memory()[1] < 32 * 2**20
        finally:
            tracemalloc.stop()


async def test_a_result_that_trickles_is_given_up(monkeypatch):
    monkeypatch.setattr("llmscaler.promql.TIMEOUT_SECONDS", 0.5)

    async def trickle(request):
        await (response := web.StreamResponse()).prepare(request)
        with suppress(ConnectionError):
            for _ in range(3000):
                await response.write(b" ")
                await asyncio.sleep(0.01)
        return response

    async with RawTestServer(trickle) as server:
        client = Prometheus(PrometheusSettings(url=str(server.make_url("/"))))
        with pytest.raises(QueryError, match="did not answer"):
            await client.query("up")


@pytest.mark.parametrize(
    ("files", "header"),
    [({"token": "abc\n"}, "Bearer abc"), ({"username": "u", "password": "p"}, "Basic dTpw")],
)
async def test_the_administrators_credentials_are_sent(tmp_path, files, header):
    async def guard(request):
        allowed = request.headers.get("Authorization") == header
        return web.json_response({"data": {"result": [0, "1"]}}, status=200 if allowed else 401)

    async with RawTestServer(guard) as server:
        client = Prometheus(PrometheusSettings(url=str(server.make_url("/")), credentials=tmp_path))
        assert "401" in await answer(client, "1")
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        assert await answer(client, "1") == 1
