import subprocess
import sys

HEAVY = {"aiohttp", "click", "grpc", "kopf", "kubernetes", "pygments", "rich"}


def test_the_sidecar_imports_no_heavy_library_that_it_can_do_without():
    code = "import sys, llmscaler.cli.main, llmscaler.sidecar.main; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert ("httptools" in loaded, loaded & HEAVY) == (True, set())
