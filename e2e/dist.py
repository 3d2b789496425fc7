"""`python -m e2e.dist`: the Python packages, the chart, and one manifest for `kubectl apply`."""

import argparse
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import yaml

from e2e.cluster.cache import PROJECT
from e2e.cluster.command import run_and_exit
from e2e.cluster.processes import run
from e2e.cluster.tools import tools

NAME = "llmscaler"


def build(folder: Path, repository: str | None = None) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        made = Path(scratch)
        # The wheel is built from the source archive, so nothing stale in build/ can get into it.
        run(sys.executable, "-m", "build", "--outdir", made, PROJECT)
        _package_chart(made, repository)
        [chart] = made.glob("*.tgz")
        chart.with_suffix(".yaml").write_text(_manifest(chart))
        return [each.replace(folder / each.name) for each in sorted(made.iterdir())]


def _package_chart(folder: Path, repository: str | None) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        values = shutil.copytree(PROJECT / "charts" / NAME, Path(scratch, NAME)) / "values.yaml"
        named = f"repository: {json.dumps(repository or NAME)}"
        values.write_text(values.read_text().replace(f"repository: {NAME}", named))
        run(tools() / "helm", "package", values.parent, "--destination", folder)


def _manifest(chart: Path) -> str:
    # The hook is for an uninstall.
    options = ["--namespace", NAME, "--no-hooks"]
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAME}}
    return yaml.safe_dump(namespace) + run(tools() / "helm", "template", NAME, chart, *options)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m e2e.dist")
    parser.add_argument("--out", type=Path, default=PROJECT / "dist")
    parser.add_argument(
        "--repository",
        default=os.environ.get("REPOSITORY"),
        help="where the chart and the manifest pull the image from, with no tag; also $REPOSITORY",
    )
    arguments = parser.parse_args()
    for path in build(arguments.out, arguments.repository):
        print(path)
    return 0


if __name__ == "__main__":
    run_and_exit(main)
