import json
import logging
from pathlib import Path

import pytest
import yaml

from llmscaler.api import crd
from llmscaler.api.spec import Spec
from llmscaler.common import logs
from llmscaler.controller.create import new_leader
from llmscaler.manifests import balancer
from llmscaler.manifests.host_access import host_access
from llmscaler.manifests.params import Owner, PodSettings
from llmscaler.manifests.pod import pod
from llmscaler.state.pod_errors import problem_of
from tests.builders import ELASTIC, spec

ROOT = Path(__file__).parents[2]
SETTINGS = PodSettings(sidecar_image="sidecar")
SIDE_CHANNEL = "VLLM_NIXL_SIDE_CHANNEL_HOST"


def build(of, settings=SETTINGS):
    body = pod(new_leader(Owner("ns", "llm", "0123456789"), of.revision, settings, "key"), settings)
    return body, body["spec"]["containers"][0], body["spec"]["initContainers"][0]


def env(container):
    return {each["name"]: each.get("value") or each["valueFrom"] for each in container["env"]}


@pytest.mark.parametrize("folder", ["crds", "charts/llmscaler/files"])
def test_the_crd_is_not_stale(folder):
    assert (ROOT / folder / "llmdeployments.yaml").read_text() == crd.render(), "run `make crds`"


def test_every_field_has_a_description():
    def undescribed(schema, path):
        for name, field in schema.get("properties", {}).items():
            if not field.get("description"):
                yield f"{path}.{name}"
            yield from undescribed(field.get("items", field), f"{path}.{name}")

    root = crd.definition()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    assert list(undescribed(root, "")) == []


def test_the_minimal_manifest_yields_a_pod_for_a_gpu_cluster():
    text = (ROOT / "examples/minimal.yaml").read_text()
    body, engine, sidecar = build(Spec.model_validate(yaml.safe_load(text)["spec"]))
    assert engine["image"] == "vllm/vllm-openai:v0.33.0"
    assert engine["command"][engine["command"].index("--") + 1 :] == [
        *("vllm", "serve", "Qwen/Qwen3-4B"),
        *("--host=127.0.0.1", "--port=8200", "--tensor-parallel-size=1"),
    ]
    assert engine["resources"]["limits"] == {"nvidia.com/gpu": 1}
    assert {"name": "shm", "mountPath": "/dev/shm"} in engine["volumeMounts"]
    assert {"name": "shm", "emptyDir": {"medium": "Memory"}} in body["spec"]["volumes"]
    assert body["spec"]["tolerations"][0]["key"] == "nvidia.com/gpu"
    assert body["spec"]["terminationGracePeriodSeconds"] == 300 + 30 + 60 + 60
    # Nothing may kill an engine for loading slowly, or for answering 503 in a resize.
    assert not {"livenessProbe", "startupProbe"} & engine.keys()
    assert (sidecar["name"], sidecar["restartPolicy"]) == ("sidecar", "Always")


def test_an_elastic_leader_starts_ray_and_waits_for_its_launch_gpus():
    _, engine, _ = build(spec(elastic=ELASTIC, engine={"tensorParallel": 2}))
    options = dict(word.split("=", 1) for word in engine["command"] if "=" in word)
    assert {"--head", "--num-gpus=2", "--dashboard-host=127.0.0.1"} <= set(
        json.loads(options["--first"])
    )
    assert options["--await-gpus"] == "4"
    assert (options["--data-parallel-size"], options["--elastic-ep-max-dp-size"]) == ("2", "4")
    assert "secretKeyRef" in env(engine)["RAY_AUTH_TOKEN"]


def test_a_cpu_engine_gets_no_gpu_and_no_finalizer():
    body, engine, _ = build(spec(gpu={"perRank": 0}))
    assert (engine["resources"], body["metadata"]["finalizers"]) == ({}, [])
    assert env(engine)["NVIDIA_VISIBLE_DEVICES"] == "void"


def test_secrets_and_the_cache_reach_the_containers_that_need_them():
    key, token = {"name": "s", "key": "api"}, {"name": "s", "key": "hf"}
    fields = {"apiKeySecretRef": key, "hfTokenSecretRef": token}
    body, engine, sidecar = build(spec(engine=fields, cache={"claimName": "weights"}))
    assert (
        env(engine)["VLLM_API_KEY"]
        == env(sidecar)["LLMSCALER_ENGINE_API_KEY"]
        == {"secretKeyRef": key}
    )
    assert env(engine)["HF_TOKEN"] == {"secretKeyRef": token}
    assert "HF_TOKEN" not in env(sidecar)
    assert {"name": "cache", "mountPath": env(engine)["HF_HOME"]} in engine["volumeMounts"]
    assert {"name": "cache", "persistentVolumeClaim": {"claimName": "weights"}} in body["spec"][
        "volumes"
    ]


def test_a_pod_template_is_merged_by_name():
    template = {
        "metadata": {"labels": {"team": "a"}},
        "spec": {
            "tolerations": [{"key": "spot", "operator": "Exists"}],
            "volumes": [{"name": "shm", "hostPath": {"path": "/dev/shm"}}],
            "containers": [
                {"name": "engine", "resources": {"limits": {"cpu": 4}}},
                {"name": "logs"},
            ],
        },
    }
    body, engine, _ = build(spec(podTemplate=template))
    assert body["metadata"]["labels"]["team"] == "a"
    assert [each["key"] for each in body["spec"]["tolerations"]] == ["nvidia.com/gpu", "spot"]
    assert body["spec"]["volumes"][0] == template["spec"]["volumes"][0]
    assert engine["resources"]["limits"] == {"nvidia.com/gpu": 1, "cpu": 4}
    assert [each["name"] for each in body["spec"]["containers"]] == ["engine", "logs"]


def test_a_pod_template_cannot_remove_what_keeps_the_promise():
    template = {
        "metadata": {"labels": {"llmscaler.dev/deployment": "other"}, "finalizers": None},
        "spec": {
            "terminationGracePeriodSeconds": 1,
            "readinessGates": None,
            "initContainers": [{"name": "sidecar", "restartPolicy": None, "command": ["true"]}],
            "containers": [{"name": "engine", "lifecycle": {"preStop": {"sleep": {"seconds": 1}}}}],
        },
    }
    body, engine, sidecar = build(spec(podTemplate=template))
    assert body["metadata"]["labels"]["llmscaler.dev/deployment"] == "llm"
    assert body["metadata"]["finalizers"] == ["llmscaler.dev/gpu-release"]
    assert body["spec"]["terminationGracePeriodSeconds"] == 450
    assert body["spec"]["readinessGates"] == [{"conditionType": "llmscaler.dev/serving"}]
    assert list(engine["lifecycle"]["preStop"]) == ["httpGet"]
    assert (sidecar["restartPolicy"], sidecar["command"]) == ("Always", ["llmscaler", "sidecar"])


def test_an_api_key_in_the_template_reaches_the_probe():
    container = {"name": "engine", "env": [{"name": "VLLM_API_KEY", "value": "k"}]}
    *_, sidecar = build(spec(podTemplate={"spec": {"containers": [container]}}))
    assert env(sidecar)["LLMSCALER_ENGINE_API_KEY"] == "k"


def test_a_template_cannot_forge_the_operators_record():
    forged = {"llmscaler.dev/progress": "{}", "llmscaler.dev/leader-ip": "10.0.0.1"}
    body, _, _ = build(spec(podTemplate={"metadata": {"annotations": forged}}))
    assert not forged.keys() & body["metadata"]["annotations"].keys()


@pytest.mark.parametrize(
    ("context", "refused"),
    [
        ({"seLinuxOptions": {"type": "spc_t"}}, 2),
        ({"seccompProfile": {"type": "Unconfined"}, "appArmorProfile": {"type": "Unconfined"}}, 4),
        ({"capabilities": {"add": ["SYS_ADMIN"]}}, 1),
        ({"capabilities": {"add": ["IPC_LOCK"]}, "seLinuxOptions": {"level": "s0"}}, 0),
        (["garbage"], 0),
    ],
)
def test_host_access_is_found_on_the_pod_and_on_its_containers(context, refused):
    template = {"spec": {"securityContext": context, "containers": [{"securityContext": context}]}}
    assert len(list(host_access(template))) == refused


@pytest.mark.parametrize(
    ("make", "ours"), [(pod, "initContainers"), (balancer.activator_pod, "containers")]
)
def test_the_log_format_reaches_our_containers_and_rolls_nothing(make, ours):
    member = new_leader(Owner("ns", "llm", "0123456789"), spec().revision, SETTINGS, "key")
    bodies = [
        make(member, PodSettings(sidecar_image="sidecar", log_format=each)) for each in logs.FORMATS
    ]
    assert [env(body["spec"][ours][0])[logs.FORMAT_ENV] for body in bodies] == list(logs.FORMATS)
    # A pod is compared with the spec by its revision annotation alone.
    assert bodies[0]["metadata"] == bodies[1]["metadata"]


@pytest.mark.parametrize("formatter", logs.FORMATS.values())
def test_a_crashed_sidecar_shows_its_cause_in_either_log_format(formatter):
    error = OSError("no port")
    error.__cause__ = ValueError("long " * 200)
    record = logging.makeLogRecord({"msg": "crashed", "exc_info": (OSError, error, None)})
    ended = {"exitCode": 1, "message": formatter.format(record) + "\n"}
    container = {"name": "sidecar", "restartCount": 1, "state": {"terminated": ended}}
    problem = problem_of({"initContainerStatuses": [container]})
    assert problem.message.endswith("status 1: OSError: no port")


def test_only_an_image_that_is_not_root_gets_a_group_for_its_cache():
    def security(kind, settings=SETTINGS, **fields):
        body, *_ = build(spec(engine={"type": kind}, **fields), settings)
        return body["spec"].get("securityContext")

    cache, own = {"claimName": "weights"}, {"spec": {"securityContext": {"fsGroup": 7}}}
    policy = {"fsGroupChangePolicy": "OnRootMismatch"}
    assert security("dynamo", cache=cache) == {"fsGroup": 1000, **policy}
    assert security("dynamo", cache=cache, podTemplate=own) == {"fsGroup": 7, **policy}
    assert (
        security("dynamo", SETTINGS.model_copy(update={"set_fs_group": False}), cache=cache) is None
    )
    assert (security("dynamo"), security("vllm", cache=cache)) == (None, None)


@pytest.mark.parametrize(
    ("engine", "host"),
    [
        ({"args": ["--kv-transfer-config", "{}"]}, "$(POD_IP)"),
        ({"args": ["--kv_transfer_config.kv_role=kv_both"]}, "$(POD_IP)"),
        ({"args": ["--kv-transfer-config={}"], "env": [{"name": SIDE_CHANNEL, "value": "a"}]}, "a"),
        ({"args": ["--kv-cache-dtype=fp8"]}, None),
    ],
)
def test_nixl_is_reached_at_the_pods_address(engine, host):
    assert env(build(spec(engine=engine))[1]).get(SIDE_CHANNEL) == host


def variables(**values):
    return [{"name": name, "value": value} for name, value in values.items()]


def test_an_overridden_variable_comes_after_those_that_it_refers_to():
    of = spec(
        cache={"claimName": "weights"},
        engine={
            "env": variables(BASE="/m", ROOT="$(BASE)/a", HF_HOME="$(ROOT)/hf", HUB="$(HF_HOME)")
        },
        podTemplate={
            "spec": {"containers": [{"name": "engine", "env": variables(X="x", BASE="$(X)")}]}
        },
    )
    order = [name for name in env(build(of)[1]) if name in ("X", "BASE", "ROOT", "HF_HOME", "HUB")]
    assert order == ["X", "BASE", "ROOT", "HF_HOME", "HUB"]


def test_variables_that_refer_to_each_other_are_all_kept():
    of = spec(
        cache={"claimName": "w"},
        engine={"env": variables(A="$(HF_HOME)", HF_HOME="$(A)$(HF_HOME)")},
    )
    assert {"A", "HF_HOME"} <= set(env(build(of)[1]))


def test_the_activator_can_run_where_every_node_is_tainted():
    taint = {"key": "team", "operator": "Exists"}
    settings = PodSettings(sidecar_image="s", template={"spec": {"tolerations": [taint]}})
    of = spec(
        autoscaling={"minReplicas": 0, "maxReplicas": 1},
        podTemplate={"spec": {"priorityClassName": "high", "nodeSelector": {"gpu": "yes"}}},
    )
    member = new_leader(Owner("ns", "llm", "uid"), of.activator_revision, settings, "key")
    made = balancer.activator_pod(member, settings)["spec"]
    assert (made["tolerations"], made["priorityClassName"]) == ([taint], "high")
    assert "nodeSelector" not in made
