import os

import pytest

from e2e.cluster.images import load_image
from e2e.harness.kubectl import kubectl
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
    await kubectl("delete", "namespace", space.name, "--ignore-not-found", "--timeout=180s")
