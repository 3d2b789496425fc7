import pytest

from e2e.cluster.images import load_image
from e2e.harness.namespace import Namespace
from e2e.real.needs import built


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(builder): is run on the host before the tests")


@pytest.fixture(scope="module")
def image(request):
    [builder] = request.node.get_closest_marker("needs").args
    load_image(name := built(builder))
    return name


@pytest.fixture
async def space():
    async with Namespace.create("real") as space:
        yield space
        # Each engine takes a core, so the next test's must not start beside these.
        await space.kubectl("delete", "llmdeployments,deployments", "--all", "--wait=false")
        await space.kubectl("delete", "pods", "--all", "--timeout=180s")
