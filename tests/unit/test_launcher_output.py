"""What the launcher does with the engine's output, and what the status says after a failure."""

import os
import random
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from llmscaler import launcher
from llmscaler.state.pod_errors import problem_of

# The launcher, with some of its constants set.
LAUNCH = """
import sys
from pathlib import Path
sys.path.insert(0, {folder!r})
import launcher
del sys.path[0]
vars(launcher).update({constants!r}, TERMINATION_LOG=Path({log!r}))
sys.exit(launcher.main())
"""
CORE = "\x1b[0;36m(EngineCore pid=52)\x1b[0;0m "
LOGGED = f"{CORE}ERROR 03-04 10:00:00 [core.py:1100] "
CAUSE = "ValueError: 5.62 GiB KV cache is needed, and 4.1 GiB is available."
SEE_ABOVE = "(APIServer pid=7) RuntimeError: Engine core failed. See root cause above. Failed: {}"
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
HARMLESS = [
    "WARNING 03-04 09:59:58 [cuda.py:20] ImportError: libcuda.so.1: cannot open shared object",
    "ERROR 03-04 09:59:58 [kernels.py:34] Failed to import kernels. Error: no such module",
    "/lib/hub.py:9: UserWarning: retrying after ConnectionError: timed out",
    "    raise ValueError(",
    "INFO 03-04 09:59:59 [core.py:1] Error: none",
]
SHUTDOWN = [
    "Exception ignored in: <function Client.__del__ at 0x7f>",
    "AttributeError: 'NoneType' object has no attribute 'close'",
    "KeyError: '/psm_1a2b'",
    "  warnings.warn('resource_tracker: There appear to be %d '",
]


@pytest.fixture
def log(tmp_path):
    (path := tmp_path / "termination-log").touch()
    return path


@pytest.fixture
def command(log):
    def make(script, *options, **constants):
        (log.parent / "launcher.py").write_bytes(Path(launcher.__file__).read_bytes())
        code = LAUNCH.format(folder=str(log.parent), constants=constants, log=str(log))
        engine = [sys.executable, "-I", "-S", "-c", f"import os, sys, time\n{script}"]
        return [sys.executable, "-I", "-S", "-c", code, "--stop-seconds=1", *options, "--", *engine]

    return make


def run(command, **options):
    return subprocess.run(command, capture_output=True, timeout=60, **options)


def failing(*lines, stream="stderr"):
    text = "\n".join(lines)
    return f"sys.{stream}.write({text!r}); sys.exit(1)"


def problem(log):
    ended = {"terminated": {"exitCode": 1, "message": log.read_text()}}
    return problem_of(
        {"containerStatuses": [{"name": "engine", "restartCount": 2, "state": ended}]}
    )


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([*HARMLESS, LOGGED + CAUSE, *["  File x"] * 500, SEE_ABOVE, *SHUTDOWN], CAUSE),
        (["ImportError: an optional package", CORE + CAUSE, SEE_ABOVE, "TypeError: late"], CAUSE),
        ([f"[rank0]: {CAUSE}", "[rank1]: RuntimeError: Connection closed by peer"], CAUSE),
        ([CAUSE, *HARMLESS, *SHUTDOWN], CAUSE),
        ([f"Loading 10%\rLoading 20%\r{CAUSE}"], CAUSE),
        ([*HARMLESS, SEE_ABOVE], SEE_ABOVE.partition(") ")[2]),
        ([LOGGED + "AssertionError", SEE_ABOVE], "AssertionError"),
        (["ImportError: ", "", "it needs timm", "more"], "ImportError: it needs timm"),
        (["ImportError: x", "vllm serve: error: bad dtype"], "vllm serve: error: bad dtype"),
        (
            [
                "(APIServer pid=7) pydantic.ValidationError: 1 validation error for ModelConfig",
                "(APIServer pid=7)   Value error, too long [type=value_error, input_value=s3cr3t]",
                "(APIServer pid=7)     For further information visit",
            ],
            "pydantic.ValidationError: 1 validation error for ModelConfig Value error, too long",
        ),
    ],
)
def test_the_status_quotes_the_root_cause(command, log, lines, cause, stream):
    assert run(command(failing(*lines, stream=stream))).returncode == 1
    assert problem(log).message == f"container engine exited with status 1: {cause}"


def test_a_full_gpu_is_named_as_the_reason(command, log):
    run(command(failing(LOGGED + OUT_OF_MEMORY, *["  File x"] * 500, SEE_ABOVE)))
    assert problem(log).reason == "OutOfMemory"


@pytest.mark.parametrize(
    "script",
    [
        f"print({CAUSE!r})",
        failing(*HARMLESS),
        f"print({CAUSE!r}, flush=True); time.sleep(3); 1 / 0",
    ],
    ids=["success", "no error", "an error that it outlived"],
)
def test_nothing_else_is_blamed(command, log, script):
    run(command(f"sys.excepthook = lambda *_: None\n{script}", CAUSE_SECONDS=1))
    assert log.read_text() == ""


def test_the_engines_own_message_is_kept(command, log):
    run(command(f"open({str(log)!r}, 'w').write('mine')\n{failing(CAUSE)}"))
    assert log.read_text() == "mine"


def test_secrets_stay_out_of_the_status(command, log):
    error = "OSError: opensesame was refused, and so was hf_s3cr3tAbCdEfGh"
    run(command(failing(error)), env={"VLLM_API_KEY": "opensesame\n"})
    assert problem(log).message.endswith("OSError: [hidden] was refused, and so was [hidden]")


def test_a_long_error_is_cut_between_words(command, log):
    run(command(failing("OSError: " + "é" * 980 + " https://user:" + "s3cr3t" * 9000 + "@host")))
    assert log.read_text() == "OSError: " + "é" * 980


def test_any_bytes_pass_unchanged_on_their_own_stream(command, tmp_path):
    data = random.Random(0).randbytes(4 << 20) + b"\nValueError: \xff\x00 no newline"
    (file := tmp_path / "data").write_bytes(data)
    script = f"""
data = open({str(file)!r}, "rb").read()
sys.stdout.buffer.write(data)
sys.stderr.buffer.write(data[::-1])
sys.exit(3)
"""
    result = run(command(script))
    assert (result.returncode, result.stdout == data, result.stderr == data[::-1]) == (3, 1, 1)


def test_an_endless_line_takes_no_memory(command, log):
    script = f"""
for _ in range(200):
    sys.stdout.write("Error" * 200_000)
status = open(f"/proc/{{os.getppid()}}/status").read()
print(status.partition("VmHWM:")[2].split()[0], file=sys.stderr)
{failing("", CAUSE, stream="stdout")}
"""
    result = subprocess.run(command(script), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    assert int(result.stderr) < 60_000
    assert log.read_text() == CAUSE


def test_a_daemon_that_keeps_writing_does_not_hold_the_exit_up(command):
    # It ends when the launcher's end of the pipe closes.
    script = """
if os.fork() == 0:
    os.setsid()
    while True:
        os.write(1, b"noise\\n" * 1000)
time.sleep(0.2)
sys.exit(3)
"""
    assert run(command(script, FLUSH_SECONDS=600)).returncode == 3


def test_a_log_that_nobody_reads_does_not_delay_sigterm(command):
    script = "while True: os.write(1, bytes(1000))"
    with subprocess.Popen(command(script, FLUSH_SECONDS=0.1), stdout=subprocess.PIPE) as process:
        process.stdout.read(1)
        os.kill(process.pid, signal.SIGTERM)
        assert process.wait(30) == 0


def test_a_log_that_is_closed_does_not_stop_the_engine(command, log):
    script = f"sys.stdout.write('x\\n' * 500_000)\n{failing(CAUSE)}"
    with subprocess.Popen(command(script), stdout=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.wait(30) == 1
    assert log.read_text() == CAUSE


def test_a_ray_without_its_dashboard_fails_with_a_hint(command, log):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        dashboard = f"--ray-dashboard=http://127.0.0.1:{closed.getsockname()[1]}"
        result = run(command("print('ran')", dashboard, "--await-gpus=2", DASHBOARD_SECONDS=0.3))
    assert (result.returncode, result.stdout) == (1, b"")
    assert "needs ray[default] in its image" in problem(log).message


@pytest.mark.parametrize(("given", "seen"), [("key\n", "key"), (" key\r\n", "key"), ("\n", "\n")])
def test_the_api_key_is_stripped_but_never_to_nothing(command, given, seen):
    script = "sys.stdout.write(os.environ['VLLM_API_KEY'])"
    assert run(command(script), env={"VLLM_API_KEY": given}).stdout == seen.encode()
