"""`llmscaler simulate`, on files as people save them."""

import json

import pytest
from typer.testing import CliRunner

from llmscaler.cli.main import app

MANIFEST = """apiVersion: llmscaler.dev/v1alpha1
kind: LLMDeployment
metadata: {name: llm}
spec: {model: m, replicas: 2, engine: {tensorParallel: 4}}
"""
ROWS = [(seconds * 1.5, 900 + seconds, 40) for seconds in range(40)]
HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
AZURE = HEADER + "".join(f"2023-11-16 18:00:{s:010.7f},{p},{o}\n" for s, p, o in ROWS)
MOONCAKE = "".join(
    json.dumps({"timestamp": s * 1000, "input_length": p, "output_length": o, "hash_ids": []})
    + "\n"
    for s, p, o in ROWS
)


@pytest.fixture
def simulate(tmp_path):
    def run(trace, *options, manifest=MANIFEST):
        (tmp_path / "llm.yaml").write_text(manifest)
        (tmp_path / "trace").write_bytes(trace if isinstance(trace, bytes) else trace.encode())
        arguments = ["simulate", f"{tmp_path}/llm.yaml", f"--trace={tmp_path}/trace", *options]
        return CliRunner().invoke(app, arguments)

    return run


def figures(result):
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_two_replicas_of_four_gpus_for_a_minute(simulate):
    found = figures(simulate(AZURE, "-o", "json"))
    assert (found["requests"], found["attainment"], found["peakReplicas"]) == (40, 1, 2)
    assert found["gpuHours"] == pytest.approx(8 / 60, rel=0.02)
    assert "100.00%" in simulate(AZURE).stdout


def test_more_load_than_they_can_serve_is_late(simulate):
    found = figures(simulate(AZURE, "--scale=80", "-o", "json"))
    assert (found["requests"], found["attainment"] < 0.2) == (3200, True)
    assert found["firstTokenSeconds"]["p99"] > 30


@pytest.mark.parametrize(
    "saved",
    [
        MOONCAKE,
        "\ufeff" + MOONCAKE.replace("\n", "\r\n\r\n"),
        AZURE.replace("\n", "\r\n").encode("utf-8-sig"),
        AZURE.replace(",", "\t").encode("utf-16"),
        "\n" + AZURE.replace(",", ";").replace("\n", "\r") + ";;\r",
        AZURE.replace(",", ", ").lower(),
        HEADER + "".join(reversed(AZURE.splitlines(keepends=True)[1:])).rstrip(),
        "id,completion_tokens,prompt_tokens,time\n"
        + "".join(f'"a,b",{o}.0,"{p}",{1.7e9 + s}\n' for s, p, o in ROWS),
    ],
    ids=range(8),
)
def test_a_file_as_people_save_it_reads_the_same(simulate, saved):
    assert figures(simulate(saved, "-o", "json")) == figures(simulate(AZURE, "-o", "json"))


@pytest.mark.parametrize(
    ("trace", "message"),
    [
        ("", "trace: it holds no request"),
        (HEADER, "trace: it holds no request"),
        ("1,2,3\n", "trace:1: TIMESTAMP is missing"),
        (HEADER + "1,2,3\n\n2,many,3\n", "trace:4: the prompt's length, 'many'"),
        (HEADER + "1,2,-3\n", "trace:2: the reply's length, '-3'"),
        (HEADER + "1,2\n", "trace:2: it has 2 fields"),
        (HEADER + "1,1,200,3\n", "trace:2: it has 4 fields"),
        (HEADER + "nan,2,3\n", "trace:2: its time, 'nan'"),
        (HEADER + "1,2,3\n2023-11-16,2,3\n", "trace:3: dates and plain numbers"),
        (HEADER + "0,2,3\n1e9,2,3\n", "more than 31 days"),
        (MOONCAKE + '{"timestamp": 1, "input_l', "trace:41: this line is not one JSON object"),
        (MOONCAKE + '{"timestamp": 1}', "trace:41: ContextTokens is missing"),
        (MOONCAKE + "[" * 10**5, "trace:41: this line"),
        (b"\x1f\x8b\x08\xff\xfe\xfd", "save it as UTF-8"),
    ],
    ids=range(14),
)
def test_a_bad_row_is_named(simulate, trace, message):
    result = simulate(trace)
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr


@pytest.mark.parametrize(
    "option", ["--scale=0", "--scale=nan", "--start-seconds=-1", "--plot=a.txt"]
)
def test_a_bad_option_is_named(simulate, option):
    result = simulate(AZURE, option)
    assert result.exit_code
    assert option.partition("=")[0] in result.stderr


def test_it_draws_load_size_and_latency(simulate, tmp_path):
    assert simulate(AZURE, f"--plot={tmp_path}/run.svg").exit_code == 0
    picture = (tmp_path / "run.svg").read_text()
    assert all(each in picture for each in ("requests a second", "replicas", "first token"))
