import json

from typer.testing import CliRunner

from llmscaler.cli.main import app


def render(*arguments, stdin=None):
    command = ["render", "--output=json", *map(str, arguments)]
    return CliRunner().invoke(app, command, input=stdin, catch_exceptions=False)


def rendered(*arguments, stdin=None):
    result = render(*arguments, stdin=stdin)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)["items"]


def refusal(stdin):
    result = render("-", stdin=stdin)
    assert (result.exit_code, result.stdout) == (1, "")
    return result.stderr
