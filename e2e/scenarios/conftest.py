"""Scenarios run under `e2e/in`, each in a namespace of its own."""

import pytest

from e2e.harness.namespace import Namespace
from tests.builders import check_status


@pytest.fixture
async def space():
    async with Namespace.create("scenario") as namespace:
        yield namespace
        for status in namespace.statuses:
            if "conditions" in status:
                check_status(status)


@pytest.fixture
def figure(request):
    """Notes a measurement, for the end of the report."""
    return lambda what, value: request.node.user_properties.append((what, round(value, 1)))


def pytest_configure(config):
    config.addinivalue_line("markers", "core: part of `make test`")
    config.addinivalue_line("markers", "alone: changes what the whole cluster shares")


def pytest_terminal_summary(terminalreporter):
    for report in terminalreporter.getreports("passed"):
        for what, value in report.user_properties:
            terminalreporter.line(f"{value:>6}  {what}  ({report.head_line})")
