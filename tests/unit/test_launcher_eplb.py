"""The flags that an elastic engine ends up with, by what its image holds."""

import os
import subprocess
import sys

import pytest

from llmscaler import launcher
from tests.builders import ELASTIC, spec
from tests.unit.test_manifests import build

BLOCKING = "--eplb-config.use_async=false"
NEVER = f"--eplb-config.step_interval={10**12}"


@pytest.fixture(params=["vllm", "dynamo"])
def added(request, tmp_path):
    def run(*args, packages=(), release="0.33.0", elastic=ELASTIC):
        for name in packages:
            (tmp_path / f"{name}.py").write_text("raise SystemExit('importing it is slow')")
        (info := tmp_path / "vllm-0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: vllm\nVersion: {release}\n")
        engine = {"type": request.param, "command": ["echo"], "args": ["--last-of-ours", *args]}
        _, container, _ = build(spec(engine=engine, elastic=elastic))
        for_others = ("--first=", "--await-gpus=", "--beside=")
        words = [word for word in container["command"][2:] if not word.startswith(for_others)]
        output = subprocess.check_output(
            [sys.executable, "-S", "-P", launcher.__file__, *words],
            env={"PATH": os.environ["PATH"], "PYTHONPATH": str(tmp_path)},
            text=True,
        )
        ours, _, rest = output.partition("--last-of-ours")
        assert "--eplb" not in ours
        assert rest.split()[: len(args)] == list(args)
        return rest.split()[len(args) :]

    return run


@pytest.mark.parametrize("package", ["nixl", "nixl_rocm"])
def test_with_nixl_vllms_defaults_stay(added, package):
    assert added(packages=[package]) == []


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ([], [BLOCKING, NEVER]),
        (["--eplb-config.num_redundant_experts=8"], [BLOCKING, NEVER]),
        (["--eplb-config.step_interval", "5"], [BLOCKING]),
        (["--eplb_config.step_interval=5"], ["--eplb_config.use_async=false"]),
        (["--eplb.step_interval=5"], ["--eplb.use_async=false"]),
        (["--eplb-config.use_async=true"], []),
        (["--eplb_config.use_async", "false"], []),
        (["--eplb-config", "{}"], []),
        (['--eplb_conf={"window_size":1.0}'], []),
    ],
)
def test_without_nixl_only_what_the_user_left_unset_is_added(added, args, expected):
    assert added(*args) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [("eplb-config:\n  use_async: false\n", []), ("# eplb-config: {}\n", [BLOCKING, NEVER])],
)
def test_a_config_file_is_not_overridden(added, tmp_path, text, expected):
    (config := tmp_path / "vllm.yaml").write_text(text)
    assert added("--config", str(config)) == expected


def test_nccl_transfers_block_even_with_nixl(added):
    assert added("--eplb-config.communicator=pynccl", packages=["nixl"]) == [BLOCKING, NEVER]


def test_a_release_without_these_flags_gets_none(added):
    assert added(release="0.16.0") == []


def test_a_replica_gets_none(added):
    assert added(elastic=None) == []
