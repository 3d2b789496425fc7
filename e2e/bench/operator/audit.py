"""Writes as the API server logs them, so that no contender's own account is relied on."""

import json
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [
        {"level": "None", "resources": [{"group": "coordination.k8s.io", "resources": ["leases"]}]},
        {"level": "Metadata", "verbs": ["create", "update", "patch", "delete", "deletecollection"]},
    ],
}


@dataclass(frozen=True)
class Write:
    user: str
    namespace: str | None
    name: str | None
    received: float


class Audit:
    def __init__(self, folder: Path) -> None:
        self._policy, self._log = folder / "audit-policy.json", folder / "audit.log"
        self._policy.write_text(json.dumps(_POLICY))

    @property
    def server_options(self) -> dict[str, object]:
        return {"audit-policy-file": self._policy, "audit-log-path": self._log}

    def mark(self) -> int:
        return self._log.read_bytes().rfind(b"\n") + 1

    def since(self, mark: int) -> list[Write]:
        """Every attempt to write, refused ones too, except on a Lease."""
        with self._log.open("rb") as log:
            log.seek(mark)
            events = [json.loads(line) for line in log if line.endswith(b"\n")]
        return [
            Write(
                user=event["user"]["username"],
                namespace=event["objectRef"].get("namespace"),
                name=event["objectRef"].get("name"),
                received=datetime.fromisoformat(event["requestReceivedTimestamp"]).timestamp(),
            )
            for event in events
        ]
