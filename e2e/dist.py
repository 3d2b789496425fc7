"""`python -m e2e.dist`: the Python packages, the chart, and one manifest for `kubectl apply`."""

import argparse
import os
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
        run(tools() / "helm", "package", PROJECT / "charts" / NAME, "--destination", made)
        [chart] = made.glob("*.tgz")
        chart.with_suffix(".yaml").write_text(_manifest(chart, repository))
        return [each.replace(folder / each.name) for each in sorted(made.iterdir())]


def _manifest(chart: Path, repository: str | None) -> str:
    # kubectl would run a hook at once, and the one for an uninstall undoes the operator's work.
    options = ["--namespace", NAME, "--no-hooks"]
    if repository:
        options.append(f"--set-string=image.repository={repository}")
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAME}}
    return yaml.safe_dump(namespace) + run(tools() / "helm", "template", NAME, chart, *options)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m e2e.dist")
    parser.add_argument("--out", type=Path, default=PROJECT / "dist")
    parser.add_argument(
        "--repository",
        default=os.environ.get("REPOSITORY"),
        help="where the manifest pulls the image from, with no tag; also $REPOSITORY",
    )
    arguments = parser.parse_args()
    for path in build(arguments.out, arguments.repository):
        print(path)
    return 0


if __name__ == "__main__":
    run_and_exit(main)
