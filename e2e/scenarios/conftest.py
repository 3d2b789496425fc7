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
