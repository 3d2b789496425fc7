"""The operator's metrics, and the dashboard and alerts that rest on them."""

import asyncio
import itertools
import json
import re
import subprocess
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import httpx
import pytest
import yaml
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from e2e.cluster.tools import promtool
from llmscaler.api import names
from llmscaler.api.progress import Progress
from llmscaler.api.status import Condition, Leak, Status, Verdict
from llmscaler.common.http_server import listening
from llmscaler.controller import metrics, queue
from llmscaler.controller.cluster.cache import Cache
from llmscaler.sidecar import metrics as sidecar_metrics
from llmscaler.sidecar.balancer.metrics import BalancerMetrics
from llmscaler.sidecar.proxy.timing import Timing
from tests.api_server.rig import ROOT, rendered
from tests.prometheus import free_address, prometheus_server

NOW = datetime.now(UTC)
LEAK = Leak(device="GPU-0", resource="nvidia.com/gpu", used_mib=900, holder="python", pod_uid="u")
VERDICT = Verdict(
    pod="old", node="node", devices=["GPU-0"], outcome="Leaked", message="", time=NOW, leaks=[LEAK]
)
_versions = itertools.count(1)


def body(name, spec, status=None, **metadata):
    identity = {"namespace": "team", "name": name, "resourceVersion": str(next(_versions))}
    return {"metadata": identity | metadata, "spec": spec, "status": status or {}}


def pod(name, progress=None, **metadata):
    annotations = {names.PROGRESS_ANNOTATION: progress.to_json()} if progress else {}
    labels, spec = {names.DEPLOYMENT_LABEL: "llm"}, {"terminationGracePeriodSeconds": 300}
    return body(name, spec, labels=labels, annotations=annotations, **metadata)


def in_trouble():
    rest = {"reason": "ImagePull", "message": "", "last_transition_time": NOW}
    conditions = [
        Condition(type=kind, status=truth, observed_generation=1, **rest)
        for kind, truth in (("Ready", "False"), ("Stalled", "True"))
    ]
    status = Status(
        desired_replicas=4, ready_replicas=3, conditions=conditions, gpu_verdicts=[VERDICT]
    )
    policy = {"maxReplicas": 4, "latency": {"firstTokenSeconds": 2, "percent": 95}}
    late = {"autoscaling": {"latency": {"replicasNeeded": 6, "onTimePercent": 80}}}
    return body("llm", {"replicas": 4, "autoscaling": policy}, status.to_dict() | late)


def port_of(address):
    return int(address.split(":")[1])


@pytest.fixture
async def operator():
    """Its cache and its address. One deployment has all that can be wrong with it."""
    cache, address = Cache("llmscaler"), free_address()
    async with metrics.endpoint(cache, port_of(address)):
        cache.deployments.put(in_trouble())
        cache.pods.put(pod("staying"))
        cache.pods.put(pod("leaving"))
        progress = Progress(leaving_since=NOW - timedelta(seconds=1000), cut=2, verdict=VERDICT)
        for _ in range(2):
            cache.pods.put(pod("leaving", progress))
        yield cache, address


async def get(url, **query):
    async with httpx.AsyncClient(trust_env=False) as client:
        return await client.get(url, params=query)


async def scrape(address):
    families = text_string_to_metric_families((await get(f"http://{address}/metrics")).text)
    samples = [sample for family in families for sample in family.samples]

    def values(name, **labels):
        return [
            each.value
            for each in samples
            if each.name == f"llmscaler_{name}" and labels.items() <= each.labels.items()
        ]

    return values


async def test_the_metrics_tell_what_the_objects_do(operator):
    cache, address = operator
    deadline = (NOW + timedelta(seconds=200)).isoformat()
    cache.pods.put(pod("deleted", deletionTimestamp=deadline, deletionGracePeriodSeconds=300))
    values = await scrape(address)
    elapsed = (datetime.now(UTC) - NOW).total_seconds()
    assert values("replicas", state="desired") + values("replicas", state="ready") == [4, 3]
    assert values("condition", type="Stalled", status="True", reason="ImagePull") == [1]
    assert values("gpu_leaked_mib", node="node", device="GPU-0", holder="python") == [900]
    assert sorted(values("pod_leaving_seconds")) == pytest.approx(
        [100 + elapsed, 1000 + elapsed], abs=10
    )
    assert values("pod_leaving_limit_seconds") == [300, 300]
    assert values("requests_cut_total") == [2]
    assert values("replicas_needed") + values("on_time_ratio") == [6, 0.8]
    assert values("gpu_verdicts_total", outcome="Leaked") == [1]
    assert values("gpu_verdicts_total", outcome="Released") == [0]


@pytest.mark.parametrize(
    ("own", "hpa", "expected"),
    [
        (None, None, []),
        ({"maxReplicas": 4}, None, [1]),
        ({"maxReplicas": 8}, None, [0]),
        ({"minReplicas": 4, "maxReplicas": 4}, None, []),
        ({"maxReplicas": 8}, {"maxReplicas": 4}, [1]),
    ],
)
async def test_the_maximum_is_that_of_whoever_sets_the_size(operator, own, hpa, expected):
    cache, address = operator
    cache.deployments.put(body("llm", {"replicas": 4} | ({"autoscaling": own} if own else {})))
    if hpa:
        target = {"apiVersion": names.API_VERSION, "kind": names.KIND, "name": "llm"}
        cache.hpas.put(body("hpa", {**hpa, "scaleTargetRef": target}))
    assert (await scrape(address))("at_maximum") == expected


def dashboard():
    config_map = rendered("--set=dashboard.enabled=true")["ConfigMap", "llmscaler-dashboard"]
    assert config_map["metadata"]["labels"]["grafana_dashboard"] == "1"
    return json.loads(config_map["data"]["llmscaler.json"])


def alerts(*options):
    return rendered("--set=alerts.enabled=true", *options)["PrometheusRule", "llmscaler"]["spec"]


async def test_every_query_of_the_dashboard_has_data_and_two_replicas_count_once(
    operator, tmp_path
):
    async def sidecar_page(_):
        queue.DURATIONS.observe(0.1)
        balancer.note_reply(200)
        balancer.note_retry("refused")
        balancer.note_wait(0.2)
        balancer.note_move("drain", "continued")
        client = SimpleNamespace(status=200, events=12, first_sent_at=1)
        timing.note_end(SimpleNamespace(client=client, placed_at=0.5, waited_in_engine=0), 0, 2)
        others = balancer.collect([]) + timing.collect()
        readings = sidecar_metrics.Readings(5, 1, 0.5, 1, {200: 1}, others)
        return web.Response(body=sidecar_metrics.page("llm", readings))

    async def answer(query):
        for variable, value in variables.items():
            query = query.replace(variable, value)
        reply = (await get(f"{url}/api/v1/query", query=query)).json()
        assert reply["status"] == "success", query
        return [each["value"][1] for each in reply["data"]["result"]]

    balancer, timing = BalancerMetrics("llm"), Timing("llm")
    variables = {"$namespace": "team", "$llmdeployment": ".+"}
    variables |= {"$__rate_interval": "1m", "$__range": "1h"}
    scraped_thrice = "count(sum_over_time(up[1m]) > 2 and up == 1)"
    board, app, sidecar = dashboard(), web.Application(), free_address()
    app.router.add_get("/metrics", sidecar_page)
    targets = [{"targets": [operator[1]], "labels": {"instance": name}} for name in "ab"]
    targets.append({"targets": [sidecar], "labels": {"namespace": "team"}})
    async with (
        listening(app, port_of(sidecar), "127.0.0.1"),
        prometheus_server(tmp_path, targets) as url,
    ):
        async with asyncio.timeout(60):
            while not await is_up(url) or await answer(scraped_thrice) != ["3"]:
                await asyncio.sleep(0.25)
        answers = {
            (panel["title"], target["refId"]): await answer(target["expr"])
            for panel in board["panels"]
            for target in panel["targets"]
        }
        for variable in board["templating"]["list"][1:]:
            series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
            answers[label] = await answer(f'{series} and {{{label}!="", state="ready"}}')
    assert [panel for panel, values in answers.items() if values in ([], ["NaN"])] == []
    for title in ("Stalled deployments", "Leaked GPUs", "At their maximum"):
        assert answers[title, "A"] == ["1"]
    assert sorted(answers["Ranks", "A"]) == ["3", "4"]


async def is_up(url):
    try:
        return (await get(f"{url}/-/ready")).is_success
    except httpx.TransportError:
        return False


def test_the_alerts_fire_when_they_should_and_only_then(tmp_path):
    (tmp_path / "rules.yaml").write_text(json.dumps(alerts()))
    cases = (ROOT / "tests/unit/alerts.yaml").read_text()
    (tmp_path / "cases.yaml").write_text(cases)
    command = [promtool(), "test", "rules", "cases.yaml"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    checks = [check for case in yaml.safe_load(cases)["tests"] for check in case["alert_rule_test"]]
    fired = {check["alertname"] for check in checks if "exp_alerts" in check}
    assert fired == {rule["alert"] for rule in alerts()["groups"][0]["rules"]}


async def test_each_alert_reads_metrics_that_exist_and_links_to_a_section_of_the_runbook(operator):
    values, page = await scrape(operator[1]), "https://example.com/runbook"
    headings = re.findall(r"(?m)^## (.+)", (ROOT / "docs/runbook.md").read_text())
    sections = [f"{page}#{heading.lower().replace(' ', '-')}" for heading in headings]
    for rule in alerts(f"--set=alerts.runbookUrl={page}")["groups"][0]["rules"]:
        assert rule["annotations"]["runbook_url"] in sections
        assert all(map(values, re.findall(r"llmscaler_(\w+)", rule["expr"]))), rule["alert"]
