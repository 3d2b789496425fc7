import pytest

from e2e.sim.engine import flags
from e2e.sim.engine.profile import DEFAULT, Profile
from e2e.sim.ray import cli as ray

ELASTIC = (
    "--data-parallel-backend ray --data-parallel-size 2 --data-parallel-size-local 1 "
    "--enable-expert-parallel --enable-eplb --eplb-config.use_async=false --enable-elastic-ep "
    "--elastic-ep-max-dp-size 4"
)


def serve(text):
    return flags.parse(["serve", "model", *text.split()], Profile(DEFAULT))


def test_every_spelling_is_accepted_and_the_last_wins():
    parsed = serve(
        f"{ELASTIC} --max_model_len=4k -tp 4 --tensor_parallel_size 2 --no-enforce-eager "
        "--eplb_config.num_redundant_experts 8 --served-model-name a b"
    )
    assert (parsed.max_model_len, parsed.tensor_parallel_size) == (4000, 2)
    assert parsed.eplb_config == {"use_async": False, "num_redundant_experts": 8}
    assert parsed.served_model_name == ["a", "b"]


@pytest.mark.parametrize(
    "text",
    [
        "--disable-log-requests",
        "--tensor-parallel-size two",
        "--data-parallel-backend kubernetes",
        "--enable-eplb=true",
        "--eplb-config.use-async=false",
        "--dtype fp16",
    ],
)
def test_a_wrong_flag_is_refused(text):
    with pytest.raises(SystemExit, match="2"):
        serve(text)


@pytest.mark.parametrize(
    ("extra", "fault"),
    [
        ("--no-enable-eplb", "needs enable_eplb"),
        ("--no-enable-expert-parallel", "needs enable_expert_parallel"),
        ("--eplb-config.use_async=true", "NIXL"),
        ("-pp 2", "pipeline"),
        ("-dp 1", "tensor or data parallelism"),
        ("-dp 5", "max-dp-size"),
        ("-dpl 3", "size_local"),
    ],
)
def test_a_wrong_combination_is_refused(extra, fault):
    with pytest.raises(ValueError, match=fault):
        serve(f"{ELASTIC} {extra}")


@pytest.mark.parametrize("text", ["", "--head --num_gpus=1", "--hea", "--address=a:1 --port=1"])
def test_ray_refuses_wrong_flags(text):
    with pytest.raises(SystemExit) as refusal:
        ray.parse(["start", *text.split()])
    assert refusal.value.code


def test_too_few_gpus_are_refused(new_pod):
    pod = new_pod(gpus=1)
    status, errors = pod.run(f"vllm serve sim --host {pod.ip} --tensor-parallel-size 2")
    assert (status, "World size (2)" in errors) == (1, True)
