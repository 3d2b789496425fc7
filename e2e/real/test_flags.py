"""The command lines that the operator generates, before vLLM's own argument parser."""

import json
from pathlib import Path

import pytest

from e2e.real.build import build_vllm_image
from llmscaler import launcher
from llmscaler.api import names, owned_flags
from llmscaler.api.spec import Elastic, Engine, Revision
from llmscaler.engines import ELASTIC_ENGINES, ENGINES
from llmscaler.manifests import env

pytestmark = [pytest.mark.timeout(600), pytest.mark.needs.with_args(build_vllm_image)]

PARSE_ONLY = Path(__file__).with_name("parse_only.py").read_text()
MODEL = "Qwen/Qwen3-30B-A3B"
REPLICATED = Revision(model=MODEL, engine=Engine(tensor_parallel=2))
ELASTIC = Revision(
    model=MODEL, elastic=Elastic(min_ranks_per_engine=4, max_ranks_per_engine=8, ranks_per_pod=2)
)


async def parse(space, image, command, *, nixl=False):
    """The parser's exit status and output, with the flags that the launcher adds."""
    newer = json.dumps(dict(ELASTIC_ENGINES["vllm"].newer_flags))
    await space.kubectl("create", "configmap", "launcher", f"--from-file={launcher.__file__}")
    launch = ["python3", "/ours/launcher.py", "--stop-seconds=1", f"--newer-flags={newer}", "--"]
    container = {
        "name": "parser",
        "image": image,
        "command": [*launch, "python3", "-c", PARSE_ONLY, *command],
        "env": [env.POD_IP, {"name": "PYTHONPATH", "value": "/packages"}],
        # The image has no NIXL, and an empty folder of that name is found as a package.
        "volumeMounts": [
            {"name": "nixl", "mountPath": "/packages/nixl" if nixl else "/packages"},
            {"name": "ours", "mountPath": "/ours"},
        ],
    }
    volumes = [
        {"name": "nixl", "emptyDir": {}},
        {"name": "ours", "configMap": {"name": "launcher"}},
    ]
    await space.apply(
        {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": "parser"},
            "spec": {"containers": [container], "volumes": volumes, "restartPolicy": "Never"},
        }
    )

    def ending():
        statuses = space.all_pods.get("parser", {}).get("status", {}).get("containerStatuses")
        return statuses and statuses[0]["state"].get("terminated")

    ended = await space.until(ending, "the parser to exit", seconds=300)
    return ended["exitCode"], await space.kubectl("logs", "parser")


def options_in(output):
    [options] = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    return options


def rebalancing(options):
    return options["eplb_config"]["use_async"], options["eplb_config"]["step_interval"]


async def assert_understood(space, image, revision, **expected):
    status, output = await parse(space, image, ENGINES["vllm"].command(revision))
    assert status == 0, output
    options = options_in(output)
    expected |= {"model_tag": MODEL, "host": "127.0.0.1", "port": names.ENGINE_PORT}
    assert {name: options[name] for name in expected} == expected
    return options


async def test_the_replicated_command_is_accepted(space, image):
    await assert_understood(space, image, REPLICATED, tensor_parallel_size=2)


async def test_the_elastic_command_is_accepted(space, image):
    options = await assert_understood(
        space,
        image,
        ELASTIC,
        data_parallel_backend="ray",
        data_parallel_size=4,
        data_parallel_size_local=2,
        elastic_ep_max_dp_size=8,
        enable_elastic_ep=True,
    )
    assert rebalancing(options) == (False, launcher.EPLB_STEP_INTERVAL)


async def test_with_nixl_experts_are_rebalanced_as_vllm_chooses(space, image):
    status, output = await parse(space, image, ENGINES["vllm"].command(ELASTIC), nixl=True)
    assert status == 0, output
    assert rebalancing(options_in(output)) == (True, 3000)


@pytest.mark.parametrize("flag", ["--eplb_config", "--eplb"])
async def test_a_users_eplb_flags_are_merged_with_ours(space, image, flag):
    command = [*ENGINES["vllm"].command(ELASTIC), f"{flag}.step_interval", "500"]
    status, output = await parse(space, image, command)
    assert status == 0, output
    assert rebalancing(options_in(output)) == (False, 500)


async def test_an_engine_that_starts_in_part_of_a_pod_is_accepted(space, image):
    elastic = Elastic(min_ranks_per_engine=2, max_ranks_per_engine=4, ranks_per_pod=4)
    await assert_understood(
        space,
        image,
        Revision(model=MODEL, elastic=elastic),
        data_parallel_size=2,
        data_parallel_size_local=2,
        elastic_ep_max_dp_size=4,
    )


async def test_dynamos_worker_gets_only_flags_of_vllms_engine(space, image):
    command = ENGINES["dynamo"].command(ELASTIC)
    status, output = await parse(space, image, command[command.index("--model") :])
    assert status == 0, output
    options = options_in(output)
    assert (options["model"], options["elastic_ep_max_dp_size"]) == (MODEL, 8)
    assert rebalancing(options) == (False, launcher.EPLB_STEP_INTERVAL)


@pytest.mark.parametrize("node_rank", [0, 1])
async def test_a_fixed_shape_is_accepted_on_each_node(space, image, node_rank):
    engine = Engine(tensor_parallel=2, pipeline_parallel=3, data_parallel=4, nodes=2)
    command = ENGINES["vllm"].command(Revision(model=MODEL, engine=engine), node_rank)
    status, output = await parse(space, image, command)
    assert status == 0, output
    expected = {"tensor_parallel_size": 2, "pipeline_parallel_size": 3, "data_parallel_size": 4}
    expected |= {"nnodes": 2, "node_rank": node_rank, "headless": bool(node_rank)}
    assert {name: options_in(output)[name] for name in expected} == expected


async def test_a_wrong_flag_is_rejected(space, image):
    command = [*ENGINES["vllm"].command(ELASTIC), "--enable-elastic-dp"]
    status, output = await parse(space, image, command)
    assert status == 2, output
    assert "unrecognized arguments: --enable-elastic-dp\n" in output


async def test_of_all_its_flags_only_those_that_we_set_are_refused(space, image):
    command = [*ENGINES["vllm"].command(REPLICATED), "--tensor-parallel", "4"]
    status, output = await parse(space, image, command)
    assert status == 0, output
    options = options_in(output)
    # This is why a flag that is cut short is refused too.
    assert options["tensor_parallel_size"] == 4
    also = (owned_flags.IF_ELASTIC, owned_flags.PIPELINE, owned_flags.NODES)
    refused = {o for o in options if owned_flags.first_among([f"--{o}"], "vllm", also)}
    assert refused == {
        *("host", "port", "uds", "api_server_count", "elastic_ep_max_dp_size"),
        *("tensor_parallel_size", "data_parallel_size", "data_parallel_size_local"),
        *("data_parallel_backend", "data_parallel_address", "pipeline_parallel_size"),
        *("grpc", "headless", "ssl_keyfile", "ssl_certfile", "nnodes", "node_rank", "master_addr"),
    }
