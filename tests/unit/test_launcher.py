"""The launcher as a real process, with no site-packages."""

import ast
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from e2e.cluster.api_server import free_port
from llmscaler import launcher
from llmscaler.sidecar import settings_file
from tests.builders import spec

FILE = launcher.__file__
# Prints the pid of a child that reports SIGTERM, then behaves as its argument says.
ENGINE = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: print("child got SIGTERM", flush=True))
if (child := os.fork()) == 0:
    time.sleep(60)
signal.signal(signal.SIGTERM, signal.SIG_IGN if sys.argv[1] == "hang" else lambda *_: sys.exit())
print(child, flush=True)
time.sleep(60)
"""


@pytest.fixture
def launch():
    started = []

    def start(*arguments, file=FILE):
        command = [sys.executable, "-I", "-S", file, *arguments]
        pipe = subprocess.PIPE
        started.append(subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True))
        return started[-1]

    yield start
    for process in started:
        process.terminate()
        process.communicate()


def terminate(process):
    """The output ends only when the engine's child, which shares the pipe, is dead too."""
    process.stdout.readline()
    began = time.monotonic()
    os.kill(process.pid, signal.SIGTERM)
    output, errors = process.communicate(timeout=30)
    return output, errors, time.monotonic() - began


def test_it_parses_on_python_3_9():
    assert ast.parse(Path(FILE).read_text(), feature_version=(3, 9)).body


def test_sigterm_goes_to_the_main_process_only_and_its_child_is_killed(launch):
    output, errors, _ = terminate(
        launch("--stop-seconds=50", "--", sys.executable, "-c", ENGINE, "exit")
    )
    assert (output, errors) == ("", "")


def test_an_engine_that_hangs_costs_stop_seconds(launch):
    _, errors, seconds = terminate(
        launch("--stop-seconds=1", "--", sys.executable, "-c", ENGINE, "hang")
    )
    assert "did not exit within 1 s" in errors
    assert seconds >= 1


def test_stop_seconds_can_change_while_the_engine_runs(launch, tmp_path):
    file = shutil.copy(FILE, tmp_path)
    process = launch("--stop-seconds=50", "--", sys.executable, "-c", ENGINE, "hang", file=file)
    config = SimpleNamespace(launcher_path=file)
    settings_file.write(config, spec(drain={"stopSeconds": 1}).settings)
    assert "did not exit within 1 s" in terminate(process)[1]


def test_an_engine_that_is_still_loading_is_not_waited_for(launch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        options = ["--stop-seconds=50", f"--serves-on=127.0.0.1:{closed.getsockname()[1]}"]
        *_, seconds = terminate(launch(*options, "--", sys.executable, "-c", ENGINE, "hang"))
    assert seconds < 25


def test_the_engines_exit_status_is_passed_on_and_no_shell_reads_its_arguments(launch):
    script = "import sys; print(sys.argv[1]); sys.exit(3)"
    process = launch("--stop-seconds=1", "--", sys.executable, "-c", script, "$(id); `id` *")
    assert (process.communicate()[0], process.returncode) == ("$(id); `id` *\n", 3)


def test_an_image_without_ray_is_named_as_the_cause(launch, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    process = launch("--stop-seconds=1", f"--first={json.dumps(['ray', 'start'])}", "--", "vllm")
    assert "needs ray[default] in its image" in process.communicate()[1]
    assert process.returncode == 1


def test_the_frontends_death_stops_the_engine_and_fails_the_container(launch, tmp_path):
    started = tmp_path / "started"
    engine = f"""
import signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit("the engine got SIGTERM"))
open({str(started)!r}, "w").close()
time.sleep(60)
"""
    script = f"import os, time\nwhile not os.path.exists({str(started)!r}): time.sleep(0.01)"
    beside = f"--beside={json.dumps([sys.executable, '-c', script])}"
    process = launch("--stop-seconds=50", beside, "--", sys.executable, "-c", engine)
    assert process.communicate(timeout=30)[1].splitlines() == [
        "the engine got SIGTERM",
        "llmscaler: the frontend exited with status 0",
    ]
    assert process.returncode == 1


def test_the_engines_death_ends_the_frontend(launch):
    process = launch("--stop-seconds=50", '--beside=["sleep", "60"]', "--", "false")
    # The pipes close only when the frontend, which shares them, is dead too.
    assert (process.communicate(timeout=30), process.returncode) == (("", ""), 1)


@pytest.mark.parametrize(
    ("installed", "kept"),
    [
        ("0.9.2", []),
        ("0.16.0", []),
        ("0.17.0rc1", ["--old"]),
        ("0.29.1+cu130", ["--old"]),
        ("0.30.0", ["--old", "--new=4"]),
        ("1.0.0", ["--old", "--new=4"]),
        ("0.1.dev1234+gabcdef", ["--old", "--new=4"]),
        (None, ["--old", "--new=4"]),
    ],
)
def test_flags_that_the_installed_release_lacks_are_left_out(tmp_path, installed, kept):
    if installed:
        (info := tmp_path / "engine-0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: engine\nVersion: {installed}\n")
    newer = json.dumps({"--old": ["engine", "0.17"], "--new": ["engine", "0.30"]})
    options = ["--stop-seconds=1", f"--newer-flags={newer}"]
    result = subprocess.run(
        [sys.executable, "-S", "-P", FILE, *options, "--", "echo", "--old", "--new=4", "--newest"],
        env={"PATH": os.environ["PATH"], "PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
        check=True,
    )
    assert result.stdout.split() == [*kept, "--newest"]
    assert ("too old for --new" in result.stderr) == ("--new=4" not in kept)


@pytest.mark.parametrize(
    ("setup", "expected"),
    [("none", "second/hf_home"), ("in the image", None), ("variable", "own"), ("XDG", None)],
)
def test_caches_go_to_the_first_volume_that_is_there_unless_set_up(
    tmp_path, monkeypatch, setup, expected
):
    given = {"variable": {"HF_HOME": f"{tmp_path}/own"}, "XDG": {"XDG_CACHE_HOME": "/any"}}
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path), **given.get(setup, {})})
    monkeypatch.setattr(os.path, "ismount", lambda _: False)
    (tmp_path / "second").mkdir()
    if setup == "in the image":
        (tmp_path / ".cache/huggingface").mkdir(parents=True)
    launcher.keep_caches([f"{tmp_path}/first", f"{tmp_path}/second"])
    assert os.environ.get("HF_HOME") == (expected and f"{tmp_path}/{expected}")
    assert ("VLLM_CACHE_ROOT" in os.environ) == (setup != "XDG")


def test_no_pod_of_an_engine_starts_it_before_all_are_there(launch):
    meet = ("--stop-seconds=1", "--meet-at", "127.0.0.1", str(free_port()))
    engine = ("--", "true")
    early = [launch(*meet, *engine), launch(*meet, "--followers=2", *engine)]
    time.sleep(1)
    assert [each.poll() for each in early] == [None, None]
    assert [each.wait(10) for each in (launch(*meet, *engine), *early)] == [0, 0, 0]


def test_without_its_leaders_address_it_fails_and_does_not_wait(launch):
    assert launch("--stop-seconds=1", "--meet-at", "", "8400", "--", "true").wait(10) == 1


def test_the_rank_agent_is_python_3_9():
    assert ast.parse(Path(FILE).with_name("rank_agent.py").read_text(), feature_version=(3, 9))
