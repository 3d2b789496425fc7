"""Scenarios run under `e2e/in`, each in a namespace of its own."""

import asyncio

import pytest

from e2e.harness.kubectl import kubectl
from e2e.harness.namespace import Namespace
from tests.builders import check_status


@pytest.fixture
async def space(request):
    if request.node.get_closest_marker("alone"):
        await no_other_scenario_has_pods()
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
    config.addinivalue_line("markers", "alone: is timed, or changes what the cluster shares")


def pytest_terminal_summary(terminalreporter):
    for report in terminalreporter.getreports("passed"):
        for what, value in report.user_properties:
            terminalreporter.line(f"{value:>6}  {what}  ({report.head_line})")


async def no_other_scenario_has_pods():
    """Those of earlier ones would hold GPUs. That they all go is itself worth checking."""
    async with asyncio.timeout(120):
        while "scenario-" in await kubectl("get", "pods", "--all-namespaces"):
            await asyncio.sleep(0.5)
