import pytest

from llmscaler.api.redaction import redacted
from llmscaler.controller.pod_trouble import trouble_of


@pytest.mark.parametrize(
    "line",
    [
        "401 for token hf_s3cr3tAbCdEfGh",
        "bad key sk-proj-s3cr3tAbCdEfGh",
        "non-default args: {'api_key': ['s3cr3t'], 'port': 8200}",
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
    message = trouble_of(status).message
    assert ("s3cr3t" in message, "[hidden]" in message) == (False, True)


def test_a_known_secret_is_hidden_in_any_form_and_plain_words_are_kept():
    assert redacted("who is opensesame?", "opensesame", None, "") == "who is [hidden]?"
    plain = "max_tokens=5 exceeds the tokenizer: set engine.apiKeySecretRef; the task-manager died"
    assert redacted(plain) == plain
