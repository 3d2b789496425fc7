"""Applies the test driver's CDI files to a container that runc is about to create.

containerd 1.6 drops the kubelet's CDI devices, so each file names its pod and containers instead.
"""

import json
import sys
from contextlib import suppress
from pathlib import Path

FOLDER = Path("/run/cdi")


def apply(config_path: Path) -> None:
    config = json.loads(config_path.read_text())
    parts = ("sandbox-namespace", "sandbox-name", "container-name")
    name = "/".join(config["annotations"].get(f"io.kubernetes.cri.{part}", "") for part in parts)
    for file in FOLDER.glob("*.json"):
        with suppress(FileNotFoundError):
            spec = json.loads(file.read_text())
            if name in spec["annotations"]["containers"].split():
                edits = spec["devices"][0]["containerEdits"]
                replaced = tuple(each.partition("=")[0] + "=" for each in edits["env"])
                kept = [each for each in config["process"]["env"] if not each.startswith(replaced)]
                config["process"]["env"] = kept + edits["env"]
                for each in edits["mounts"]:
                    ends = {"source": each["hostPath"], "destination": each["containerPath"]}
                    config["mounts"].append({**ends, "type": "bind", "options": each["options"]})
    config_path.write_text(json.dumps(config))


if __name__ == "__main__":
    apply(Path(sys.argv[sys.argv.index("--bundle") + 1], "config.json"))
