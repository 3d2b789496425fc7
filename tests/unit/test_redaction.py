import pytest

from llmscaler.api.redaction import redacted
from llmscaler.controller.cluster.cache import Cache
from llmscaler.kube.store import key_of
from llmscaler.state.pod_errors import problem_of
from tests.builders import ELASTIC, spec
from tests.unit.test_manifests import build


@pytest.mark.parametrize(
    "line",
    [
        "401 for token hf_s3cr3tAbCdEfGh",
        "bad key sk-proj-s3cr3tAbCdEfGh",
        "non-default args: {'api_key': ['s3cr3t'], 'port': 8200}",
        "non-default args: {'api_key': ['first', 's3cr3t']}",
        "unrecognized arguments: --key=s3cr3t",
        "unrecognized arguments: --api-keys s3cr3t",
        "unrecognized arguments: --token s3cr3t",
        "unrecognized arguments: --api.key=['first', 's3cr3t']",
        "unrecognized arguments: --token Bearer s3cr3t",
        'Invalid value: ["--api-key","s3cr3t"]',
        "unrecognized arguments: --admin-api-key s3cr3t",
        "unrecognized arguments: --hf_token=s3cr3t",
        "Authorization: Bearer s3cr3t",
        "AWS_SECRET_ACCESS_KEY=s3cr3t",
        "cannot reach https://user:s3cr3t@example.com/model",
        "RAY_AUTH_TOKEN=s3cr3t",
    ],
)
def test_an_engines_last_words_lose_their_secrets(line):
    ended = {"terminated": {"exitCode": 1, "message": line}}
    status = {"containerStatuses": [{"name": "engine", "restartCount": 2, "state": ended}]}
    message = problem_of(status).message
    assert ("s3cr3t" in message, "[hidden]" in message) == (False, True)


@pytest.mark.parametrize(
    ("variable", "quoted"),
    [("POD_IP", True), ("VLLM_API_KEY", False), ("COPY", False), ("FROM_ENV_FROM", False)],
)
def test_they_are_not_quoted_if_a_flag_may_hold_a_secret(variable, quoted):
    engine = {
        "args": [f"--odd=$({variable})"],
        "env": [{"name": "COPY", "value": "$(VLLM_API_KEY)"}],
        "apiKeySecretRef": {"name": "keys", "key": "key"},
    }
    body, *_ = build(spec(engine=engine, elastic=ELASTIC))
    ended = {"terminated": {"exitCode": 2, "message": "out of memory with --odd=s3cr3t"}}
    status = {"containerStatuses": [{"name": "engine", "restartCount": 2, "state": ended}]}
    body["metadata"] |= {"uid": "uid", "resourceVersion": "1"}
    (pods := Cache("llmscaler").pods).put(body)
    problem = problem_of(status, pods.get(key_of(body))["spec"])
    assert (problem.reason, "s3cr3t" in problem.message) == ("OutOfMemory", quoted)


def test_a_known_secret_is_hidden_in_any_form_and_plain_words_are_kept():
    assert redacted("who is opensesame?", "opensesame", None, "") == "who is [hidden]?"
    plain = "max_tokens=5 exceeds the tokenizer: set engine.apiKeySecretRef; the task-manager died"
    assert redacted(plain) == plain
    flags = "--max-tokens 5 --tokenizer t --key-file f --monkey m"
    assert redacted(flags) == flags
    assert redacted("api_key: [cut\nout of memory") == "api_key: [[hidden]\nout of memory"
