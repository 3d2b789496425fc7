import os

import pytest

from e2e.cluster.images import load_image
from e2e.harness.namespace import Namespace
from e2e.real.build import IMAGE_VARIABLE


@pytest.fixture(scope="session")
def image():
    name = os.environ.get(IMAGE_VARIABLE) or pytest.skip("run these with `make e2e-real`")
    load_image(name)
    return name


@pytest.fixture
async def space(image):
    async with Namespace.create("real") as space:
        yield space
        # Each engine takes a core, so the next test's must not start beside these.
        await space.kubectl("delete", "llmdeployments,deployments", "--all", "--wait=false")
        await space.kubectl("delete", "pods", "--all", "--timeout=180s")
